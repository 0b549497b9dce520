"""Scoring a bundle on labelled images."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import settings
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.data.listing import list_images
from fedsmear.data.records import fold
from fedsmear.errors import UserError, some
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
    records = list_images(chosen.data, known_classes=bundle.classes).records
    known = {fold(name): name for name in bundle.classes}
    if strange := sorted({record.label for record in records if fold(record.label) not in known}):
        raise UserError(
            f"The model's classes are {some(bundle.classes)}, not {some(strange)}. "
            f"Translate with data.class_map='{{{strange[0]}:{bundle.classes[0]}}}'."
        )
    records = [replace(record, label=known[fold(record.label)]) for record in records]
    with closing(PixelCache(bundle.image.size)) as cache:
        inventory = take_inventory(records, bundle.image, cache.append)
        images = ImageSet.of(inventory, cache, bundle.classes)
        batches = images.batches(inference_batch(bundle.image.size))
        probabilities = np.concatenate([bundle.model.predict(pixels) for pixels in batches])

    def scores(rows: np.ndarray) -> dict[str, Any]:
        sums = tally(
            probabilities[rows, None],
            [bundle.threshold],
            images.labels[rows],
            images.patients[rows],
            bundle.positive,
            stream(chosen.seed, "bootstrap"),
        )
        summary = summarise(sums, [FUSED], bundle.classes, bundle.positive)
        return {
            "images": summary["images"],
            "patients": summary["patients"] if inventory.has_patients else None,
        } | summary["models"][FUSED]

    return {
        "classes": list(bundle.classes),
        "positive": None if bundle.positive is None else bundle.classes[bundle.positive],
        "copies_set_aside": len(inventory.copies),
        **scores(images.rows),
        "subgroups": {
            name: {str(value): scores(values == value) for value in np.unique(values)}
            for name, values in images.columns.items()
        },
    }
