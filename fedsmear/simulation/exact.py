"""Exact test scores for a private simulation. They bypass the gate, and nothing is ever chosen by them."""

from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.data.imageset import ImageSet
from fedsmear.detection.bundle import DetectorBundle, load_either
from fedsmear.inference.evaluate import find_in_set, score_fields, score_set
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device, inference_batch
from fedsmear.models.members import predict_each
from fedsmear.report.metrics import summarise
from fedsmear.report.tally import tally
from fedsmear.seeds import stream
from fedsmear.simulation.allocation import TEST
from fedsmear.simulation.world import World

Scorer = Callable[[np.ndarray, bool], dict[str, Any]]  # of some images, with or without curves


def exact_scores(model: Path, world: World) -> dict[str, Any]:
    bundle, in_test = load_either(model, choose_device(world.settings.device)), world.allocation.splits == TEST
    images, labs, seed = world.images.subset(in_test), world.allocation.labs[in_test], world.settings.seed
    scores, more = (
        _classified(bundle, images, seed) if isinstance(bundle, Bundle) else (_found(bundle, images, seed), {})
    )
    return more | {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, True),
        "labs": {name: scores(labs == number, False) for number, name in enumerate(world.allocation.names)},
    }


def _classified(bundle: Bundle, images: ImageSet, seed: int) -> tuple[Scorer, dict[str, Any]]:
    members = bundle.model.members
    parts = [predict_each(members, pixels) for pixels in images.batches(inference_batch(bundle.image.size))]
    each = np.concatenate([np.empty((0, len(members), len(bundle.classes))), *parts])
    probabilities = np.array(bundle.model.weights) @ each
    alone = tally(each, [None] * len(members), images.labels, images.patients, bundle.positive, stream("members"), 0)

    def scores(own: np.ndarray, curves: bool) -> dict[str, Any]:
        return score_set(bundle, images.subset(own), probabilities[own], stream(seed, "exact"), curves)

    names = [member.name for member in members]
    return scores, {"members": summarise(alone, names, bundle.classes, bundle.positive)["models"]}


def _found(bundle: DetectorBundle, fields: ImageSet, seed: int) -> Scorer:
    found = find_in_set(bundle, fields)
    return lambda own, curves: score_fields(
        bundle, fields.subset(own), list(compress(found, own)), stream(seed, "exact"), curves
    )
