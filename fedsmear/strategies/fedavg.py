"""Federated averaging (McMahan et al. 2017), written as a sum."""

import numpy as np

from fedsmear.models.weights import Weights


def contribution(start: Weights, trained: Weights, share: float) -> Weights:
    """A lab's part of the sum: its change, weighted by its share of all training images."""
    return {kind: (trained[kind] - start[kind]) * np.float32(share) for kind in trained}


def update(weights: Weights, sums: Weights) -> Weights:
    """Dividing by the summed shares keeps the average right when a lab is missing."""
    return {kind: (value + sums[kind] / sums["share"]).astype(np.float32) for kind, value in weights.items()}
