"""What only a simulation can know of its test images. It bypasses the gate, and nothing is ever chosen by it."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.client.store import Store
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.files import read_versioned
from fedsmear.fusion.calibration import decide
from fedsmear.inference.predictor import load_predictor
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.protocol.task import RECIPE_STAGE
from fedsmear.report.comparison import Marks
from fedsmear.report.publish import read_results
from fedsmear.simulation.dataset import FederatedDataset
from fedsmear.simulation.labs import store_of
from fedsmear.splits import TEST


def exact_scores(model: Path, dataset: FederatedDataset) -> dict[str, Any]:
    """A private run's test scores without noise."""
    in_test = dataset.allocation.splits == TEST
    images, labs = dataset.images.subset(in_test), dataset.allocation.labs[in_test]
    scores, more = load_predictor(model, dataset.settings.device).scorer_and_members(images)
    return more | {
        "note": "Outside the privacy guarantee. Only a simulation can compute these.",
        "overall": scores(labs >= 0, True),
        "labs": {name: scores(labs == number, False) for number, name in enumerate(dataset.allocation.names)},
    }


def mark_test_images(run: Path, dataset: FederatedDataset) -> Marks:
    """Which test images a finished run gets right: by each lab's personal model if it has one, else the shared one."""
    dataset = dataset.under(dataset.settings.following(RecipeChoice.of(read_results(run).get(RECIPE_STAGE))))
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
            probabilities = images.subset(own).map(bundle.predict, len(bundle.classes))
            right[own] = decide(probabilities, bundle.positive, bundle.threshold) == images.labels[own]
    return Marks(images.patients, labs, right, images.labels)
