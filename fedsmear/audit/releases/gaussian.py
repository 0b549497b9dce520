"""Tests that numbers are independent draws of one centred Gaussian, rounded to a grid of some `step`.

Each errs with a probability of at most `FALSE_ALARM`, which it divides among the comparisons that it makes.
`draws` has one answer a row.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.special import betainc, ndtr
from scipy.stats import chi2

from fedsmear.audit.releases.faults import FALSE_ALARM

BLOCKS = (2, 3, 4, 8, 16, 64, 256, 4096)  # into which an answer is cut
MOST_NUMBERS = 2**18  # of each answer, where a test need not see all


@dataclass(frozen=True)
class Deviation:
    """A standard deviation, and an interval that all but surely holds the true one."""

    value: float
    low: float
    high: float
    numbers: int

    def holds(self, planned: float) -> bool:
        """Whether the interval holds `planned`."""
        return self.low <= planned <= self.high


def deviation(draws: np.ndarray, step: float) -> Deviation:
    """The standard deviation of all the numbers, about zero."""
    count, value = draws.size, math.sqrt(np.square(draws).mean(dtype=np.float64))
    low = max(0, value - step / 2) * math.sqrt(count / chi2.isf(FALSE_ALARM, count))
    return Deviation(value, low, (value + step / 2) * math.sqrt(count / chi2.ppf(FALSE_ALARM, count)), count)


def _any_quiet(squares: np.ndarray, counts: np.ndarray | int, least: float, step: float) -> bool:
    """Whether one of these sums of `counts` squares is too small for a standard deviation of `least`."""
    floor = least * np.sqrt(chi2.ppf(FALSE_ALARM / squares.size, counts) / counts)
    return bool((np.sqrt(squares / counts) + step / 2 < floor).any())


def has_quiet_row(rows: np.ndarray, least: float, step: float) -> bool:
    """Whether some row has a standard deviation surely below `least`."""
    squares = np.square(rows).sum(axis=tuple(range(1, rows.ndim)), dtype=np.float64)
    return _any_quiet(squares, rows[0].size, least, step)


def has_quiet_part(draws: np.ndarray, least: float, step: float) -> bool:
    """Whether some part of the answers has a standard deviation surely below `least`.

    Parts are single coordinates, runs of them, every second one, and slices along each axis.
    """
    squares = np.square(draws).sum(axis=0, dtype=np.float64)
    flat = squares.ravel()
    cuts = [np.array_split(flat, blocks) for blocks in BLOCKS if blocks < flat.size]
    cuts += [[flat[start::2] for start in range(min(2, flat.size))]]
    cuts += [list(np.moveaxis(squares, axis, 0)) for axis in range(squares.ndim) if squares.shape[axis] < flat.size]
    parts = [part for cut in cuts for part in cut]
    sums, sizes = np.array([part.sum() for part in parts]), np.array([part.size for part in parts])
    return _any_quiet(flat, len(draws), least, step) or _any_quiet(sums, sizes * len(draws), least, step)


def has_quiet_sum(draws: np.ndarray, least: float, step: float) -> bool:
    """Whether noise cancels in an answer's total or in its sums along an axis, where an exact count would show."""
    for axes in {tuple(range(1, draws.ndim)), *((axis,) for axis in range(1, draws.ndim))}:
        sums = draws.sum(axis=axes, dtype=np.float64)
        if _any_quiet(np.square(sums).sum(axis=0) * sums.size / draws.size, len(draws), least, step):
            return True
    return False


def is_normal(draws: np.ndarray, planned: float, step: float) -> bool:
    """Whether the numbers fit the planned Gaussian, by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    values = np.sort(draws.ravel()[:: -(-draws.size // MOST_NUMBERS)])
    gap = np.abs(ndtr(values / planned) - (np.arange(len(values)) + 0.5) / len(values)).max()
    return bool(gap <= math.sqrt(math.log(2 / FALSE_ALARM) / (2 * len(values))) + step / planned)


def is_autocorrelated(draws: np.ndarray, most: float) -> bool:
    """Whether an answer correlates with itself at any lag (Laurent and Massart). `most` bounds the deviation."""
    rows = draws.reshape(len(draws), -1)[:, :MOST_NUMBERS].astype(np.float64)
    width = rows.shape[1]
    length = fft.next_fast_len(2 * width, real=True)
    products = fft.irfft(sum(np.abs(fft.rfft(row, length)) ** 2 for row in rows), length)[1:width]
    pairs, rarity = len(rows) * (width - np.arange(1, width)), math.log(2 * width / FALSE_ALARM)
    return bool((np.abs(products) > most**2 * (np.sqrt(2 * pairs * rarity) + 2 * rarity)).any())


def are_related(first: np.ndarray, second: np.ndarray | None, step: float) -> bool:
    """Whether a row of `first` lies too near in direction to one of `second` or, without that, to another of its own.

    Between independent rows the squared sine of the angle has a beta distribution, whatever their scales.
    """
    one, other = (
        rows.reshape(len(rows), -1).astype(np.float64) for rows in (first, first if second is None else second)
    )
    width, norms = one.shape[1], [np.maximum(np.linalg.norm(rows, axis=1), step) for rows in (one, other)]
    cosines = one @ other.T / np.outer(*norms)
    blur = step * math.sqrt(width) / np.minimum.outer(*norms)  # what rounding can do to the angle
    sines = np.minimum(1, np.sqrt(np.maximum(0, 1 - cosines**2)) + blur)
    sines = sines[np.triu_indices(len(one), 1)] if second is None else sines
    return bool(sines.size and betainc((width - 1) / 2, 0.5, sines.min() ** 2) < FALSE_ALARM / sines.size)
