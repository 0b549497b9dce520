"""What only a simulation can know of its test images. It bypasses the gate, and nothing is ever chosen by it."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.client.store import Store
from fedsmear.data.imageset import ImageSet
from fedsmear.files import read_versioned
from fedsmear.fusion.calibration import decide
from fedsmear.inference.evaluate import find_in_set, predict_set, score_fields, score_set
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.detector.bundle import DetectorBundle, load_bundle
from fedsmear.models.members import predict_each
from fedsmear.report.comparison import Marks
from fedsmear.report.jackknife import tally
from fedsmear.report.metrics import summarise
from fedsmear.report.tally import FINE_BINS, count_images
from fedsmear.simulation.dataset import FederatedDataset
from fedsmear.simulation.labs import store_of
from fedsmear.splits import TEST

Scorer = Callable[[np.ndarray, bool], dict[str, Any]]  # of some images, with or without curves


def exact_scores(model: Path, dataset: FederatedDataset) -> dict[str, Any]:
    """A private run's test scores without noise."""
    bundle, in_test = load_bundle(model, choose_device(dataset.settings.device)), dataset.allocation.splits == TEST
    images, labs = dataset.images.subset(in_test), dataset.allocation.labs[in_test]
    scores, more = _classified(bundle, images) if isinstance(bundle, Bundle) else (_found(bundle, images), {})
    return more | {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, True),
        "labs": {name: scores(labs == number, False) for number, name in enumerate(dataset.allocation.names)},
    }


def mark_test_images(run: Path, dataset: FederatedDataset) -> Marks:
    """Which test images a finished run gets right: by each lab's personal model if it has one, else the shared one."""
    settings, in_test = dataset.settings, dataset.allocation.splits == TEST
    images, labs = dataset.images.subset(in_test), np.array(dataset.allocation.names)[dataset.allocation.labs[in_test]]
    models = {run / "model": np.ones(len(labs), bool)}
    if settings.personal:
        study = read_versioned(run / "receipts.json", 1)["study"]
        stores = settings.lab.stores or run / "labs"
        models = {Store(store_of(stores, lab)).personal / study: labs == lab for lab in dataset.allocation.names}
    right = np.full(len(labs), np.nan)
    for model, own in models.items():
        if model.exists():
            bundle = Bundle.load(model, choose_device(settings.device))
            decided = decide(predict_set(bundle, images.subset(own)), bundle.positive, bundle.threshold)
            right[own] = decided == images.labels[own]
    return Marks(images.patients, labs, right, images.labels)


def _classified(bundle: Bundle, images: ImageSet) -> tuple[Scorer, dict[str, Any]]:
    members = bundle.model.members
    each = images.map(partial(predict_each, members), len(members), len(bundle.classes))
    probabilities = np.array(bundle.model.weights) @ each
    counts = count_images(each, [None] * len(members), images.labels, images.patients, bundle.positive, FINE_BINS)
    alone = tally(counts, len(counts["confusion"]))

    def scores(own: np.ndarray, curves: bool) -> dict[str, Any]:
        return score_set(bundle, images.subset(own), probabilities[own], curves)

    names = [member.name for member in members]
    return scores, {"members": summarise(alone, names, bundle.classes, bundle.positive)["models"]}


def _found(bundle: DetectorBundle, fields: ImageSet) -> Scorer:
    found = find_in_set(bundle, fields)
    return lambda own, curves: score_fields(bundle, fields.subset(own), list(compress(found, own)), curves)
