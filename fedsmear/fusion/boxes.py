"""Joining two detectors' boxes. A box is a row: left, top, right, bottom, class and, if it was found, score.

A labelled box that is marked difficult has -1 - class in place of its class. A detector that learns stages adds a
last column to the boxes that it finds.
"""

import numpy as np

CLASS, SCORE, STAGE = 4, 5, 6
SAME_OBJECT = 0.55  # the overlap from which two boxes of one class are one object, as in Solovyev et al. (2021)
ROWS_AT_ONCE = 256
RIVALS = 96  # the boxes that suppression settles among themselves, before it sets those against all the rest


def is_difficult(labelled: np.ndarray) -> np.ndarray:
    """Which labelled boxes are marked difficult."""
    return labelled[:, CLASS] < 0


def box_classes(labelled: np.ndarray) -> np.ndarray:
    """The class of each labelled box, difficult or not."""
    return np.where(is_difficult(labelled), -1 - labelled[:, CLASS], labelled[:, CLASS]).astype(int)


def overlaps(first: np.ndarray, second: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of one class whose intersection over union is at least `least`: their two rows, and that figure."""
    parts, order = [np.empty((3, 0))], np.argsort(first[:, 1], kind="stable")
    for start in range(0, len(first), ROWS_AT_ONCE):  # a band at a time, so that a large field needs no large table
        rows = order[start : start + ROWS_AT_ONCE]
        near = np.flatnonzero((second[:, 3] >= first[rows, 1].min()) & (second[:, 1] <= first[rows, 3].max()))
        down, across, figures = _touching(first[rows], second[near])
        kept = (figures >= least) & (first[rows[down], CLASS] == second[near[across], CLASS])
        parts.append(np.array([rows[down], near[across], figures])[:, kept])
    ones, others, figures = np.hstack(parts)
    return ones.astype(int), others.astype(int), figures


def _touching(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs that share some area, whatever their classes: their two rows, and their intersection over union."""
    one, other = (np.ascontiguousarray(boxes[:, :4].T, float) for boxes in (first, second))
    shared = (one[:2, :, None] < other[2:, None]) & (one[2:, :, None] > other[:2, None])
    down, across = np.divmod(np.flatnonzero(shared[0] & shared[1]), len(second))
    one, other = one.take(down, axis=1), other.take(across, axis=1)
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), one[2:] - one[:2], other[2:] - other[:2]
    with np.errstate(all="ignore"):
        both, own, others = (width * height for width, height in sides)
        return down, across, both / (own + others - both)


def surviving(boxes: np.ndarray, ranks: np.ndarray, overlap: float) -> np.ndarray:
    """Non-maximum suppression, whatever the class, with the highest rank first. It has no cap on boxes or time."""
    waiting, kept = boxes[np.argsort(-ranks, kind="stable")], [boxes[:0]]
    while len(waiting):
        best, waiting = waiting[:RIVALS], waiting[RIVALS:]
        higher, lower, figures = _touching(best, best)
        rivals, stands = (higher < lower) & (figures > overlap), np.ones(len(best), bool)
        for one, other in zip(higher[rivals].tolist(), lower[rivals].tolist(), strict=True):
            if stands[one]:
                stands[other] = False
        kept.append(best[stands])
        _, lower, figures = _touching(kept[-1], waiting)
        waiting = np.delete(waiting, lower[figures > overlap], axis=0)
    return np.concatenate(kept)


def suppress(boxes: np.ndarray) -> np.ndarray:
    """Non-maximum suppression within each class, by score."""
    classes = (boxes[boxes[:, CLASS] == label] for label in np.unique(boxes[:, CLASS]))
    return np.concatenate([boxes[:0], *(surviving(own, own[:, SCORE], SAME_OBJECT) for own in classes)])


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The detector paper's ensemble: both models' boxes go through one suppression."""
    return suppress(np.concatenate([first, second]))


def weighted(first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
    """Weighted box fusion. Each model's boxes are already suppressed, so a cluster has at most one of each."""
    ones, others, figures = overlaps(first, second, SAME_OBJECT)
    partner, free = np.full(len(first), -1), np.ones(len(second), dtype=bool)
    for pair in np.argsort(-figures, kind="stable"):
        if partner[ones[pair]] < 0 and free[others[pair]]:
            partner[ones[pair]], free[others[pair]] = others[pair], False
    first, second = first.copy(), second.copy()
    first[:, SCORE] *= weight
    second[:, SCORE] *= 1 - weight
    fused, twins = first[partner >= 0], second[partner[partner >= 0]]
    scores = fused[:, SCORE] + twins[:, SCORE]
    fused[:, :4] += (twins[:, :4] - fused[:, :4]) * (twins[:, SCORE] / scores)[:, None]
    fused[:, SCORE] = scores
    boxes = np.concatenate([fused, first[partner < 0], second[free]])
    return boxes[boxes[:, SCORE] > 0]
