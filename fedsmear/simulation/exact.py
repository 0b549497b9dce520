"""Exact test scores for a private simulation. They bypass the gate, and nothing is ever chosen by them."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device, inference_batch
from fedsmear.report.metrics import FUSED, summarise
from fedsmear.report.tally import tally
from fedsmear.seeds import stream
from fedsmear.simulation.allocation import TEST
from fedsmear.simulation.world import World


def exact_scores(model: Path, world: World) -> dict[str, Any]:
    bundle = Bundle.load(model, choose_device(world.settings.device))
    in_test = world.allocation.splits == TEST
    images = world.images.subset(in_test)
    parts = [bundle.model.predict(pixels) for pixels in images.batches(inference_batch(bundle.image.size))]
    probabilities = np.concatenate([np.empty((0, len(bundle.classes))), *parts])[:, None]

    def scores(own: np.ndarray, curves: bool = False) -> dict[str, Any]:
        rng = stream(world.settings.seed, "exact")
        sums = tally(
            probabilities[own], [bundle.threshold], images.labels[own], images.patients[own], bundle.positive, rng
        )
        return summarise(sums, [FUSED], bundle.classes, bundle.positive, curves)

    labs = world.allocation.labs[in_test]
    return {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, curves=True),
        "labs": {name: scores(labs == number) for number, name in enumerate(world.allocation.names)},
    }
