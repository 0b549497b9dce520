"""A lab's part in validating and testing a detector. Boxes stay here, and counts leave."""

import numpy as np

from fedsmear.client.lab import Work
from fedsmear.detection import matching
from fedsmear.detection.roles import roles_of
from fedsmear.protocol import detection
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS
from fedsmear.report.detection import match_spread
from fedsmear.report.jackknife import Counts, released, tally
from fedsmear.report.match_tally import count_fields


def field_census(work: Work, request: detection.FieldCensus, attached: Arrays) -> Arrays:
    splits = [work.splits[name] for name in SPLITS]
    return {
        "fields": np.array([len(split) for split in splits]),
        "negatives": np.array([sum(not len(own) for own in split.boxes) for split in splits]),
        "patients": np.array([work.count_patients(name) for name in SPLITS]),
        "boxes": np.array([_labelled(work, name) for name in SPLITS]),
        "labs_without_ids": np.array(int(not work.has_patient_ids)),
    }


def _labelled(work: Work, split: str) -> np.ndarray:
    return matching.to_find(np.concatenate([np.empty((0, 5)), *work.splits[split].boxes]), len(work.plan.classes))


def validate_boxes(work: Work, request: detection.ValidateBoxes, weights: Arrays) -> Arrays:
    fields, detector = work.splits["validation"], work.detector(request.member, weights)
    matches = np.zeros(request.layout(work.plan)["matches"].shape, int)
    for field, truth in zip(fields.fields(), fields.boxes, strict=True):
        matching.add_matches(matches, detector.find(field), truth)
    return {"matches": matches, "boxes": _labelled(work, "validation")}


def find_boxes(work: Work, request: detection.FindBoxes, weights: Arrays) -> Arrays:
    detector = work.detector(request.member, weights)
    found = {str(row): detector.find(field) for row, field in enumerate(work.splits[request.split].fields())}
    work.store.keep(work.kept_name(f"scores-{request.source}", request.split, 0), found)
    return {}


def kept_boxes(work: Work, request: detection.WithModels, split: str) -> list[matching.Found]:
    sources = {source for model in request.models for source in model.sources}
    kept = {source: work.store.recall(work.kept_name(f"scores-{source}", split, 0)) for source in sources}
    return [{source: kept[source][str(row)] for source in sources} for row in work.positions(split)]


def match_counts(work: Work, request: detection.MatchCounts, attached: Arrays) -> Arrays:
    matches = np.zeros(request.layout(work.plan)["matches"].shape, int)
    for found, truth in zip(kept_boxes(work, request, "validation"), work.splits["validation"].boxes, strict=True):
        for histogram, model in zip(matches, request.models, strict=True):
            matching.add_matches(histogram, model.boxes(found), truth)
    return {"matches": matches, "boxes": _labelled(work, "validation")}


def _test_counts(work: Work, request: detection.OnTestFields) -> Counts:
    fields, roles = work.splits["test"], roles_of(work.plan.classes, work.plan.settings.detect)
    return count_fields(kept_boxes(work, request, "test"), fields.boxes, fields.patients, request.models, roles)


def match_tally(work: Work, request: detection.MatchTally, attached: Arrays) -> Arrays:
    return tally(_test_counts(work, request), patients=work.count_patients("test"))


def spread_matches(work: Work, request: detection.MatchSpread, attached: Arrays) -> Arrays:
    counts = _test_counts(work, request)
    return released(lambda totals: match_spread(counts, totals), counts, attached)
