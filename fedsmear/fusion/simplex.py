"""Weights that are not negative and add up to one."""

from itertools import combinations
from math import comb

import numpy as np

FINEST = 200


def project(points: np.ndarray) -> np.ndarray:
    """The nearest weights to each point (Duchi et al. 2008). For (w, 1 - w) this is min(1, max(0, w))."""
    if points.shape[1] == 2:
        w = np.clip((1 + points[:, 0] - points[:, 1]) / 2, 0, 1)
        return np.column_stack([w, 1 - w])
    excess = (np.cumsum(-np.sort(-points, axis=1), axis=1) - 1) / np.arange(1, points.shape[1] + 1)
    return np.maximum(points - excess.max(axis=1, keepdims=True), 0)


def complete(free: np.ndarray) -> np.ndarray:
    """Weights from all but the last of them."""
    return project(np.column_stack([free, 1 - free.sum(axis=1)]))


def grid(members: int, most: int) -> np.ndarray:
    """The finest even grid with at most `most` points, and equal weights."""
    steps = 1
    while steps < FINEST and comb(steps + members, members - 1) <= most:
        steps += 1
    bars = np.array(list(combinations(range(steps + members - 1), members - 1)))
    points = (np.diff(bars, prepend=-1, append=steps + members - 1, axis=1) - 1) / steps
    return points if steps % members == 0 else np.vstack([points, np.full(members, 1 / members)])
