"""How many cells a model calls in a patient's blood: a beta-binomial count, since its error rates vary by patient.

The terms are those of Delahunt, Gachuhi and Horning (2024), doi:10.3389/fmala.2024.1250220. A `share` is the true one
of infected cells among all that are counted.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import betaln

from fedsmear.models.patient_rule import ErrorRates

POWER = 0.95  # of the patients at the limit of detection, who must come out positive
STEPS = 2**30  # between the shares 0 and 1


@dataclass(frozen=True)
class Calls:
    """The distribution of the number of calls among so many `cells`."""

    rates: ErrorRates
    cells: int
    thick: bool = False  # a missed parasite is then counted nowhere, where a missed cell counts as a healthy one

    def _moments(self, share: float) -> tuple[float, float]:
        """The mean and the variance, between patients, of the share that is called."""
        true, false = self.rates.true, self.rates.false
        counted = 1 - self.thick * share * (1 - true.mean)
        mean = (share * true.mean + (1 - share) * false.mean) / counted
        swing = share * (1 - self.thick * mean)
        return min(mean, 1 - 1e-9), (swing**2 * true.variance + (1 - share) ** 2 * false.variance) / counted**2

    def _chances(self, most: int, share: float) -> np.ndarray:
        """Of each count from 0 to `most`. scipy.stats.betabinom gives the same, ten times more slowly."""
        mean, variance = self._moments(share)
        size, count = np.clip(mean * (1 - mean) / max(variance, 1e-30) - 1, 1e-3, 1e9), np.arange(most + 1)
        alpha, beta, rest = mean * size, (1 - mean) * size, self.cells - count
        ways = -np.log(self.cells + 1) - betaln(count + 1, rest + 1)
        return np.exp(ways + betaln(count + alpha, rest + beta) - betaln(alpha, beta))

    def limit(self, specificity: float) -> int:
        """The count that all but 1 - `specificity` of healthy patients stay within."""
        mean, variance = self._moments(0)
        spread = np.sqrt((self.cells * mean + self.cells**2 * variance) / (1 - specificity))  # Chebyshev's bound
        most = min(self.cells, int(self.cells * mean + spread) + 1)
        return min(most, int(np.searchsorted(self._chances(most, 0).cumsum(), specificity)))

    def detection_limit(self, specificity: float) -> float:
        """The limit of detection: the least share at which 95% of patients pass `limit`. It is 1 if there is none."""
        limit = self.limit(specificity)
        return _crossing(lambda share: self._chances(limit, share).sum() - (1 - POWER))

    def estimate(self, called: int) -> tuple[float, float, float]:
        """The share that gives this count on average, and its 95% interval, by inverting the mid-p test."""

        def end(tail: float) -> float:
            return _crossing(lambda share: (each := self._chances(called, share)).sum() - each[-1] / 2 - tail)

        share = _crossing(lambda share: called / self.cells - self._moments(share)[0])
        # However few the calls, blood with three infected cells among these could have given none.
        return share, min(share, end(0.975)), max(share, end(0.025), min(1, 3 / self.cells))


def _crossing(falling: Callable[[float], float]) -> float:
    """The share at which a falling function reaches 0, or else the nearer of 0 and 1."""
    if falling(0) <= 0:
        return 0.0
    if falling(1) >= 0:
        return 1.0
    # Importing scipy.optimize would take a seventh of the time that `predict` has for one cell.
    return bisect_left(range(STEPS), 0.0, key=lambda step: -falling(step / STEPS)) / STEPS
