"""Scoring a bundle on labelled images."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import settings
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.data.sources import list_for, spelt_as
from fedsmear.data.splits import seen_by
from fedsmear.errors import UserError
from fedsmear.inference.predictor import load_predictor
from fedsmear.models.bundle import bundle_type


def evaluate(model: str | Path, source: str | Path, *overrides: str, include_seen: bool = False) -> dict[str, Any]:
    """A saved model's scores, with intervals, on the labelled images of a folder or manifest.

    `overrides` are `data.*` settings, `seed` and `device`.
    Patients who trained or validated the model are left out, where the model still lies in its run or at its lab.
    """
    if unused := [word for word in overrides if not word.lstrip("+").startswith(("data.", "seed=", "device="))]:
        raise UserError(f"{unused[0]} does not apply to a saved model. `evaluate` takes data.*, seed and device.")
    preset = TASK_RULES[bundle_type(Path(model)).task].preset
    chosen = settings(f"preset={preset}", f"data.root={source}", *overrides)
    predictor = load_predictor(model, chosen.device)
    bundle = predictor.bundle
    listing = list_for(chosen.data, chosen.rules.labels, known=bundle.classes)
    records = spelt_as(listing.records, bundle.classes, "model")
    with closing(PixelCache(bundle.image.size)) as cache:
        inventory = take_inventory(records, bundle.image, cache.append)
        images = ImageSet.of(inventory, cache, bundle.classes)
        seen = seen_by(Path(model), inventory)
        if seen.all() and not include_seen:
            raise UserError(
                f"Every image in {source} is of a patient who trained or validated this model, so its scores would be "
                "too high. Use other patients or, if these only share their ids, add --include-seen."
            )
        facts: dict[str, Any] = {"classes": list(bundle.classes), "copies_set_aside": len(inventory.copies)}
        facts["seen"] = {
            "images": int(seen.sum()),
            "patients": len(np.unique(images.patients[seen])) if inventory.has_patients else None,
            "left_out": not include_seen,
        }
        return facts | predictor.evaluate(images.subset(~seen | include_seen), inventory)
