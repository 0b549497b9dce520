"""A classifier's test results as counts by patient, whose totals add up over labs."""

from collections.abc import Sequence
from math import prod

import numpy as np

from fedsmear.fusion.calibration import decide
from fedsmear.fusion.histograms import bin_of, scored_classes
from fedsmear.report.jackknife import ByPatient, Counts

BINS = 512  # of the scores that leave a lab
FINE_BINS = 4096  # of those that stay
RELIABILITY_BINS = 15


def tally_shapes(models: int, classes: int, positive: int | None, bins: int = BINS) -> dict[str, tuple[int, ...]]:
    """The shape of each total that a lab sends in a classifier's test round."""
    return {
        "patients": (),
        "confusion": (models, classes, classes),
        "histogram": (models, len(scored_classes(classes, positive)), 2, bins),
        "reliability": (models, 3, RELIABILITY_BINS),  # images, right ones, summed confidence
    }


def count_images(
    probabilities: np.ndarray,
    thresholds: Sequence[float | None],
    labels: np.ndarray,
    patients: np.ndarray,
    positive: int | None,
    bins: int = BINS,
) -> Counts:
    """Each patient's counts, for probabilities (images, models, classes) and a threshold for each model."""
    if np.isnan(probabilities).any():
        raise ValueError("the model's probabilities are not numbers")
    _, models, classes = probabilities.shape
    shapes, scored = tally_shapes(models, classes, positive, bins), scored_classes(classes, positive)
    everyone, patient = np.unique(patients, return_inverse=True)
    truth = labels[:, None, None].astype(np.int64)

    def counted(name: str, cell: np.ndarray, values: np.ndarray | float = 1.0) -> ByPatient:
        """`cell` is (images, models, entries), and flat within a model."""
        start = np.arange(models)[:, None] * prod(shapes[name][1:])
        return ByPatient.of(shapes[name], len(everyone), patient[:, None, None], start + cell, values)

    decided = np.stack([decide(probabilities[:, model], positive, own) for model, own in enumerate(thresholds)], axis=1)
    rows = 2 * np.arange(len(scored)) + (truth == scored)
    confidence, right = probabilities.max(axis=2), probabilities.argmax(axis=2) == labels[:, None]
    level = np.minimum((confidence * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
    return {
        "confusion": counted("confusion", truth * classes + decided[..., None]),
        "histogram": counted("histogram", rows * bins + bin_of(probabilities[..., scored], bins)),
        "reliability": counted(
            "reliability",
            np.arange(3) * RELIABILITY_BINS + level[..., None],
            np.stack([np.ones_like(confidence), right, confidence], axis=-1),
        ),
    }
