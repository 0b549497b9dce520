"""Private heads. One noised sum of moments gives the scaler, the bin edges and all of naive Bayes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedsmear.arrays import prefixed, shapes_of
from fedsmear.heads.dense import Linear
from fedsmear.heads.fitted import Model
from fedsmear.heads.forest import Forest, boosted_classes
from fedsmear.heads.scaler import Scaler
from fedsmear.heads.summaries import Gaussians
from fedsmear.protocol.budget import summed_noise
from fedsmear.seeds import stream
from fedsmear.server.federation import Federation
from fedsmear.tasks.classification.head_requests import Prepare
from fedsmear.tasks.classification.noised_requests import (
    DEPTH,
    HESSIAN_WEIGHT,
    LeafSums,
    LogisticGradient,
    NoisedMoments,
)

INPUT_LENGTH = 3.0  # against the 1 that feeds a bias
TREE_RATE = 0.5
EDGES = ndtri(np.linspace(0.2, 0.8, 13))  # in deviations. Noise would drown a leaf beyond them


@dataclass(frozen=True)
class NoisedFitting:
    federation: Federation
    member: int
    scaler: Scaler
    units: np.ndarray  # by class
    means: np.ndarray  # by class, of the inputs
    variance: np.ndarray  # within a class

    @classmethod
    def begin(cls, federation: Federation, member: int) -> "NoisedFitting":
        request = NoisedMoments(member=member)
        scale, width = request.scale(federation.plan), federation.plan.head_inputs(member)
        noise = summed_noise(federation.plan, "moments") / scale
        units, sums, squares = np.split(federation.aggregate(request)["sums"] / scale, [1, 1 + width], axis=1)
        units = np.maximum(units, 2 * noise[0])  # a noised count can be tiny or negative
        mean, means = sums.sum(axis=0) / units.sum(), sums / units
        second = _shrunk(squares.sum(axis=0) / units.sum(), noise[-1] * np.sqrt(len(units)) / units.sum())
        total = _floored(second - mean**2, width)
        within = _floored(total - (units * (means - mean) ** 2).sum(axis=0) / units.sum(), width)
        scaler = Scaler(mean, np.sqrt(total * width) / INPUT_LENGTH, unit_length=np.array([1], np.uint8))
        federation.broadcast(Prepare(member=member, shapes=shapes_of(vars(scaler))), vars(scaler))
        return cls(federation, member, scaler, units[:, 0], (means - mean) / scaler.scale, within / scaler.scale**2)

    def fit(self, kind: str) -> Model:
        return {"naive_bayes": self._bayes, "logistic_regression": self._logistic, "xgboost": self._trees}[kind]()

    def _bayes(self) -> Model:
        weights = np.ones(len(self.units)) if self.federation.plan.settings.train.balance else self.units
        return Gaussians(weights / weights.sum(), self.means, np.tile(self.variance, (len(self.units), 1)))

    def _logistic(self) -> Model:
        privacy = self.federation.plan.settings.privacy
        heads = [np.zeros((len(self.units), self.scaler.width + 1))]
        for number in range(1, privacy.head_rounds + 1):
            sums = self.federation.aggregate(LogisticGradient(member=self.member, round=number), {"head": heads[-1]})
            heads.append(heads[-1] - privacy.head_lr * sums["sums"] / self.units.sum())
        return Linear(np.mean(heads[len(heads) // 2 :], axis=0).T.astype(np.float32))

    def _trees(self) -> Model:
        """Choosing a split from noised histograms would cost far more than it gains, so only leaves are asked for."""
        plan, inner = self.federation.plan, 2**DEPTH - 1
        rng, forest = stream(plan.settings.seed, "private trees", self.member), Forest.empty(np.zeros(len(self.units)))
        apart = self.means.var(axis=0) / self.variance
        penalty = 2 * summed_noise(plan, "leaves") / HESSIAN_WEIGHT
        for number in range(1, plan.settings.privacy.tree_rounds + 1):
            features = rng.choice(len(apart), inner, p=apart**2 / (apart**2).sum()).astype(np.int32)
            thresholds = (rng.choice(EDGES, inner) * INPUT_LENGTH / np.sqrt(len(apart))).astype(np.float32)
            trees = prefixed("forest/", vars(forest))
            request = LeafSums(member=self.member, round=number, shapes=shapes_of(trees))
            sums = self.federation.aggregate(request, trees | {"features": features, "thresholds": thresholds})["sums"]
            for place, output in enumerate(boosted_classes(len(self.units))):
                hessians = np.maximum(sums[:, 1, place], 0) / HESSIAN_WEIGHT + penalty
                forest = _with_full_tree(forest, output, features, thresholds, sums[:, 0, place], hessians)
        return forest


def _with_full_tree(
    forest: Forest, output: int, features: np.ndarray, thresholds: np.ndarray, first: np.ndarray, second: np.ndarray
) -> Forest:
    root, inner = len(forest.left), len(features)
    first, second = (np.append(np.zeros(inner), sums) for sums in (first, second))
    for node in reversed(range(inner)):
        first[node], second[node] = (sums[2 * node + 1] + sums[2 * node + 2] for sums in (first, second))
    forest, worth = forest.with_leaves(1, as_roots=True).with_leaves(2 * inner), first**2 / second
    splits = slice(root, root + inner)
    forest.feature[splits], forest.threshold[splits] = features, thresholds
    forest.left[splits], forest.gain[splits] = (
        root + 2 * np.arange(inner) + 1,
        worth[1::2] + worth[2::2] - worth[:inner],
    )
    forest.value[root:, output], forest.cover[root:] = -TREE_RATE * np.clip(first / second, -2, 2), second
    return forest


def _shrunk(values: np.ndarray, noise: float) -> np.ndarray:
    """Towards their mean, by as much of their spread as the noise explains."""
    return values.mean() + max(0, 1 - noise**2 / max(values.var(), 1e-30)) * (values - values.mean())


def _floored(variances: np.ndarray, width: int) -> np.ndarray:
    return np.maximum(variances, max(variances.mean() / 2, 0.02 / width))
