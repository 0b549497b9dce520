"""Scoring a bundle on labelled images."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import settings
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.data.sources import list_for, spelt_as
from fedsmear.data.splits import seen_by
from fedsmear.errors import UserError
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.detector.bundle import DetectorBundle, is_detector, load_bundle
from fedsmear.models.detector.matching import Found
from fedsmear.report.detection import own_match_sums, summarise_matches
from fedsmear.report.match_tally import count_fields
from fedsmear.report.metrics import FUSED, own_sums, summarise
from fedsmear.report.tally import FINE_BINS, count_images


def evaluate(model: str | Path, source: str | Path, *overrides: str, include_seen: bool = False) -> dict[str, Any]:
    """`source` is class folders or a manifest, and `overrides` are `data.*` settings, `seed` and `device`.

    Patients who trained or validated the model are left out, where the model still lies in its run or at its lab.
    """
    if unused := [word for word in overrides if not word.lstrip("+").startswith(("data.", "seed=", "device="))]:
        raise UserError(f"{unused[0]} does not apply to a saved model. `evaluate` takes data.*, seed and device.")
    detects = is_detector(Path(model))
    chosen = settings(*["preset=detect"] * detects, f"data.root={source}", *overrides)
    bundle = load_bundle(Path(model), choose_device(chosen.device))
    records = spelt_as(
        list_for(chosen.data, chosen.rules.labels, known=bundle.classes).records, bundle.classes, "model"
    )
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
        images = images.subset(~seen | include_seen)
        if isinstance(bundle, DetectorBundle):
            summary = score_fields(bundle, images, find_in_set(bundle, images))
            return facts | {"detects": True} | inventory.box_flaws() | _flat(summary, inventory.has_patients)
        probabilities = predict_set(bundle, images)

    def scores(chosen_rows: np.ndarray) -> dict[str, Any]:
        summary = score_set(bundle, images.subset(chosen_rows), probabilities[chosen_rows])
        return _flat(summary, inventory.has_patients)

    return facts | {
        "positive": bundle.positive_name,
        **scores(np.arange(len(images))),
        "subgroups": {
            name: {str(value): scores(values == value) for value in np.unique(values)}
            for name, values in images.columns.items()
        },
    }


def _flat(summary: dict[str, Any], has_patients: bool) -> dict[str, Any]:
    patients = summary["patients"] if has_patients else None
    return {"images": summary["images"], "patients": patients, **summary["models"][FUSED]}


def find_in_set(bundle: DetectorBundle, fields: ImageSet) -> list[Found]:
    return [bundle.find(field) for field in fields.fields()]


def score_fields(bundle: DetectorBundle, fields: ImageSet, found: list[Found], curves: bool = False) -> dict[str, Any]:
    counts = count_fields(found, fields.boxes, fields.patients, [bundle.combination], bundle.roles, FINE_BINS)
    return summarise_matches(own_match_sums(counts), [FUSED], bundle.classes, curves)


def predict_set(bundle: Bundle, images: ImageSet) -> np.ndarray:
    return images.map(bundle.predict, len(bundle.classes))


def score_set(bundle: Bundle, images: ImageSet, probabilities: np.ndarray, curves: bool = False) -> dict[str, Any]:
    positive = bundle.positive
    counts = count_images(
        probabilities[:, None], [bundle.threshold], images.labels, images.patients, positive, FINE_BINS
    )
    return summarise(own_sums(counts, positive), [FUSED], bundle.classes, positive, curves)
