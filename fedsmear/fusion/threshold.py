"""Turning probabilities into a decision."""

import numpy as np

from fedsmear.fusion.histograms import lower_edges


def decide(probabilities: np.ndarray, positive: int | None, threshold: float | None) -> np.ndarray:
    if threshold is None or positive is None:
        return probabilities.argmax(axis=-1)
    return np.where(probabilities[..., positive] >= threshold, positive, 1 - positive)


def threshold_for(sensitivity: float, positives: np.ndarray) -> float:
    """The highest bin edge at which the target is met, given the histogram of diseased images."""
    found = np.cumsum(positives[::-1])[::-1]
    return float(lower_edges(len(positives))[found >= sensitivity * found[0] - 1e-9].max())
