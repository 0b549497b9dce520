"""The noised sums from which private heads learn. One draw of the moments gives the scaler and all of naive Bayes."""

import numpy as np

from fedsmear.arrays import Arrays, prefixed, shapes_of
from fedsmear.heads.forest import Forest
from fedsmear.heads.kind import INPUT_LENGTH, NoisedSums
from fedsmear.heads.scaler import Scaler
from fedsmear.protocol.budget import summed_noise
from fedsmear.seeds import stream
from fedsmear.server.federation import Federation
from fedsmear.tasks.classification.head_requests import Prepare
from fedsmear.tasks.classification.noised_requests import HESSIAN_WEIGHT, LeafSums, LogisticGradient, NoisedMoments


class NoisedFitting(NoisedSums):
    """Asks the labs for noised sums over one backbone's features, which they must already hold."""

    def __init__(self, federation: Federation, member: int) -> None:
        self.federation, self.member, plan = federation, member, federation.plan
        self.privacy, self.balanced = plan.settings.privacy, bool(plan.settings.train.balance)
        request = NoisedMoments(member=member)
        scale, width = request.scale(plan), plan.head_inputs(member)
        noise = summed_noise(plan, "moments") / scale
        units, sums, squares = np.split(federation.aggregate(request)["sums"] / scale, [1, 1 + width], axis=1)
        units = np.maximum(units, 2 * noise[0])  # a noised count can be tiny or negative
        mean, means = sums.sum(axis=0) / units.sum(), sums / units
        second = _shrunk(squares.sum(axis=0) / units.sum(), noise[-1] * np.sqrt(len(units)) / units.sum())
        total = _floored(second - mean**2, width)
        within = _floored(total - (units * (means - mean) ** 2).sum(axis=0) / units.sum(), width)
        self.scaler = scaler = Scaler(mean, np.sqrt(total * width) / INPUT_LENGTH, unit_length=np.array([1], np.uint8))
        self.units, self.means, self.variance = units[:, 0], (means - mean) / scaler.scale, within / scaler.scale**2
        federation.broadcast(Prepare(member=member, shapes=shapes_of(vars(scaler))), vars(scaler))

    def stream(self, name: str) -> np.random.Generator:
        return stream(self.federation.plan.settings.seed, name, self.member)

    def logistic_gradient(self, number: int, head: np.ndarray) -> np.ndarray:
        return self.federation.aggregate(LogisticGradient(member=self.member, round=number), {"head": head})["sums"]

    def leaf_sums(self, number: int, forest: Forest, splits: Arrays) -> tuple[np.ndarray, np.ndarray]:
        trees = prefixed("forest/", vars(forest))
        request = LeafSums(member=self.member, round=number, shapes=shapes_of(trees))
        sums = self.federation.aggregate(request, {**trees, **splits})["sums"]
        penalty = 2 * summed_noise(self.federation.plan, "leaves") / HESSIAN_WEIGHT
        return sums[:, 0], np.maximum(sums[:, 1], 0) / HESSIAN_WEIGHT + penalty


def _shrunk(values: np.ndarray, noise: float) -> np.ndarray:
    """The values drawn towards their mean, by as much of their spread as the noise explains."""
    return values.mean() + max(0, 1 - noise**2 / max(values.var(), 1e-30)) * (values - values.mean())


def _floored(variances: np.ndarray, width: int) -> np.ndarray:
    return np.maximum(variances, max(variances.mean() / 2, 0.02 / width))
