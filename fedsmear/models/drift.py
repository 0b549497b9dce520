"""How unlike the training patients some images are, from the moments of the first backbone's features."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from fedsmear.configs.base import Frozen

LIMIT = 4.0  # a mean that lies, over all features, two deviations from the usual patient's
FEWEST_PATIENTS = 10  # to know how patients differ
FEWEST_IMAGES = 8  # to judge a batch
Moments = Mapping[str, np.ndarray]


def moments_of(features: np.ndarray, patients: np.ndarray) -> dict[str, np.ndarray]:
    each = [features[patients == patient].astype(np.float64) for patient in np.unique(patients)]
    means, within = (
        np.reshape([part(own, axis=0) for own in each], (-1, features.shape[1])) for part in (np.mean, np.var)
    )
    return {
        "patients": np.array(len(each)),
        "means": means.sum(0),
        "squares": (means**2).sum(0),
        "within": within.sum(0),
    }


class Usual(Frozen):
    mean: tuple[float, ...]
    between: tuple[float, ...]  # the variance of patients' means
    within: tuple[float, ...]

    @classmethod
    def of(cls, sums: Moments) -> Self:
        mean, square, within = (sums[name] / sums["patients"] for name in ("means", "squares", "within"))
        return cls(mean=mean.tolist(), between=np.maximum(square - mean**2, 0).tolist(), within=within.tolist())

    def score(self, mean: np.ndarray, images: float = np.inf) -> float:
        """About 1 for the images of one ordinary patient, and less for a mix of patients."""
        variance = np.array(self.between) + np.array(self.within) / images
        return float(np.mean((mean - self.mean) ** 2 / (variance + 0.01 * variance.mean() + 1e-12)))


def lab_against_rest(own: Moments, total: Moments) -> dict[str, float | bool] | None:
    """A lab is a mix of patients, so the more it has, the less it may differ."""
    rest = {name: total[name] - own[name] for name in own}
    if not own["patients"] or rest["patients"] < FEWEST_PATIENTS:
        return None
    score = Usual.of(rest).score(own["means"] / own["patients"])
    return {"score": score, "unlike": bool(score > 1 + (LIMIT - 1) / own["patients"])}
