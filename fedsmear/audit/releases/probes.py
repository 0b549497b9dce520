"""Made-up patients, or single images, for labs that differ by exactly one unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from fedsmear.audit.task_audits import MOST_IMAGES, TASK_AUDITS
from fedsmear.client.lab import Splits
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.protocol.plan import Plan
from fedsmear.splits import SPLITS


@dataclass(frozen=True)
class Unit:
    """One made-up patient or image."""

    split: str
    patient: int
    pictures: tuple[int, ...]  # an image's pixels follow from this number
    labels: tuple[int, ...]


class Probes:
    """Makes units for a plan's task, each with pictures of its own."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._rng = plan, np.random.default_rng()
        self._most = MOST_IMAGES if plan.settings.privacy.unit == "patient" else 1
        self._patients, self._task = count(), TASK_AUDITS[plan.settings.task]

    def varied(self, split: str, images: int = MOST_IMAGES) -> Unit:
        """A unit of different images, in several classes."""
        pictures = np.resize(self._rng.integers(2**62, size=self._task.different_pictures), min(images, self._most))
        labels = (self._rng.integers(2**16) + np.arange(len(pictures))) % len(self._plan.classes)
        return Unit(split, next(self._patients), tuple(pictures.tolist()), tuple(labels.tolist()))

    def loudest(self, split: str) -> list[Unit]:
        """Units with copies of one image, which all pull the same way. A model gets at least one unit wrong."""
        picture, first = int(self._rng.integers(2**62)), self._plan.positive or 0
        labels = [(first + step) % len(self._plan.classes) for step in range(self._task.loud_classes)]
        return [Unit(split, next(self._patients), (picture,) * self._most, (label,) * self._most) for label in labels]

    def alike(self, unit: Unit, number: int) -> list[Unit]:
        """Other patients, each with the first image of `unit`."""
        return [Unit(unit.split, next(self._patients), unit.pictures[:1], unit.labels[:1]) for _ in range(number)]

    def holding(self, units: Sequence[Unit]) -> Splits:
        """A lab's images. As in a real folder, neither a patient's images nor their names are in order."""
        images = [(unit, *pair) for unit in units for pair in zip(unit.pictures, unit.labels, strict=True)]
        images = [images[index] for index in self._rng.permutation(len(images))]
        cache = PixelCache(self._plan.settings.image.size)
        for _, picture, _ in images:
            cache.append(self._pixels(picture))
        patients = np.array([unit.patient for unit, _, _ in images], dtype=int)
        labels = np.array([label for _, _, label in images], dtype=int)
        owners = np.array([f"{patient % 3} probe {patient}" for patient in patients], dtype=str)
        boxes = self._task.boxes(self._plan, [picture for _, picture, _ in images])
        everyone = ImageSet(cache, np.arange(len(images)), labels, patients, owners, boxes=boxes)
        return {
            split: everyone.subset(np.array([unit.split == split for unit, _, _ in images], dtype=bool))
            for split in SPLITS
        }

    def _pixels(self, picture: int) -> np.ndarray:
        """Blotches of any colour and contrast, so that models differ about them. A field is as large as one crop."""
        rng, size = np.random.default_rng(picture), self._plan.settings.image.size
        blotch = np.arange(size) * rng.integers(2, size) // size
        pixels = rng.normal(rng.uniform(60, 220, 3), rng.uniform(5, 80), (size, size, 3))[blotch][:, blotch]
        return pixels.clip(0, 255).astype(np.uint8)
