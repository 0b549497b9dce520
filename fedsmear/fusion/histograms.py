"""Binned probabilities: they add up over labs, and give ROC and precision-recall curves.

A histogram has the shape (..., 2, bins): images of other classes, then of the class itself.
"""

import numpy as np
import scipy

FLOOR = 1e-12  # no probability counts as nearer than this to 0 or 1
# Bins are even in asinh(logit): fine around one half, and still apart near 0 and 1, where most scores lie.
REACH = float(np.arcsinh(-np.log(FLOOR)))


def bin_of(probabilities: np.ndarray, bins: int) -> np.ndarray:
    """The bin of each probability."""
    clipped = np.clip(probabilities.astype(np.float64), FLOOR, 1 - FLOOR)
    position = (np.arcsinh(np.log(clipped) - np.log1p(-clipped)) / REACH + 1) / 2
    return np.clip((position * bins).astype(np.int64), 0, bins - 1)


def lower_edges(bins: int) -> np.ndarray:
    """The probability at which each bin begins."""
    edges = scipy.special.expit(np.sinh(np.linspace(-REACH, REACH, bins + 1)[:-1]))
    edges[0] = 0
    return edges


def scored_classes(classes: int, positive: int | None) -> list[int]:
    """The classes that get a curve: the diseased one of two, otherwise each against the rest."""
    return list(range(classes)) if positive is None else [positive]


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or NaN where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def defined_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis of what is not NaN."""
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def flagged(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positives as the threshold comes down, bin by bin."""
    totals = np.cumsum(histogram[..., ::-1], axis=-1, dtype=np.float64)
    return totals[..., 0, :], totals[..., 1, :]


def roc_auc(histogram: np.ndarray) -> np.ndarray:
    """The area under the ROC curve. Two images in one bin count as a tie."""
    false, true = flagged(histogram)
    ranked_above = true - histogram[..., 1, ::-1] / 2
    return ratio((histogram[..., 0, ::-1] * ranked_above).sum(axis=-1), false[..., -1] * true[..., -1])


def average_precision(histogram: np.ndarray) -> np.ndarray:
    """The precision at each bin, weighted by the recall that it adds."""
    false, true = flagged(histogram)
    return ratio(np.nansum(histogram[..., 1, ::-1] * ratio(true, true + false), axis=-1), true[..., -1])
