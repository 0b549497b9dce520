"""The five heads that are made of trees."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from fedsmear.configs.heads import HeadSettings
from fedsmear.configs.privacy import PrivacySettings
from fedsmear.heads.forest import DEEPEST, Forest, VotingForest, boosted_classes, gradients
from fedsmear.heads.growing import Grower, TreeKind
from fedsmear.heads.kind import INPUT_LENGTH, PRIVATE_DEPTH, NoisedNeeds, NoisedSums, Sums
from fedsmear.heads.splits import Gini, Newton, Residuals, Rule

DEEPEST_BOOSTED = 8
LEAST_SHARE = 32  # inputs, for a round that grows beside others
LONGEST_STEP = 2.0  # of such a round, before the rate. On a small class, longer ones overshoot together
PRIVATE_RATE = 0.5
PRIVATE_EDGES = ndtri(np.linspace(0.2, 0.8, 13))  # in deviations. Noise would drown a leaf beyond them


class DecisionTree(TreeKind):
    """One tree, split by Gini impurity. A deeper one grows on from the shallower."""

    name, title, position = "decision_tree", "Decision tree", 2
    model, most = VotingForest, DEEPEST
    grid: tuple[float, ...] = (3, 5, 8)

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Forest]:
        empty, trees = VotingForest.empty(np.zeros(len(sums.images))), self.trees(sums.settings, len(sums.images))
        grower = Grower(sums, self, Gini(sums.settings.min_leaf), empty, [slice(None)] * trees)
        return (grower.grow(int(further)) for further in np.diff(grid, prepend=0))


class RandomForest(DecisionTree):
    """Many decision trees, each on resampled images (Breiman 2001)."""

    name, title, position = "random_forest", "Random forest", 3
    differs = f"{TreeKind.differs} Images are resampled by Poisson weights."
    grid, resampled = (6, 12), True

    def trees(self, settings: HeadSettings, classes: int) -> int:
        return settings.forest_size


class GradientBoosting(TreeKind):
    """Friedman's gradient boosting, stopped early on the validation loss."""

    name, title, position = "gradient_boosting", "Gradient boosting", 4
    model, grid, most, boosted, gradient_channels = Forest, (2, 3), DEEPEST_BOOSTED, True, 3

    def trees(self, settings: HeadSettings, classes: int) -> int:
        return len(boosted_classes(classes))

    def rounds_at_once(self, settings: HeadSettings, width: int) -> int:
        """They follow the same gradients, so their rates must not add up to more than one whole Newton step."""
        if settings.bottleneck:  # a few principal components hold most of the signal, and every tree needs those
            return 1
        return max(1, int(min(settings.rounds_at_once, settings.rounds, 1 / settings.rate, width / LEAST_SHARE)))

    def row_weights(self, weights: np.ndarray, labels: np.ndarray, margins: np.ndarray, shift: float) -> np.ndarray:
        first, second = (part.T * weights for part in gradients(margins, labels))
        return np.stack([first, second, np.ones_like(first)], axis=1)[boosted_classes(len(first))]

    def rule(self, settings: HeadSettings, classes: int, longest: float) -> Rule:
        """How its splits and leaves are chosen."""
        return Residuals(settings.rate * (1 if classes == 2 else (classes - 1) / classes), settings.min_leaf, longest)

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Forest]:
        return (self._boost(sums, int(depth)) for depth in grid)

    def _boost(self, sums: Sums, depth: int) -> Forest:
        settings, outputs = sums.settings, boosted_classes(len(sums.images))
        patience, logs = None if sums.scarce else settings.patience, np.log(np.maximum(sums.priors, 1e-6))
        forest, losses = Forest.empty(logs - (logs[0] if len(logs) == 2 else logs.mean())), dict[int, float]()
        at_once, rng = self.rounds_at_once(settings, sums.width), sums.stream(self.name)
        rule = self.rule(settings, len(logs), LONGEST_STEP if at_once > 1 else math.inf)
        for finished in [*range(0, settings.rounds, at_once), *[settings.rounds] * bool(patience)]:
            shares = _deal(rng, sums.width, at_once)[: max(1, settings.rounds - finished)]
            grower = Grower(sums, self, rule, forest, outputs, shares=shares)
            grower.grow(1)  # which also brings the validation loss of the rounds before
            losses[finished] = grower.validation_loss if finished else math.inf
            best = min(losses, key=losses.__getitem__)
            if patience and (finished - best >= patience or finished == settings.rounds):
                return forest.first(best * len(outputs))
            forest = grower.grow(depth - 1)
        return forest


class XGBoost(GradientBoosting):
    """Boosting by Newton steps (Chen and Guestrin 2016)."""

    name, title, position = "xgboost", "XGBoost", 1
    differs = "It is XGBoost's histogram method, with bin edges from summed counts."
    private = (
        "Splits are drawn at random, favouring features whose noised class means differ. Leaves come from noised sums."
    )
    grid, gradient_channels, as_xgboost_json = (2, 4), 2, True

    def row_weights(self, weights: np.ndarray, labels: np.ndarray, margins: np.ndarray, shift: float) -> np.ndarray:
        doubling = 2 if margins.shape[1] > 2 else 1  # of the hessians, as in XGBoost's softmax
        return super().row_weights(weights, labels, margins, shift)[:, :2] * [[1], [doubling]]

    def rule(self, settings: HeadSettings, classes: int, longest: float) -> Rule:
        return Newton(settings.rate, longest)

    def needs_private(self, privacy: PrivacySettings) -> NoisedNeeds:
        return {"leaf_sums": privacy.tree_rounds}

    def fit_private(self, sums: NoisedSums) -> Forest:
        """Asks only for leaves: choosing a split from noised histograms would cost far more than it gains."""
        rng, forest = sums.stream("private trees"), Forest.empty(np.zeros(len(sums.units)))
        apart, inner = sums.means.var(axis=0) / sums.variance, 2**PRIVATE_DEPTH - 1
        for number in range(1, sums.privacy.tree_rounds + 1):
            features = rng.choice(len(apart), inner, p=apart**2 / (apart**2).sum()).astype(np.int32)
            thresholds = (rng.choice(PRIVATE_EDGES, inner) * INPUT_LENGTH / np.sqrt(len(apart))).astype(np.float32)
            first, second = sums.leaf_sums(number, forest, {"features": features, "thresholds": thresholds})
            for place, output in enumerate(boosted_classes(len(sums.units))):
                forest = _with_full_tree(forest, output, features, thresholds, first[:, place], second[:, place])
        return forest


class AdaBoost(TreeKind):
    """SAMME (Zhu et al. 2009). An image weighs exp(shift - its own class's score), so labs need only the trees."""

    name, title, position = "adaboost", "AdaBoost", 5
    model, grid, most, boosted = Forest, (1, 2), DEEPEST_BOOSTED, True

    def row_weights(self, weights: np.ndarray, labels: np.ndarray, margins: np.ndarray, shift: float) -> np.ndarray:
        return np.array([[weights * np.exp(shift - margins[np.arange(len(labels)), labels]), np.ones(len(labels))]])

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Forest]:
        return (self._boost(sums, int(depth)) for depth in grid)

    def _boost(self, sums: Sums, depth: int) -> Forest:
        classes, shift = len(sums.images), 0.0
        forest = Forest.empty(np.zeros(classes))
        for _ in range(sums.settings.rounds):
            grower = Grower(sums, self, Gini(sums.settings.min_leaf), forest, [slice(None)], shift)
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
            shift += math.log(sums.images.sum() / (wrong + right * math.exp(-say)))
        return forest


def _deal(rng: np.random.Generator, width: int, rounds: int) -> list[list[int]]:
    """The inputs in equal random shares, one for each round. A round that grows alone needs none."""
    return np.sort(rng.choice(width, (rounds, width // rounds), replace=False)).tolist() if rounds > 1 else []


def _with_full_tree(
    forest: Forest, output: int, features: np.ndarray, thresholds: np.ndarray, first: np.ndarray, second: np.ndarray
) -> Forest:
    """Adds a tree from its splits, in breadth-first order, and the gradients and hessians in its leaves."""
    root, inner = len(forest.left), len(features)
    first, second = (np.append(np.zeros(inner), sums) for sums in (first, second))
    for node in reversed(range(inner)):
        first[node], second[node] = (sums[2 * node + 1] + sums[2 * node + 2] for sums in (first, second))
    forest, worth = forest.with_leaves(1, as_roots=True).with_leaves(2 * inner), first**2 / second
    splits = slice(root, root + inner)
    forest.feature[splits], forest.threshold[splits] = features, thresholds
    forest.left[splits] = root + 2 * np.arange(inner) + 1
    forest.gain[splits] = worth[1::2] + worth[2::2] - worth[:inner]
    forest.value[root:, output], forest.cover[root:] = -PRIVATE_RATE * np.clip(first / second, -2, 2), second
    return forest
