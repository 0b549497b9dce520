"""Choosing splits from summed histograms, which are (channels, features, bins) for each node."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

LEAST_GAIN = 1e-6  # as in XGBoost


class Rule(Protocol):
    """How a tree chooses its splits and leaves. All methods take sums with the channels first."""

    def worth(self, sums: np.ndarray) -> np.ndarray:
        """A node's score. A split gains that of its two sides, less that of the whole."""

    def size(self, sums: np.ndarray) -> np.ndarray:
        """A node's size, as a multiple of the smallest leaf."""

    def value(self, sums: np.ndarray) -> np.ndarray:
        """What a leaf adds to the scores."""

    def may_split(self, sums: np.ndarray) -> bool:
        """Whether a node could have two leaves."""
        return bool(self.size(sums) >= 2)


@dataclass(frozen=True)
class Newton(Rule):
    """XGBoost (Chen and Guestrin 2016), at its default penalty and least child weight. Gradients and hessians."""

    rate: float
    longest: float = math.inf  # step, before the rate

    def worth(self, sums: np.ndarray) -> np.ndarray:
        return sums[0] ** 2 / (sums[1] + 1)

    def size(self, sums: np.ndarray) -> np.ndarray:
        return sums[1]

    def value(self, sums: np.ndarray) -> np.ndarray:
        return -self.rate * _within(sums[0] / (sums[1] + 1), self.longest) * (sums[1] >= 1)


@dataclass(frozen=True)
class Residuals(Rule):
    """Friedman's boosting: least squares for the splits, a Newton step for the leaves. Gradients, hessians and rows."""

    rate: float
    min_leaf: int
    longest: float = math.inf

    def worth(self, sums: np.ndarray) -> np.ndarray:
        return sums[0] ** 2 / np.maximum(sums[2], 1)

    def size(self, sums: np.ndarray) -> np.ndarray:
        return sums[2] / self.min_leaf

    def value(self, sums: np.ndarray) -> np.ndarray:
        # Where every row is confidently wrong, the Newton step has no bound.
        return -self.rate * _within(sums[0] / max(sums[1], 1e-9), min(self.longest, 10))


def _within(step: np.ndarray, longest: float) -> np.ndarray:
    return np.minimum(np.maximum(step, -longest), longest)


@dataclass(frozen=True)
class Gini(Rule):
    """Gini impurity. Its channels are the weight of each class, and then rows."""

    min_leaf: int

    def worth(self, sums: np.ndarray) -> np.ndarray:
        return np.square(sums[:-1]).sum(axis=0) / np.maximum(sums[:-1].sum(axis=0), 1e-12)

    def size(self, sums: np.ndarray) -> np.ndarray:
        return sums[-1] / self.min_leaf

    def value(self, sums: np.ndarray) -> np.ndarray:
        return sums[:-1] / max(sums[:-1].sum(), 1e-12)

    def may_split(self, sums: np.ndarray) -> bool:
        return bool(self.size(sums) >= 2 and np.count_nonzero(sums[:-1]) > 1)


@dataclass(frozen=True)
class Split:
    """Where to split a node, with what that gains and the sums on either side."""

    column: int  # of the histogram
    edge: int
    gain: float
    sides: tuple[np.ndarray, np.ndarray]


def best_split(histogram: np.ndarray, rule: Rule) -> Split | None:
    """The split that gains most, if any gains."""
    left, whole = histogram.cumsum(axis=2), histogram[:, 0].sum(axis=1)
    right = whole[:, None, None] - left
    worth = rule.worth(left) + rule.worth(right)
    worth *= (rule.size(left) >= 1) & (rule.size(right) >= 1)
    column, edge = divmod(int(worth.argmax()), worth.shape[1])
    gain = float(worth[column, edge] - rule.worth(whole))
    if gain <= LEAST_GAIN:
        return None
    return Split(column, edge, gain, (left[:, column, edge].copy(), right[:, column, edge].copy()))
