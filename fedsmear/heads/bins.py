"""Histograms on shared bin edges, which are quantiles read from counts on a fine public grid."""

from itertools import zip_longest

import numpy as np
import torch

CELLS = 1024
VALUES_AT_ONCE = 2**16  # so that their 64-bit indices stay in the processor's cache
REACH = 4.0  # in asinh of a standardised input: 27 deviations either way, and finest near the mean


def fine_counts(inputs: np.ndarray) -> np.ndarray:
    """How many rows fall in each cell of the fine grid, (inputs, CELLS)."""
    cells = ((np.arcsinh(inputs.T, order="C") / REACH + 1) * (CELLS / 2)).clip(0, CELLS - 1).astype(np.int16)
    return np.array([np.bincount(column, minlength=CELLS) for column in cells])


def quantile_edges(counts: np.ndarray, bins: int) -> np.ndarray:
    """Edges (inputs, bins - 1) that part `fine_counts` equally. An edge that repeats only leaves a bin empty."""
    upper_edges = np.sinh(np.linspace(-REACH, REACH, CELLS + 1)[1:]).astype(np.float32)
    shares = np.arange(1, bins) / bins
    return np.array([upper_edges[np.searchsorted(below, shares * below[-1])] for below in counts.cumsum(axis=1)])


def binned(inputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each value's bin, (inputs, rows). A value is in bin b or lower exactly if it is below edge b."""
    columns = zip(edges, np.ascontiguousarray(inputs.T), strict=True)
    # Comparing with every edge is several times as fast as a binary search, whose branches cannot be predicted.
    return np.array([(column >= own[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8) for own, column in columns])


def weighted_histograms(
    values: np.ndarray, weights: np.ndarray, bins: int, offsets: np.ndarray | None = None
) -> np.ndarray:
    """Sums (channels, inputs, bins) of weights (channels, rows), by the rows' bins (inputs, rows) plus `offsets`.

    Sums of whole numbers are exact. Two channels travel as one complex number, which nearly halves the time.
    """
    pairs = zip_longest(weights[::2], weights[1::2], fillvalue=0)
    sources = torch.from_numpy(np.array([real + 1j * imaginary for real, imaginary in pairs], np.complex128))
    sums = sources.new_zeros(len(sources), len(values), bins)
    step = max(1, VALUES_AT_ONCE // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        index = torch.from_numpy(values[start : start + step]).long()
        if offsets is not None:
            index += torch.from_numpy(offsets)
        sums[:, start : start + step].scatter_add_(2, *torch.broadcast_tensors(index[None], sources[:, None]))
    return np.array([part for pair in sums.numpy() for part in (pair.real, pair.imag)][: len(weights)])
