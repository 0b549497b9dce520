"""From a field's boxes to what a patient's result needs of it."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.fusion.boxes import CLASS, SCORE, surviving
from fedsmear.models.detector.matching import by_class
from fedsmear.models.detector.reading import FieldReading
from fedsmear.models.detector.saved import SavedDetector
from fedsmear.parasites import STAGES, stage_in
from fedsmear.slide.counting import count_field, is_gametocyte
from fedsmear.slide.patients import SUSPECTS, Finding, Suspect
from fedsmear.tasks.detection.marks import FieldMarks

SAME_CELL = 0.3  # the overlap from which a page would show one cell twice


def stage_names(bundle: SavedDetector[Any]) -> list[str]:
    """The stages that a detector tells apart."""
    named = [stage_in(bundle.classes[label]) for label in bundle.roles.parasites]
    learnt = None in named and bundle.knows_stages()
    return list(STAGES if learnt else dict.fromkeys(filter(None, named)))


def stages_of(boxes: np.ndarray, field: FieldReading, bundle: SavedDetector[Any]) -> list[str | None]:
    """The stage of each of some of a field's boxes: the one that was read, or else that which its class names."""
    read = dict(zip(map(tuple, field.decided.tolist()), field.stages, strict=True))
    named = {label: stage_in(bundle.classes[label]) for label in bundle.roles.parasites}
    return [read.get(tuple(box)) or named.get(box[CLASS]) for box in boxes.tolist()]


def finding_in(field: FieldReading, path: Path, bundle: SavedDetector[Any], marks: FieldMarks) -> Finding:
    """A field's counts and its most suspicious cells, without its pixels."""
    stages, rule = stages_of(field.decided, field, bundle), bundle.rule
    sexual = np.array(list(map(is_gametocyte, stages)), bool)
    count = count_field(field.decided, bundle.roles, sexual, rule.threshold if rule else np.inf)
    count = replace(count, unfamiliar=int(marks.unfamiliar), blurred=int(marks.blurred))
    classes = dict(zip(bundle.classes, by_class(field.decided, len(bundle.classes)).tolist(), strict=True))
    return Finding(count, classes, _suspects(field, path, bundle), int(sexual.sum()), Counter(filter(None, stages)))


def _suspects(field: FieldReading, path: Path, bundle: SavedDetector[Any]) -> list[Suspect]:
    """The parasites that were called, and after them those that came nearest to it."""
    called, possible = (own[np.isin(own[:, CLASS], bundle.roles.parasites)] for own in (field.decided, field.boxes))
    both, decided = np.concatenate([called, possible]), set(map(tuple, called.tolist()))
    shown = surviving(both, both[:, SCORE] + (np.arange(len(both)) < len(called)), SAME_CELL)[:SUSPECTS]
    return [
        Suspect(path, box[SCORE], stage or bundle.classes[int(box[CLASS])], tuple(box) in decided, tuple(box[:4]))
        for box, stage in zip(shown.tolist(), stages_of(shown, field, bundle), strict=True)
    ]
