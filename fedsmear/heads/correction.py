"""A linear correction of a model's logits, fitted to a new lab's features with or without labels.

At another lab the classes still form groups, but the groups have moved. So each class's mean is found anew, by soft
k-means that starts from the model's answers and keeps hearing them, and nearness to those means is added to the logits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from fedsmear.seeds import stream

UNLABELLED = -1
MOST_IMAGES = 400  # without labels, and as many with them
FEWEST_IMAGES = 30
FEWEST_IN_A_GROUP = 3  # the mean of fewer would show a single image
LARGEST_SHARE = 0.8  # of images that the model calls one class
LARGEST_OF_TWO = 2 / 3  # of the larger of two groups. Beyond it, the smaller is mostly the larger's tail
LEAST_SEPARATION = 3.6  # in standard deviations. The two halves of one normal distribution lie 2.65 apart

ROUNDS = 8
PULL = 25.0  # of the means, against a model whose answers lead by `USUAL_LEAD` in logits
USUAL_LEAD = 3.0
RIDGE = 0.05  # directions with more than this share of the variance are damped
VIEW_RIDGE = 0.001  # likewise, of the variance between views
MOST_VIEWS = 2000  # that this variance is taken from
SHRINKAGE = 5  # a class's mean counts so many more images, at the lab's mean
UNSEEN_BONUS = 2.0  # for a class without a group, which would otherwise lose its images to the nearest one


class Declined(Exception):
    """The images cannot safely be fitted to. The message says why, as a clause."""


def sample(labels: np.ndarray, classes: int) -> np.ndarray:
    """The places of the images to fit to: a fixed draw from the unlabelled ones, and from each class."""
    rng, chosen = stream("adapt"), [np.empty(0, int)]
    for label in np.unique(labels):
        most = MOST_IMAGES if label == UNLABELLED else max(MOST_IMAGES // classes, 2 * FEWEST_IN_A_GROUP)
        chosen.append(rng.permutation(np.flatnonzero(labels == label))[:most])
    return np.sort(np.concatenate(chosen))


def labels_suffice(labels: np.ndarray, classes: int) -> bool:
    """Whether they can stand alone: each class has a group, or most have and the labels show the rest to be rare."""
    counts = np.bincount(labels[labels != UNLABELLED])
    groups = (counts >= FEWEST_IN_A_GROUP).sum()
    return bool(groups == classes or (groups > classes / 2 and counts.sum() >= FEWEST_IMAGES))


@dataclass(frozen=True)
class _Member:
    """One member's view of the images."""

    logits: np.ndarray  # (images, classes)
    points: np.ndarray  # (images, axes): centred and partly whitened features, of mean squared length 1
    axes: np.ndarray  # (axes, features + 1), which give those from the features and a 1
    scale: float  # how much surer than usual the member is

    @classmethod
    def of(cls, views: np.ndarray, logits: np.ndarray, ridge: float) -> Self:
        features = views.mean(1, dtype=float)
        centre, steady = features.mean(0), _steadying(views - features[:, None])
        _, spread, directions = np.linalg.svd(steady(features - centre), full_matrices=False)
        variances = spread**2 / len(features)
        gains = (variances + ridge * variances.sum() + 1e-12) ** -0.5
        axes = steady(directions) * (gains / np.sqrt(variances @ gains**2 + 1e-3))[:, None]
        lead = (logits.max(1) - logits.mean(1)).mean() * logits.shape[1] / (logits.shape[1] - 1)
        points = (features - centre) @ axes.T
        return cls(logits, points, np.column_stack([axes, -axes @ centre]), max(1, lead / USUAL_LEAD))

    def pull(self, belief: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slopes (classes, axes) and biases of Gaussian classes, from each image's belief in each class."""
        means = belief.T @ self.points / (belief.sum(0) + SHRINKAGE)[:, None]
        return PULL * means, -PULL / 2 * (means**2).sum(1)

    def scores(self, slopes: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """The corrected logits, as of a member that is no surer than usual."""
        return np.asarray(self.logits / self.scale + self.points @ slopes.T + biases)

    def correction(self, groups: np.ndarray, known: np.ndarray) -> np.ndarray:
        """(classes, features + 1), for one-hot groups. The images that are `known` also set the biases."""
        (slopes, biases), seen, labelled = self.pull(groups), groups.any(0), groups[known].any(0)
        biases[~seen] = biases[seen].mean() + UNSEEN_BONUS
        if known.any():
            among = np.ix_(known, labelled)
            biases[labelled] += _even_biases(self.scores(slopes, biases)[among], groups[among])
        matrix = slopes @ self.axes
        matrix[:, -1] += biases
        return np.asarray(self.scale * matrix)


def _steadying(changes: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A symmetric map of rows, which damps what changes between views of one image, and so is not its class."""
    some = changes[:: 1 + len(changes) * changes.shape[1] // MOST_VIEWS]
    _, spread, directions = np.linalg.svd(some.reshape(-1, some.shape[2]), full_matrices=False)
    damping = 1 - (1 + spread**2 / (VIEW_RIDGE * spread @ spread + 1e-9)) ** -0.5
    return lambda rows: rows - (rows @ directions.T * damping) @ directions


def fit_corrections(
    features: Sequence[np.ndarray],
    logits: Sequence[np.ndarray],
    weights: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
) -> list[np.ndarray]:
    """For each member of a blend, a matrix (classes, features + 1) whose product is to be added to its logits.

    Each member's features are (images, views, features), and its logits (images, classes).
    Raises `Declined` where the groups cannot be trusted to be the classes.
    """
    known, each_class = labels != UNLABELLED, np.eye(len(classes))
    suffice = labels_suffice(labels, len(classes))
    wanted = f"{FEWEST_IN_A_GROUP} labelled images of each class"
    if known.all() and not suffice:
        raise Declined(f"it takes {wanted}, or unlabelled ones as well")
    if not known.all() and len(labels) < (fewest := max(FEWEST_IMAGES, FEWEST_IN_A_GROUP * len(classes))):
        raise Declined(f"it takes {fewest} different images, or {wanted}")
    ridge = RIDGE / max(1, known.sum() / 20)  # labels can tell which of the slight directions matter

    def members_on(rows: np.ndarray | slice) -> list[_Member]:
        return [_Member.of(each[rows], own[rows], ridge) for each, own in zip(features, logits, strict=True)]

    def believed(scores: Sequence[np.ndarray]) -> np.ndarray:
        return np.where(known[:, None], each_class[labels], np.tensordot(weights, softmax(scores, axis=2), 1))

    belief = first = believed(logits)
    if not known.all():
        members = members_on(slice(None))
        for _ in range(ROUNDS):
            belief = believed([member.scores(*member.pull(belief)) for member in members])
    groups = each_class[belief.argmax(1)]  # whole images, so that no mean is mostly one of them
    if not known.all() and (doubt := _doubt(first, groups, np.tensordot(weights, logits, 1), classes)):
        raise Declined(f"{doubt}, and such a lab needs {wanted}")
    # A stray image is left out of the centre too, or the other groups' means would add up to it.
    kept = groups @ groups.sum(0) >= FEWEST_IN_A_GROUP
    return [member.correction(groups[kept], known[kept] & suffice) for member in members_on(kept)]


def _doubt(called: np.ndarray, groups: np.ndarray, logits: np.ndarray, classes: Sequence[str]) -> str | None:
    """Why the lab may be mostly of one class, which k-means would cut into several. All arrays are (images, classes).

    A model can be wrong about the shares. So the groups must also lie apart in its logits, which no bias can feign.
    """
    sizes, calls = groups.sum(0), np.bincount(called.argmax(1))
    if calls.max() > LARGEST_SHARE * len(called) or (len(classes) == 2 and sizes.max() > LARGEST_OF_TWO * len(called)):
        return f"most of them seem to be {classes[int(calls.argmax())]}"
    largest = sizes.argmax()
    leads = logits - logits[:, [largest]]
    means = groups.T @ leads / sizes.clip(1)[:, None]
    apart = (means.diagonal() - means[largest]) / (leads - groups @ means).std(0).clip(1e-9)
    others = sizes * (sizes >= FEWEST_IN_A_GROUP) * (np.arange(len(classes)) != largest)
    clear = others @ apart > LEAST_SEPARATION * others.sum()
    return None if clear else "they form no clear groups, as when most are of one class"


def _even_biases(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The biases of least log loss where every class counts alike, with a slight pull towards 0."""
    weights, biases = truth @ (len(truth) / truth.sum(0)) / truth.shape[1], np.zeros(truth.shape[1])
    for _ in range(200):
        biases -= (weights @ (softmax(scores + biases, axis=1) - truth) + biases / 2) / (len(truth) / 2 + 1)
    return biases
