"""Scoring a bundle on labelled images."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import settings
from fedsmear.data.cache import PixelCache
from fedsmear.data.classes import match_classes
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.data.listing import list_images
from fedsmear.errors import UserError
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device, inference_batch
from fedsmear.report.metrics import FUSED, summarise
from fedsmear.report.tally import tally
from fedsmear.seeds import stream


def evaluate(model: str | Path, source: str | Path, *overrides: str) -> dict[str, Any]:
    """`source` is class folders or a manifest, and `overrides` are `data.*` settings, `seed` and `device`."""
    if unused := [word for word in overrides if not word.lstrip("+").startswith(("data.", "seed=", "device="))]:
        raise UserError(f"{unused[0]} does not apply to a saved model. `evaluate` takes data.*, seed and device.")
    chosen = settings(f"data.root={source}", *overrides)
    bundle = Bundle.load(Path(model), choose_device(chosen.device))
    records = match_classes(list_images(chosen.data, known_classes=bundle.classes).records, bundle.classes, "model")
    with closing(PixelCache(bundle.image.size)) as cache:
        inventory = take_inventory(records, bundle.image, cache.append)
        images = ImageSet.of(inventory, cache, bundle.classes)
        probabilities = predict_set(bundle, images)

    def scores(chosen_rows: np.ndarray) -> dict[str, Any]:
        summary = score_set(bundle, images.subset(chosen_rows), probabilities[chosen_rows], stream(chosen.seed))
        patients = summary["patients"] if inventory.has_patients else None
        return {"images": summary["images"], "patients": patients} | summary["models"][FUSED]

    return {
        "classes": list(bundle.classes),
        "positive": bundle.positive_name,
        "copies_set_aside": len(inventory.copies),
        **scores(images.rows),
        "subgroups": {
            name: {str(value): scores(values == value) for value in np.unique(values)}
            for name, values in images.columns.items()
        },
    }


def predict_set(bundle: Bundle, images: ImageSet) -> np.ndarray:
    parts = [bundle.model.predict(pixels) for pixels in images.batches(inference_batch(bundle.image.size))]
    return np.concatenate([np.empty((0, len(bundle.classes))), *parts])


def score_set(
    bundle: Bundle, images: ImageSet, probabilities: np.ndarray, rng: np.random.Generator, curves: bool = False
) -> dict[str, Any]:
    sums = tally(probabilities[:, None], [bundle.threshold], images.labels, images.patients, bundle.positive, rng)
    return summarise(sums, [FUSED], bundle.classes, bundle.positive, curves)
