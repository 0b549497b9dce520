"""Splitting by whole patients."""

import hmac

import numpy as np


def class_counts(groups: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Images by group and class."""
    counts = np.zeros((groups.max() + 1, classes), dtype=int)
    np.add.at(counts, (groups, labels), 1)
    return counts


def hold_out(counts: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Chooses `share` of the groups, at least one and never all, with the class mix of the whole.

    Groups are lined up by their main class, its share and their size, and one is drawn from each stretch.
    """
    total = len(counts)
    chosen = np.zeros(total, dtype=bool)
    if total < 2:
        return chosen
    sizes = counts.sum(axis=1)
    line = np.lexsort((rng.random(total), sizes, counts.max(axis=1) / sizes, counts.argmax(axis=1)))
    edges = np.linspace(0, total, np.clip(round(share * total), 1, total - 1) + 1).round().astype(int)
    chosen[line[rng.integers(edges[:-1], edges[1:])]] = True
    return chosen


def split_by_hash(key: bytes, owners: np.ndarray, validation_share: float, test_share: float) -> np.ndarray:
    """0, 1 or 2 for training, validation or test, from each id alone: no patient's presence moves another."""
    names, owner = np.unique(owners, return_inverse=True)
    places = np.array([int.from_bytes(hmac.digest(key, name.encode(), "sha256")[:6]) / 2**48 for name in names])
    return np.searchsorted([1 - test_share - validation_share, 1 - test_share], places)[owner]
