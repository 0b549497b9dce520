"""Exact test scores for a private simulation. They bypass the gate, and nothing is ever chosen by them."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.inference.evaluate import score_set
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device, inference_batch
from fedsmear.models.members import predict_each
from fedsmear.report.metrics import summarise
from fedsmear.report.tally import tally
from fedsmear.seeds import stream
from fedsmear.simulation.allocation import TEST
from fedsmear.simulation.world import World


def exact_scores(model: Path, world: World) -> dict[str, Any]:
    bundle = Bundle.load(model, choose_device(world.settings.device))
    in_test = world.allocation.splits == TEST
    images = world.images.subset(in_test)
    members = bundle.model.members
    parts = [predict_each(members, pixels) for pixels in images.batches(inference_batch(bundle.image.size))]
    each = np.concatenate([np.empty((0, len(members), len(bundle.classes))), *parts])
    probabilities = np.array(bundle.model.weights) @ each
    alone = tally(each, [None] * len(members), images.labels, images.patients, bundle.positive, stream("members"), 0)

    def scores(own: np.ndarray, curves: bool = False) -> dict[str, Any]:
        return score_set(bundle, images.subset(own), probabilities[own], stream(world.settings.seed, "exact"), curves)

    labs = world.allocation.labs[in_test]
    return {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, curves=True),
        "members": summarise(alone, [member.name for member in members], bundle.classes, bundle.positive)["models"],
        "labs": {name: scores(labs == number) for number, name in enumerate(world.allocation.names)},
    }
