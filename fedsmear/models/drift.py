"""How unlike the training patients some images are, from the moments of the first backbone's features."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from fedsmear.configs.base import Frozen

LIMIT = 2.5
WIDTH = 64  # features are added up into this many, so that their covariance is small and well measured
SHRINKAGE = 0.03
FEWEST_PATIENTS = 10  # to know how patients differ
FEWEST_IMAGES = 8  # to judge a batch
Moments = Mapping[str, np.ndarray]
SHAPES = {"means": (WIDTH,), "squares": (WIDTH, WIDTH), "within": (WIDTH, WIDTH)}


def folded(features: np.ndarray) -> np.ndarray:
    padded = np.pad(features.astype(np.float64), ((0, 0), (0, -features.shape[1] % WIDTH)))
    return padded.reshape(len(padded), padded.shape[1] // WIDTH, WIDTH).sum(axis=1)


def moments_of(features: np.ndarray, patients: np.ndarray) -> dict[str, np.ndarray]:
    sums, everyone = {name: np.zeros(shape) for name, shape in SHAPES.items()}, np.unique(patients)
    for own in (folded(features[patients == patient]) for patient in everyone):
        mean = own.mean(axis=0)
        sums["means"] += mean
        sums["squares"] += np.outer(mean, mean)
        sums["within"] += (own - mean).T @ (own - mean) / len(own)
    return sums | {"patients": np.array(len(everyone))}


class Usual(Frozen):
    """Distances are Mahalanobis's: otherwise the one direction that tells sick from well would drown all others."""

    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    between: float  # the expected squared distance of a patient's mean
    within: float  # and of an image from its patient's mean

    @classmethod
    def of(cls, sums: Moments) -> Self:
        mean, square, within = (sums[name] / sums["patients"] for name in SHAPES)
        between = square - np.outer(mean, mean)
        precision = np.linalg.inv(
            between + within + (SHRINKAGE * np.trace(between + within) / WIDTH + 1e-6) * np.eye(WIDTH)
        )
        spreads = {"between": max((precision * between).sum(), 1e-6), "within": (precision * within).sum()}
        return cls(mean=mean.tolist(), precision=precision.tolist(), **spreads)

    def score(self, mean: np.ndarray, images: float = np.inf) -> float:
        """About 1 for the folded features of one ordinary patient, and less for a mix of patients."""
        away = mean - self.mean
        return float(away @ np.array(self.precision) @ away / (self.between + self.within / images))


def lab_against_rest(own: Moments, total: Moments) -> dict[str, float | bool] | None:
    """A lab is a mix of patients, so the more it has, the less it may differ."""
    rest = {name: total[name] - own[name] for name in own}
    if not own["patients"] or rest["patients"] < FEWEST_PATIENTS:
        return None
    score = Usual.of(rest).score(own["means"] / own["patients"])
    return {"score": score, "unlike": bool(score > 1 + (LIMIT - 1) / own["patients"])}
