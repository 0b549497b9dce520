"""Joining two detectors' boxes. A box is a row: left, top, right, bottom, class and, if it was found, score.

A labelled box that is marked difficult has -1 - class in place of its class. A detector that learns stages adds a
last column to the boxes that it finds.
"""

import numpy as np

CLASS, SCORE, STAGE = 4, 5, 6
SAME_OBJECT = 0.55  # the overlap from which two boxes of one class are one object, as in Solovyev et al. (2021)
ROWS_AT_ONCE = 256


def is_difficult(labelled: np.ndarray) -> np.ndarray:
    """Which labelled boxes are marked difficult."""
    return labelled[:, CLASS] < 0


def box_classes(labelled: np.ndarray) -> np.ndarray:
    """The class of each labelled box, difficult or not."""
    return np.where(is_difficult(labelled), -1 - labelled[:, CLASS], labelled[:, CLASS]).astype(int)


def overlaps(first: np.ndarray, second: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of one class whose intersection over union is at least `least`: their two rows, and that figure."""
    import torch
    from torchvision.ops import box_iou

    parts, order = [np.empty((3, 0))], np.argsort(first[:, 1], kind="stable")
    for start in range(0, len(first), ROWS_AT_ONCE):  # a band at a time, so that a large field needs no large table
        rows = order[start : start + ROWS_AT_ONCE]
        near = np.flatnonzero((second[:, 3] >= first[rows, 1].min()) & (second[:, 1] <= first[rows, 3].max()))
        table = box_iou(torch.tensor(first[rows, :4]).double(), torch.tensor(second[near, :4]).double()).numpy()
        down, across = np.nonzero((table >= least) & (first[rows, None, CLASS] == second[near, CLASS]))
        parts.append(np.array([rows[down], near[across], table[down, across]]))
    ones, others, figures = np.hstack(parts)
    return ones.astype(int), others.astype(int), figures


def surviving(boxes: np.ndarray, ranks: np.ndarray, overlap: float) -> np.ndarray:
    """Non-maximum suppression, whatever the class. It has no cap on boxes or time."""
    import torch
    from torchvision.ops import nms

    return boxes[nms(torch.tensor(boxes[:, :4]).double(), torch.tensor(ranks).double(), overlap).numpy()]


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
