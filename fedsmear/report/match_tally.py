"""A detector's test results as counts by patient, whose totals add up over labs."""

from collections.abc import Sequence

import numpy as np

from fedsmear.models.detector.combination import Combination
from fedsmear.models.detector.matching import BINS, ROWS, Found, decided_counts, match_cells, to_find
from fedsmear.models.detector.roles import Roles
from fedsmear.report.jackknife import ByPatient, Counts


def tally_shapes(models: int, classes: int, bins: int = BINS) -> dict[str, tuple[int, ...]]:
    """The shape of each total that a lab sends in a detector's test round."""
    return {
        "patients": (),
        "fields": (),
        "boxes": (classes,),
        "decided": (models, classes, 3),
        "matches": (models, classes, ROWS, bins),
    }


def count_fields(
    found: Sequence[Found],
    truths: Sequence[np.ndarray],
    patients: np.ndarray,
    models: Sequence[Combination],
    roles: Roles,
    bins: int = BINS,
) -> Counts:
    """Each patient's counts, for the boxes found and labelled in each field."""
    classes = len(models[0].thresholds)
    shapes = tally_shapes(len(models), classes, bins)
    everyone, patient = np.unique(patients, return_inverse=True)
    dense = {name: np.zeros((len(everyone), *shapes[name])) for name in ("fields", "boxes", "decided")}
    entries = [np.empty((3, 0), np.int32)]  # patient, cell, count
    for owner, own, truth in zip(patient, found, truths, strict=True):
        dense["fields"][owner] += 1
        dense["boxes"][owner] += to_find(truth, classes)
        for place, model in enumerate(models):
            boxes = model.boxes(own)
            dense["decided"][owner, place] += decided_counts(model.decided(boxes, roles), truth, classes)
            flat = np.ravel_multi_index((place, *match_cells(boxes, truth, bins)), shapes["matches"])
            cells, counts = np.unique(flat, return_counts=True)
            entries.append(np.array([np.full(len(cells), owner), cells, counts], np.int32))
    matches = ByPatient.of(shapes["matches"], len(everyone), *np.hstack(entries))
    return {name: ByPatient.dense(arrays) for name, arrays in dense.items()} | {"matches": matches}
