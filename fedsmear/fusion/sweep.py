"""The exact counts of a two-model blend at every weight w in [0, 1].

Each class's blended probability is a line in w, so an image's decision changes only where the top line
changes. Sorting those points gives a step function, whose highest step is the true optimum.
"""

from dataclasses import dataclass

import numpy as np

from fedsmear.fusion.counts import Counts


@dataclass(frozen=True)
class Sweep:
    breaks: np.ndarray  # ascending
    counts: Counts  # one more than the breaks: the steps between them

    def step_at(self, w: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.breaks, w, side="right")

    def middles(self) -> np.ndarray:
        edges = np.concatenate([[0], self.breaks, [1]])
        return (edges[:-1] + edges[1:]) / 2


def sweep(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> Sweep:
    """For the blend w * first + (1 - w) * second of probabilities (rows, classes)."""
    classes = first.shape[1]
    slope = first - second
    top = second.argmax(axis=1)
    rows = np.arange(len(labels))
    # Each change adds or takes one image from a class: (w, class, +1 or -1, row).
    changes = [(np.zeros(len(rows)), top, np.ones_like(top), rows)]
    while len(rows):
        catching_up = slope[rows] - slope[rows, top, None]
        behind = second[rows, top, None] - second[rows]
        crossing = np.divide(behind, catching_up, out=np.full(behind.shape, np.inf), where=catching_up > 0)
        w, successor = crossing.min(axis=1).round(12), crossing.argmin(axis=1)
        changed = w < 1
        w, old, top, rows = w[changed], top[changed], successor[changed], rows[changed]
        changes += [(w, old, -np.ones_like(old), rows), (w, top, np.ones_like(top), rows)]
    w, decided, change, row = (np.concatenate(column) for column in zip(*changes, strict=True))
    points, step = np.unique(np.concatenate([[0], w]), return_inverse=True)
    hits, calls = np.zeros((2, len(points), classes), dtype=np.int64)
    np.add.at(calls, (step[1:], decided), change)
    np.add.at(hits, (step[1:], decided), change * (decided == labels[row]))
    support = np.bincount(labels, minlength=classes)
    return Sweep(points[1:], Counts(hits.cumsum(axis=0), calls.cumsum(axis=0), support, np.empty(0)))
