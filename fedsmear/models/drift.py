"""The drift score: how unlike the training patients some images are, in the first backbone's features."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from fedsmear.configs.base import Frozen

LIMIT = 2.5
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


class DriftReference(Frozen):
    """A bundle's drift reference: the training patients' mean features, and how far from it an ordinary one lies.

    Distances are Mahalanobis's: otherwise the one direction that tells sick from well would drown all others.
    """

    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    between: float  # the expected squared distance of a patient's mean
    within: float  # and of an image from its patient's mean

    @classmethod
    def of(cls, sums: Moments) -> Self:
        """The reference for the sum of the labs' answers."""
        fit = _Gaussian(sums)
        precision = _precision(fit.low_rank, fit.between + fit.error)
        return cls(
            mean=fit.mean.tolist(),
            precision=precision.tolist(),
            between=AXES + np.trace(precision) * (fit.between + fit.error),
            within=np.trace(precision) * fit.within,
        )

    def score(self, mean: np.ndarray, images: float = np.inf) -> float:
        """About 1 for the folded features of one ordinary patient, and less for a mix of patients."""
        away = mean - self.mean
        return float(away @ np.array(self.precision) @ away / (self.between + self.within / images))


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
