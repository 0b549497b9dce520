"""Aggregates that a few poisoned labs cannot move far. Every lab counts alike, since it could lie about its size."""

import numpy as np
import scipy

from fedsmear.arrays import Arrays, Weights
from fedsmear.strategies.fedavg import FedAvg, LocalRound

KINDS = ("parameters", "buffers")


class Robust(FedAvg):
    """The base of strategies that combine the labs' single, unweighted changes."""

    needs_each = True

    def fewest_labs(self) -> int:
        return 2 * self.settings.faulty + 1

    def contribution(self, change: Weights, local: LocalRound) -> Arrays:
        return change


class Median(Robust):
    """The median of each coordinate (Yin et al. 2018)."""

    def combine(self, answers: list[Arrays]) -> Weights:
        return {kind: np.median([answer[kind] for answer in answers], axis=0) for kind in KINDS}


class TrimmedMean(Robust):
    """The mean of each coordinate, without its `faulty` highest and lowest values (Yin et al. 2018)."""

    def combine(self, answers: list[Arrays]) -> Weights:
        kept = slice(self.settings.faulty, -self.settings.faulty)
        return {kind: np.sort([answer[kind] for answer in answers], axis=0)[kept].mean(axis=0) for kind in KINDS}


class Krum(Robust):
    """Multi-Krum (Blanchard et al. 2017): the mean of all but the `faulty` updates furthest from their neighbours."""

    def fewest_labs(self) -> int:
        return 2 * self.settings.faulty + 3

    def combine(self, answers: list[Arrays]) -> Weights:
        honest = len(answers) - self.settings.faulty
        updates = [np.concatenate([each[kind] for kind in KINDS]) for each in answers]
        distances = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(updates, "sqeuclidean"))
        kept = np.argsort(np.sort(distances, axis=1)[:, 1 : honest - 1].sum(axis=1), kind="stable")[:honest]
        return {kind: np.mean([answers[lab][kind] for lab in sorted(kept)], axis=0) for kind in KINDS}
