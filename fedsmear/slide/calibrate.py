"""`fedsmear calibrate`: a saved model's rule for patients, chosen anew on one lab's labelled patients."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.compose import Words
from fedsmear.data.arrays import is_path
from fedsmear.data.splits import note_seen
from fedsmear.errors import UserError
from fedsmear.folders import check_unused, filling
from fedsmear.inference.labelled import labelled_images
from fedsmear.inference.predictor import load_predictor
from fedsmear.models.manifest import MANIFEST
from fedsmear.models.patient_rule import PatientRule
from fedsmear.slide.rule import choose_rule, moments
from fedsmear.slide.scored import Scored
from fedsmear.slide.tally import describe

FEWEST_PATIENTS = 10
STATEMENT = (
    "Its rule for patients was chosen on one lab's own patients without differential privacy, so nothing bounds what "
    "that may reveal about those. The model that it was made from says: "
)


def calibrate(
    model: str | Path, source: Any, *overrides: Words, out: str | Path, include_seen: bool = False, module: Any = None
) -> dict[str, Any]:
    """Writes to the new `out` a copy of a model whose rule is chosen on labelled images, and returns that rule.

    `overrides` are `data.*`, `patients.*` and `device`. Patients whom the model has seen are left out.

    Returns:
        The `rule`, its `limit_of_detection`, and the numbers of `images` and `patients`.
    """
    model, out = Path(model), Path(out)
    check_unused(out)
    if inside := [
        own
        for own in (model, Path(source) if is_path(source) else model)
        if out.resolve().is_relative_to(own.resolve())
    ]:
        raise UserError(f"{out} would lie inside {inside[0]}. Name a folder elsewhere.")
    takes = ("data.*", "patients.*", "device")
    with labelled_images(load_predictor, model, source, overrides, takes, include_seen, module) as found:
        images, wanted = found.images.subset(~found.seen | include_seen), found.settings.patients
        if wanted.specificity is None:
            raise UserError("A rule needs a specificity. Drop patients.specificity=null.")
        if (patients := len(np.unique(images.patients))) < FEWEST_PATIENTS:
            raise UserError(f"A rule needs {FEWEST_PATIENTS} patients whom the model has not seen, and has {patients}.")
        bundle = found.predictor.calibrated(images, wanted)
    bundle = replace(
        bundle, privacy={"differential_privacy": False, "statement": STATEMENT + bundle.privacy["statement"]}
    )
    with filling(out, last=MANIFEST) as draft:
        bundle.save(draft)
        used = [(found.inventory.records[row], found.inventory.digests[row]) for row in images.rows]
        seen_list = note_seen(out, draft / MANIFEST, model, used)
    facts = {"images": len(images), "patients": patients if found.inventory.has_patients else None}
    return describe(bundle.rule) | facts | {"seen_list": seen_list}


def own_rule(scored: Scored, patients: np.ndarray, **given: Any) -> PatientRule:
    """The rule that a federation of this lab alone would choose. `scored` has a row for each image."""
    if rule := choose_rule({name: each.sum(axis=0) for name, each in moments(scored.by(patients)).items()}, **given):
        return rule
    raise UserError("A rule needs both healthy and infected cells, and these labels lack one or the other.")
