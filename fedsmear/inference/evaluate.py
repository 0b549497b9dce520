"""Scoring a bundle on labelled images."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import Words
from fedsmear.inference.labelled import labelled_images
from fedsmear.inference.predictor import quickest_predictor


def evaluate(
    model: str | Path, source: Any, *overrides: Words, include_seen: bool = False, module: Any = None
) -> dict[str, Any]:
    """A saved model's scores, with intervals, on the labelled images of a folder, a manifest or a `Data`.

    `overrides` are `data.*` settings, `seed` and `device`. `module` is as in `predict`.
    Patients who trained or validated the model are left out, where the model still lies in its run or at its lab.

    Returns:
        Each score as `value`, `low` and `high`; `confusion`, `seen`, `unfamiliar` (a count), `drift` and
        `patient_test`.
    """
    takes = ("data.*", "seed", "device")
    with labelled_images(quickest_predictor, Path(model), source, overrides, takes, include_seen, module) as found:
        predictor, inventory, images, seen = found.predictor, found.inventory, found.images, found.seen
        facts: dict[str, Any] = {"classes": list(predictor.bundle.classes), "copies_set_aside": len(inventory.copies)}
        facts["seen"] = {
            "images": int(seen.sum()),
            "patients": len(np.unique(images.patients[seen])) if inventory.has_patients else None,
            "left_out": not include_seen,
        }
        return facts | predictor.evaluate(images.subset(~seen | include_seen), inventory)
