"""Detector, then classifier: the one finds a thin film's cells, and the other says which are infected."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from fedsmear.data.image_files import open_upright
from fedsmear.data.images import prepare_cell
from fedsmear.data.imageset import inference_batch
from fedsmear.errors import UserError, some
from fedsmear.fusion.boxes import CLASS
from fedsmear.fusion.calibration import decide
from fedsmear.inference.predictor import quickest_predictor
from fedsmear.models.classifier import Classifier
from fedsmear.models.detector.reading import FieldReading
from fedsmear.models.detector.roles import NEITHER, Roles
from fedsmear.models.detector.saved import SavedDetector
from fedsmear.models.manifest import opened_manifest, task_in
from fedsmear.parasites import stage_in
from fedsmear.slide.counting import hosts_of
from fedsmear.slide.healthy import Health, health_of
from fedsmear.slide.verdict import MOST_MARKED
from fedsmear.spelling import bare
from fedsmear.tasks.detection.findings import stage_names, stages_of
from fedsmear.tasks.detection.marks import FieldMarks, marks_of

INFECTED = "infected"  # the label, where the detector has none of its own
ANY_DISEASE = "pos(itive)?|abnormal|diseased|sick|yes|true|1"  # names that may well mean malaria
SMALL = 0.6  # of a red cell's width. A smaller parasite's box is not that of its cell


@dataclass(frozen=True)
class CellJudge:
    """A classifier that gives the cells of a detector their labels and scores."""

    detector: SavedDetector[Any]
    classifier: Classifier[Any]

    @classmethod
    def load(cls, detector: SavedDetector[Any], folder: Path) -> Self:
        """The classifier in `folder`, if it suits `detector`."""
        with opened_manifest(folder, verify=False) as manifest:
            task = task_in(manifest)
        if task != Classifier.task:
            raise UserError(f"{folder} is a detector. Give --classifier a model that was trained on single cells.")
        roles, classes = detector.roles, detector.classes
        if not roles.red_cells:
            raise UserError(f"--classifier needs a detector of a thin film's red cells, not of {some(classes, 5)}.")
        others = [name for label, name in enumerate(classes) if label not in roles.red_cells + roles.white_cells]
        if not roles.parasites and (strange := [name for name in others if not re.fullmatch(NEITHER, bare(name))]):
            raise UserError(f"The detector's {some(strange, 5)} may be infected cells. Train it with detect.parasites.")
        judge = cls(detector, quickest_predictor(folder, detector.device).bundle)
        names, health = judge.classifier.classes, judge.health
        if not health.healthy:
            raise UserError(f"--classifier needs a healthy class and a diseased one, and it has {some(names, 5)}.")
        if not health.malaria and not all(re.fullmatch(ANY_DISEASE, bare(names[own])) for own in health.diseased):
            raise UserError(f"--classifier must tell infected red cells from others, and it has {some(names, 5)}.")
        return judge

    @cached_property
    def health(self) -> Health:
        """What the classifier's classes mean."""
        own = self.classifier
        return health_of(own.classes, own.positive, own.rule.healthy if own.rule else ())

    @cached_property
    def stages(self) -> dict[int, str]:
        """The stage that each of the classifier's diseased classes names, if it names one."""
        return {own: stage for own in self.health.diseased if (stage := stage_in(self.classifier.classes[own]))}

    def stage_names(self) -> list[str]:
        """The stages that the pair tells apart."""
        return list(dict.fromkeys([*self.stages.values(), *stage_names(self.detector)]))

    @cached_property
    def bundle(self) -> SavedDetector[Any]:
        """The pair as one detector, with the classifier's rule. It has one parasite class, for any infected cell."""
        detector, own = self.detector, self.classifier
        parasites, red, white = ([detector.classes[label] for label in labels] for _, labels in detector.roles)
        infected = parasites[0] if len(parasites) == 1 and not stage_in(parasites[0]) else INFECTED
        classes = (*dict.fromkeys([*(infected if name in parasites else name for name in detector.classes), infected]),)
        roles = Roles(
            parasites=(classes.index(infected),),
            red_cells=tuple(map(classes.index, red)),
            white_cells=tuple(map(classes.index, white)),
        )
        synthetic = detector.synthetic or own.synthetic
        return replace(detector, classes=classes, roles=roles, rule=own.rule, synthetic=synthetic)

    def judge(self, field: FieldReading, path: Path) -> tuple[FieldReading, FieldMarks]:
        """The field with the classifier's labels and scores, and its marks, which take in those of its cells.

        Among the boxes of every score, each cell is both infected and a red cell.
        """
        roles, own = self.bundle.roles, self.classifier
        corners, found_stages = self._cells(field)
        probabilities, odd = self._classify(open_upright(path), corners)
        called = decide(probabilities, own.positive, own.threshold)
        ill, well = np.isin(called, self.health.diseased), np.isin(called, self.health.healthy)
        as_ill, as_well = (
            np.column_stack([corners, np.full(len(corners), labels[0]), probabilities[:, list(classes)].sum(axis=1)])
            for labels, classes in ((roles.parasites, self.health.diseased), (roles.red_cells, self.health.healthy))
        )
        decided = np.concatenate([as_ill[ill], as_well[well], self._others(field.decided)])
        stages = [self.stages.get(called[cell]) or found_stages[cell] for cell in np.flatnonzero(ill)]
        stages += [None] * (len(decided) - len(stages))
        boxes = np.concatenate([as_ill[ill | well], as_well[ill | well], self._others(field.boxes)])
        judged = replace(field, boxes=boxes, decided=decided, stages=tuple(stages))
        marks = marks_of(judged, self.bundle)
        return judged, replace(marks, unfamiliar=marks.unfamiliar or bool(odd.sum() > MOST_MARKED * len(odd)))

    def _others(self, boxes: np.ndarray) -> np.ndarray:
        """The boxes of white cells and the like, under the pair's class numbers."""
        roles = self.detector.roles
        others = boxes[~np.isin(boxes[:, CLASS], roles.parasites + roles.red_cells)]
        others[:, CLASS] = [self.bundle.classes.index(self.detector.classes[int(own)]) for own in others[:, CLASS]]
        return others

    def _cells(self, field: FieldReading) -> tuple[np.ndarray, list[str | None]]:
        """The corners (cells, 4) of each red cell, infected or not, and the stage that the detector saw in it."""
        boxes, roles = field.decided, self.detector.roles
        parasite, red = (np.isin(boxes[:, CLASS], own) for own in (roles.parasites, roles.red_cells))
        hosts, stages = hosts_of(boxes, roles), stages_of(boxes, field, self.detector)
        seen = {hosts[row]: stages[row] for row in np.flatnonzero(parasite) if stages[row]}
        cells = np.unique(hosts[parasite | red])
        corners, sides = boxes[:, :4].copy(), boxes[:, 2:4] - boxes[:, :2]
        if red.any():
            usual = np.median(sides[red], axis=0)
            small = parasite & (sides < SMALL * usual).all(axis=1)
            corners[small] += np.hstack([sides[small] - usual, usual - sides[small]]) / 2
        return corners[cells].clip(0, field.size * 2), [seen.get(cell) for cell in cells]

    def _classify(self, image: Image.Image, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities of the cells that are cut from a full-size field, and which are unfamiliar."""
        own = self.classifier
        if not len(corners):
            return np.empty((0, len(own.classes))), np.empty(0, bool)
        starts = corners[:, :2].round().astype(int)
        boxes = np.hstack([starts, np.maximum(corners[:, 2:].round().astype(int), starts + 1)]).tolist()
        step = inference_batch(own.image.size, own.batch_scale)
        probabilities, odd, _ = own.judge(
            np.stack([prepare_cell(image.crop(box), own.image)[0] for box in boxes[start : start + step]])
            for start in range(0, len(boxes), step)
        )
        return probabilities, np.zeros(len(boxes), bool) if odd is None else odd
