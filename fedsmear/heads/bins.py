"""Shared bin edges: quantiles read from counts on a fine public grid."""

import numpy as np

CELLS = 1024
REACH = 4.0  # in asinh of a standardised input: 27 deviations either way, and finest near the mean


def fine_counts(inputs: np.ndarray) -> np.ndarray:
    """(inputs, CELLS)."""
    cells = ((np.arcsinh(inputs.T, order="C") / REACH + 1) * (CELLS / 2)).clip(0, CELLS - 1).astype(np.int16)
    return np.array([np.bincount(column, minlength=CELLS) for column in cells])


def quantile_edges(counts: np.ndarray, bins: int) -> np.ndarray:
    """(inputs, bins - 1). An edge that repeats only leaves a bin empty."""
    upper_edges = np.sinh(np.linspace(-REACH, REACH, CELLS + 1)[1:]).astype(np.float32)
    shares = np.arange(1, bins) / bins
    return np.array([upper_edges[np.searchsorted(below, shares * below[-1])] for below in counts.cumsum(axis=1)])


def binned(inputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """(inputs, rows). A value is in bin b or lower exactly if it is below edge b."""
    columns = zip(edges, np.ascontiguousarray(inputs.T), strict=True)
    return np.array([np.searchsorted(own, column, side="right") for own, column in columns], dtype=np.uint8)
