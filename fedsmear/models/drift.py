"""The drift score: how unlike the training patients some images are, in one backbone's features."""

from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np

from fedsmear.configs.base import ADDED, Growing

LIMIT = 2.5
IMAGE_LIMIT = 4.0  # the least limit for one image's score, whose tail is longer than a batch's
LEVELS = 2 ** np.arange(1, 7.1, 0.25)  # the scores among which validation chooses that limit
FALSE_ALARMS = 0.01  # the share of validation images that may lie above it
ODD_SHARE = 0.1  # of one ordinary patient's images, the most that are unfamiliar
FEW_IMAGES = 15  # so many validation images show so little of the tail that the limit is doubled
NOISE_LIMIT = 1.8  # noise varies less than patients do: its squared length is seldom this many times the expected
FEWEST_PATIENTS = 10  # to know how patients differ
FEWEST_IMAGES = 8  # to judge a batch
WIDTH = 64  # features are added up into this many. More would need more noise on each
AXES = 3  # principal axes in a lab's answer. Most of the variance lies along them, and is no sign of drift
AXIS_NOISE = 5.0  # on a lab's sum of patients' means along each axis, in that axis's standard deviations

Moments = Mapping[str, np.ndarray]
# A lab's answer, from `noised_moments`. Each field is weighted by a further one, `patients`, so that answers add.
SHAPES: dict[str, tuple[int, ...]] = {
    "means": (WIDTH,),
    "squares": (WIDTH, WIDTH),  # the outer products of the mean and of each axis, added up
    "between": (),  # the variance of a patient's sampled mean, for one feature, off the axes
    "within": (),  # and of an image about its patient's mean
    "noise": (),  # not weighted: the variance of the noise on each of `means`
}


def folded(features: np.ndarray) -> np.ndarray:
    """Features (images, any number) added up into (images, WIDTH)."""
    padded = np.pad(features.astype(np.float64), ((0, 0), (0, -features.shape[1] % WIDTH)))
    return padded.reshape(len(padded), padded.shape[1] // WIDTH, WIDTH).sum(axis=1)


class _Gaussian:
    """The features' distribution, as far as one lab's answer or a sum of answers tells it."""

    def __init__(self, sums: Moments) -> None:
        self.patients = float(sums["patients"])
        self.mean, square, *variances = (sums[name] / self.patients for name in SHAPES)
        self.between, self.within, noise = map(float, variances)
        self.low_rank = square - np.outer(self.mean, self.mean)  # the labs' axes, and how their means differ
        self.noise = noise / self.patients  # the variance of the noise on each number of the mean
        self.error = 1.5 * self.noise  # as a reference: noise on the axes lets about half as much again through


def _precision(low_rank: np.ndarray, isotropic: float) -> np.ndarray:
    """The inverse of their sum. Rounding can leave the first with negative variances, and the second at zero."""
    variances, axes = np.linalg.eigh(low_rank)
    return np.asarray(axes / (variances.clip(min=0) + isotropic + 1e-6) @ axes.T)


class DriftReference(Growing):
    """A bundle's drift reference: the training patients' mean features, and how far from it an ordinary one lies.

    Distances are Mahalanobis's: otherwise the one direction that tells sick from well would drown all others.
    """

    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    between: float  # the expected squared distance of a patient's mean
    within: float  # and of an image from its patient's mean
    # The backbone whose first stage gives the features. With none, they are what the first backbone's head sees.
    early: Annotated[str | None, ADDED] = None
    limit: Annotated[float, ADDED] = IMAGE_LIMIT  # for one image's score

    @classmethod
    def of(cls, sums: Moments, early: str | None = None) -> Self:
        """The reference for the sum of the labs' answers."""
        fit = _Gaussian(sums)
        precision = _precision(fit.low_rank, fit.between + fit.error)
        return cls(
            mean=fit.mean.tolist(),
            precision=precision.tolist(),
            between=AXES + np.trace(precision) * (fit.between + fit.error),
            within=np.trace(precision) * fit.within,
            early=early,
        )

    def score(self, mean: np.ndarray, images: float = np.inf) -> float:
        """About 1 for the folded features of one ordinary patient, and less for a mix of patients."""
        return float(self.scores(mean[None], images)[0])

    def scores(self, means: np.ndarray, images: float = 1) -> np.ndarray:
        """The score of each row of folded features (rows, WIDTH), which is about 1 for an ordinary image."""
        away = means - self.mean
        return np.asarray((away @ np.array(self.precision) * away).sum(axis=1) / (self.between + self.within / images))

    def counts(self, features: np.ndarray) -> np.ndarray:
        """How many images score up to each of `LEVELS` and above the one before. The last takes all the rest."""
        with np.errstate(all="ignore"):  # the coordinator chooses the reference, and no error may depend on the data
            return np.bincount(np.searchsorted(LEVELS[:-1], self.scores(features)), minlength=len(LEVELS))

    def limited_by(self, counts: np.ndarray) -> Self:
        """The reference with the limit that the validation images' summed `counts` call for."""
        images = counts.sum()
        level = LEVELS[np.argmax(images - counts.cumsum() <= FALSE_ALARMS * images)]
        margin = 1 + FEW_IMAGES / max(images, FEW_IMAGES / 4)
        return self.model_copy(update={"limit": max(IMAGE_LIMIT, round(float(level * margin), 1))})


def are_many(unfamiliar: int, images: int) -> bool:
    """Whether more images are marked than the odd ones that any slide has."""
    return unfamiliar >= min(images, 1 + ODD_SHARE * images)


def lab_against_rest(own: Moments, total: Moments) -> dict[str, float | bool] | None:
    """A lab's drift score against the other labs, and whether to flag it. None where either side is too small.

    A lab is a mix of patients, so the more it has, the less it may differ. The noise on both sides is allowed for.
    """
    others = {name: total[name] - own[name] for name in own}
    if not own["patients"] or others["patients"] < FEWEST_PATIENTS:
        return None
    lab, rest = _Gaussian(own), _Gaussian(others)
    along_axes = lab.low_rank * (AXIS_NOISE / lab.patients) ** 2
    precision = _precision(rest.low_rank + along_axes, rest.between + rest.error + lab.noise)
    patient = AXES + np.trace(precision) * rest.between
    noise = np.trace(precision) * (rest.error + lab.noise)
    away = lab.mean - rest.mean
    distance = away @ precision @ away
    limit = patient * (1 + (LIMIT - 1) / lab.patients) + noise * NOISE_LIMIT
    return {"score": float(distance / (patient + noise)), "unlike": bool(distance > limit)}
