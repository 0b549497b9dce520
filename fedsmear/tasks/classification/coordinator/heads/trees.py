"""The five heads that are made of trees. Each yields a model for each depth of its grid."""

import math
from collections.abc import Iterator

import numpy as np

from fedsmear.heads.forest import Forest, VotingForest, boosted_classes
from fedsmear.heads.splits import Gini, Newton, Residuals, Rule
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.coordinator.heads.growing import Grower


def voting_trees(fitting: Fitting, kind: str, depths: list[float]) -> Iterator[Forest]:
    """A deeper forest grows on from the shallower one."""
    trees = fitting.settings.forest_size if kind == "random_forest" else 1
    empty = VotingForest.empty(np.zeros(len(fitting.images)))
    grower = Grower(fitting, kind, Gini(fitting.settings.min_leaf), empty, [slice(None)] * trees)
    for further in np.diff(depths, prepend=0):
        yield grower.grow(int(further))


def gradient_trees(fitting: Fitting, kind: str, depths: list[float]) -> Iterator[Forest]:
    settings, classes = fitting.settings, len(fitting.images)
    shrinkage = 1 if classes == 2 else (classes - 1) / classes
    rule = Newton(settings.rate) if kind == "xgboost" else Residuals(settings.rate * shrinkage, settings.min_leaf)
    return (_boost(fitting, kind, rule, int(depth)) for depth in depths)


def _boost(fitting: Fitting, kind: str, rule: Rule, depth: int) -> Forest:
    """The first question of a round also brings the validation loss of the rounds before it."""
    settings, outputs = fitting.settings, boosted_classes(len(fitting.images))
    patience = None if fitting.balance.scarce else settings.patience
    logs = np.log(np.maximum(fitting.priors, 1e-6))
    forest, losses = Forest.empty(logs - (logs[0] if len(logs) == 2 else logs.mean())), list[float]()
    for finished in range(settings.rounds + bool(patience)):
        grower = Grower(fitting, kind, rule, forest, outputs)
        grower.grow(1)
        losses.append(grower.validation_loss if finished else math.inf)
        best = int(np.argmin(losses))
        if patience and (finished - best >= patience or finished == settings.rounds):
            return forest.first(best * len(outputs))
        forest = grower.grow(depth - 1)
    return forest


def adaboost(fitting: Fitting, kind: str, depths: list[float]) -> Iterator[Forest]:
    return (_samme(fitting, int(depth)) for depth in depths)


def _samme(fitting: Fitting, depth: int) -> Forest:
    """An image's weight is exp(shift - its own class's score), so labs can work it out from the trees."""
    classes, shift = len(fitting.images), 0.0
    forest = Forest.empty(np.zeros(classes))
    for _ in range(fitting.settings.rounds):
        grower = Grower(fitting, "adaboost", Gini(fitting.settings.min_leaf), forest, [slice(None)], shift)
        grown = grower.grow(depth)
        weights = np.array([leaf.sums[:-1] for leaf in grower.leaves.values()])
        right, wrong = weights.max(axis=1).sum(), weights.sum() - weights.max(axis=1).sum()
        say = math.log(right / max(wrong, 1e-4 * right)) + math.log(classes - 1)
        if say <= 1e-9:  # no better than guessing
            break
        grown.gain[len(forest.left) :] *= say
        grown.value[list(grower.leaves)] = say * np.eye(classes)[weights.argmax(axis=1)]
        forest = grown
        if not wrong:
            break
        shift += math.log(fitting.images.sum() / (wrong + right * math.exp(-say)))
    return forest
