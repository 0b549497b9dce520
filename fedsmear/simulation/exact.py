"""Exact test scores for a private simulation. They bypass the gate, and nothing is ever chosen by them."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.inference.evaluate import predict_set, score_set
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.seeds import stream
from fedsmear.simulation.allocation import TEST
from fedsmear.simulation.world import World


def exact_scores(model: Path, world: World) -> dict[str, Any]:
    bundle = Bundle.load(model, choose_device(world.settings.device))
    in_test = world.allocation.splits == TEST
    images = world.images.subset(in_test)
    probabilities = predict_set(bundle, images)

    def scores(own: np.ndarray, curves: bool = False) -> dict[str, Any]:
        return score_set(bundle, images.subset(own), probabilities[own], stream(world.settings.seed, "exact"), curves)

    labs = world.allocation.labs[in_test]
    return {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, curves=True),
        "labs": {name: scores(labs == number) for number, name in enumerate(world.allocation.names)},
    }
