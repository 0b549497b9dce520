"""A linear correction of a model's logits, fitted to a new lab's features with or without labels."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from fedsmear.seeds import stream

UNLABELLED = -1
MOST_IMAGES = 400  # without labels, and as many with them
FEWEST_IMAGES = 20
FEWEST_IN_A_CLASS = 3
PULL = 5.0
ROUNDS = 5


class Declined(Exception):
    """The images cannot safely be fitted to. The message says why, as a clause."""


def sample(labels: np.ndarray, classes: int) -> np.ndarray:
    """The places of the images to fit to: a fixed draw from the unlabelled ones, and from each class."""
    rng, chosen = stream("adapt"), [np.empty(0, int)]
    for label in np.unique(labels):
        most = MOST_IMAGES if label == UNLABELLED else max(MOST_IMAGES // classes, 2 * FEWEST_IN_A_CLASS)
        chosen.append(rng.permutation(np.flatnonzero(labels == label))[:most])
    return np.sort(np.concatenate(chosen))


def fit_corrections(
    features: Sequence[np.ndarray],
    logits: Sequence[np.ndarray],
    weights: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
) -> list[np.ndarray]:
    """For each member of a blend, a matrix (classes, features + 1) whose product is to be added to its logits."""
    known = labels != UNLABELLED
    counts = np.bincount(labels[known], minlength=len(classes))

    def beliefs(scores: Sequence[np.ndarray], prior: np.ndarray | float = 0) -> np.ndarray:
        blend = sum(weight * softmax(2 * each + prior, 1) for weight, each in zip(weights, scores, strict=True))
        return np.where(known[:, None], np.eye(len(classes))[labels], blend)

    if counts.min() < FEWEST_IN_A_CLASS:
        if len(labels) < FEWEST_IMAGES:
            raise Declined(f"it takes {FEWEST_IMAGES} images, or {FEWEST_IN_A_CLASS} labels of each class")
        shares = np.unique(beliefs(logits).argmax(1), return_counts=True)[1] / len(labels)
        if np.exp(-shares @ np.log(shares)) < 1.4 + len(classes) / 4:
            raise Declined("the images are too much of one class")
    belief = beliefs(logits)
    for _ in range(ROUNDS):
        fitted = [_pull(each, belief) for each in features]
        scores = [
            own + each @ fit[:, :-1].T + fit[:, -1] for own, each, fit in zip(logits, features, fitted, strict=True)
        ]
        belief = beliefs(scores, np.log(belief.sum(0) + 1))
    return fitted


def _pull(features: np.ndarray, belief: np.ndarray) -> np.ndarray:
    centre = features.mean(0)
    centred = features - centre
    means = belief.T @ centred
    slope = PULL * means / (np.linalg.norm(means, axis=1, keepdims=True) * np.sqrt(centred.var(0).sum())).clip(1e-9)
    return np.column_stack([slope, -slope @ centre])
