"""Blurring: a secret few images are left out, so that subtracting two totals gives nobody's exact figures.

The audience of an answer is the labs that it is summed with, and the lab's own images. A lab counts every image
for its first audience only. For any other it leaves some out: the same ones whenever that audience recurs, so
asking again gains nothing. An answer on fewer images is still a true answer, so every release is covered alike.
"""

import hashlib
import hmac
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedsmear.client.floor import MOST_SHARE, most_left_out
from fedsmear.data.imageset import ImageSet
from fedsmear.fusion.boxes import box_classes
from fedsmear.privacy.randomness import KeyStream


def _most_left_out_of_group(images: int) -> int:
    return max(1, most_left_out(images))


def least_kept_in_group(patients: np.ndarray) -> tuple[int, int, int]:
    """The images, patients and labs (1 or 0) that surely stay of a lab's group. `patients` has each image's."""
    most, sizes = _most_left_out_of_group(len(patients)), np.sort(np.unique(patients, return_counts=True)[1])
    return max(0, len(patients) - most), int((sizes.cumsum() > most).sum()), int(len(patients) > most)


def audience_of(cohort: Sequence[str], splits: Mapping[str, ImageSet], classes: Sequence[str]) -> str:
    """A digest that differs if the labs do, or if an image is added, removed, relabelled or moved."""
    digest = hashlib.sha256(json.dumps(cohort).encode())
    for images in splits.values():
        labels = [box_classes(own) for own in images.boxes] or images.labels[:, None]
        names = [sorted(classes[int(label)] for label in own) for own in labels]
        rows = zip(_names(images).tolist(), images.owners.tolist(), names, strict=True)
        digest.update(json.dumps(sorted(rows)).encode())
    return digest.hexdigest()


def _names(images: ImageSet) -> np.ndarray:
    return images.digests if len(images.digests) else images.rows


@dataclass(frozen=True)
class Blur:
    """A lab's secret changes to its figures, for one audience."""

    secret: bytes
    audience: str

    def _uniform(self, count: int, *purpose: str) -> np.ndarray:
        return KeyStream(hmac.digest(self.secret, json.dumps(["blur", *purpose]).encode(), "sha256")).uniform(count)

    def kept(self, split: str, images: ImageSet) -> np.ndarray:
        """The positions of the images that stay, rising."""
        return self._kept(split, _names(images), most_left_out(len(images)))

    def kept_patients(self, split: str, images: ImageSet) -> np.ndarray:
        """Likewise where whole patients are left out, since a few images less would not change a patient's result."""
        _, first, patient = np.unique(images.patients, return_index=True, return_inverse=True)
        most = max(1, most_left_out(len(first)))  # even the last, or the other of two would be the whole difference
        return np.flatnonzero(np.isin(patient, self._kept(f"{split} patients", images.owners[first], most)))

    def kept_in_group(self, images: ImageSet) -> np.ndarray:
        """Likewise for the lab's images of one group, of which even the last is left out."""
        return self._kept("group", _names(images), _most_left_out_of_group(len(images)))

    def patients_left_out(self, count: int) -> int:
        """By how much a group's number of patients is too low."""
        return math.ceil(self._uniform(1, "group", self.audience, "patients")[0] * (2 + int(MOST_SHARE * count)))

    def _kept(self, split: str, names: np.ndarray, most: int) -> np.ndarray:
        # One part is the same for every audience, so that averaging over many never reaches the true size.
        (lasting,), (own,) = self._uniform(1, split), self._uniform(1, split, self.audience, "count")
        left_out = math.ceil(most * (lasting + own) / 2)
        order = np.argsort(names)[np.argsort(self._uniform(len(names), split, self.audience, "order"))]
        return np.sort(order[left_out:])

    def patients(self, split: str, count: int) -> int:
        """A count of patients, a little too high or too low. Leaving out images would seldom change it."""
        size, sign = self._uniform(2, split, self.audience, "patients")
        step = 1 + int(size * MOST_SHARE * count)
        return count and count + (-step if sign < 0.5 and count > step else step)
