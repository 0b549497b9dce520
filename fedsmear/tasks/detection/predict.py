"""Using a saved detector: boxes for each field, what they add up to, and its scores. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL import ImageDraw, ImageFont

from fedsmear.data.image_files import open_upright
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory
from fedsmear.data.manifest import microns_in
from fedsmear.errors import UserError
from fedsmear.files import write_csv
from fedsmear.folders import filling
from fedsmear.fusion.boxes import SCORE
from fedsmear.inference.predictor import GRAPH_PREDICTORS, Options, Predictor, Scorer, Summary, fused_scores
from fedsmear.models.detector.matching import Found, by_class
from fedsmear.models.detector.reading import read_fields
from fedsmear.models.detector.roles import Roles, describe_roles
from fedsmear.models.detector.saved import GraphDetector, SavedDetector
from fedsmear.report.detection import own_match_sums, summarise_matches
from fedsmear.report.match_tally import count_fields
from fedsmear.report.metrics import FUSED
from fedsmear.report.stages import stage_table, summarise_stages
from fedsmear.report.tally import FINE_BINS
from fedsmear.slide.counting import Film, is_gametocyte
from fedsmear.slide.intake import Intake, take_in
from fedsmear.slide.patients import Finding, Method, Patient, gather
from fedsmear.slide.scored import Scored, score_fields
from fedsmear.slide.table import PatientOutput, earlier_files, patient_paths, write_rows
from fedsmear.slide.tally import patient_scores
from fedsmear.tasks.detection.cell_judge import CellJudge
from fedsmear.tasks.detection.findings import finding_in, stage_names, stages_of
from fedsmear.tasks.detection.marks import count_marks, marks_of
from fedsmear.tasks.detection.report import mark_lines

COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
PARASITE = "#d50000"
OwnDetector = TypeVar("OwnDetector", bound=SavedDetector[Any])


@dataclass(frozen=True)
class Detections(PatientOutput):
    """The boxes in each field, with counts and parasitaemia by image and by patient."""

    boxes: list[np.ndarray]  # for each image, rows of x1, y1, x2, y2, class and score
    stages: list[list[str | None]]  # of each of those boxes
    images: list[dict[str, Any]]
    counted: str  # which classes the parasitaemia rests on, in words
    min_score: float | None = None  # of a listed box, if not the model's thresholds

    def write_tables(self, file: Path) -> None:
        rows = (
            [path, self.classes[int(label)], round(score, 5), *(round(side, 1) for side in corners), stage]
            for path, own, stages in zip(self.paths, self.boxes, self.stages, strict=True)
            for (*corners, label, score), stage in zip(own.tolist(), stages, strict=True)
        )
        write_csv(file, ["path", "label", "score", "x1", "y1", "x2", "y2", "stage"], rows)
        write_rows(_images_file(file), self.images)

    def counts(self) -> list[int]:
        return list(by_class(np.concatenate(self.boxes), len(self.classes)).tolist())

    def remarks(self, file: Path) -> list[str]:
        lines = [f"Counts are in {_images_file(file)}. {self.counted}"]
        if self.min_score is None:
            lines.append("These boxes pass the model's thresholds. To compute AP, add --min-score 0.")
        return lines + super().remarks(file)

    def warnings(self) -> list[str]:
        marked = {mark: sum(row[mark] for row in self.images) for mark in ("unfamiliar", "blurred")}
        return mark_lines(marked, len(self.images))


def _images_file(boxes: Path) -> Path:
    return boxes.with_name(f"{boxes.stem}-images.csv")


class FieldPredictor(Predictor[OwnDetector]):
    """Finds and counts cells, and explains by drawing their boxes."""

    @staticmethod
    def files(out: Path) -> list[Path]:
        return [out, _images_file(out), patient_paths(out)[0], *earlier_files(out)]

    def predict(self, sources: Sequence[Path], options: Options) -> Detections:
        if options.classifier is None:
            return self._predict(sources, options, None)
        judge = CellJudge.load(self.bundle, options.classifier)
        return FieldPredictor(judge.bundle)._predict(sources, options, judge)

    def _predict(self, sources: Sequence[Path], options: Options, judge: CellJudge | None) -> Detections:
        if options.min_score is not None and not 0 <= options.min_score <= 1:
            raise UserError("--min-score must be from 0 to 1.")
        if options.microns_per_pixel is not None:
            microns_in(str(options.microns_per_pixel), "--microns-per-pixel")
        bundle, film = self.bundle, Film.of_fields(self.bundle.roles)
        if options.white_cells is not None and not (film.thick and film.unit):
            raise UserError("--white-cells is for a model that counts parasites against white cells, in a thick film.")
        intake = take_in(sources, options.patient_pattern, bundle.classes, strict=True, patient=options.as_patient)
        intake = intake if options.white_cells is None else intake.as_one_patient()
        white_cells = intake.white_cells(options.white_cells) if film.thick and film.unit else {}
        found = self._detect(intake, film, white_cells, options, judge)
        if options.explain:
            with filling(options.explain) as draft:
                _draw_boxes(found, bundle.roles, draft)
        return found

    def _detect(
        self, intake: Intake, film: Film, white_cells: Mapping[Any, float], options: Options, judge: CellJudge | None
    ) -> Detections:
        """The boxes from `min_score` up. The summaries always count those that the model's thresholds pass."""
        bundle, records, least = self.bundle, intake.with_scales(), options.min_score
        listed, stages, images, findings = [], [], [], []
        fields = read_fields(judge.detector if judge else bundle, records, options.microns_per_pixel)
        for read, record in zip(fields, records, strict=True):
            field, marks = judge.judge(read, record.path) if judge else (read, marks_of(read, bundle))
            own = field.decided if least is None else field.boxes[field.boxes[:, SCORE] >= least]
            listed.append(own[np.argsort(-own[:, SCORE], kind="stable")])
            stages.append(stages_of(listed[-1], field, bundle))
            finding = finding_in(field, record.path, bundle, marks)
            findings.append((record, field.digest, finding))
            images.append(
                {"path": record.path, "patient": record.patient}
                | self._totals(finding, film, white_cells.get(record.patient or record.path))
                | {"microns_per_pixel": field.microns_per_pixel and round(field.microns_per_pixel, 4)}
                | {"scale": field.scale_source}
                | {"unfamiliar": finding.count.unfamiliar, "blurred": finding.count.blurred}
            )
        named = judge.stage_names() if judge else stage_names(bundle)
        method = Method(film, bundle.rule, "field", any(map(is_gametocyte, named)), bundle.synthetic)
        patients = gather(findings, method, white_cells)
        rows = [
            {"patient": own.name, "images": own.count.images}
            | self._totals(own, film, own.white_cells)
            | own.columns()
            | {f"stage_{name}": own.stages[name] for name in named}
            for own in patients
        ]
        paths, roles = [record.path for record in records], describe_roles(bundle.classes, bundle.roles)
        return Detections(
            *(paths, bundle.classes, listed, stages, images, roles, least),
            patients=rows,
            details=patients if bundle.roles.parasites else [],
            origin=intake.origin,
        )

    def _totals(self, found: Finding | Patient, film: Film, white_cells: float | None) -> dict[str, Any]:
        value, low, high = film.as_counted(found.count, white_cells)
        totals = {f"n_{name}": found.classes[name] for name in self.bundle.classes}
        return totals | {"parasitaemia": value, "low": low, "high": high, "unit": film.unit}

    def scorer(self, images: ImageSet) -> Scorer:
        return self._scorer(images, self._found(images))

    def _found(self, images: ImageSet) -> list[Found]:
        return list(self.bundle.each(self.bundle.find, images.fields()))

    def _scorer(self, images: ImageSet, found: Sequence[Found]) -> Scorer:
        bundle = self.bundle

        def summary(own: np.ndarray, curves: bool) -> Summary:
            fields, boxes = images.subset(own), list(compress(found, own))
            counts = count_fields(boxes, fields.boxes, fields.patients, [bundle.combination], bundle.roles, FINE_BINS)
            scores = summarise_matches(own_match_sums(counts), [FUSED], bundle.classes, curves)
            if bundle.architecture.stages:
                decided = [bundle.combination.decided(bundle.combination.boxes(each), bundle.roles) for each in boxes]
                table = stage_table(decided, fields.boxes, fields.stages, bundle.classes, bundle.roles)
                scores["models"][FUSED] |= summarise_stages(table)
            return scores | patient_scores(self._scored(boxes, fields).by(fields.patients), bundle.rule)

        return summary

    def _scored(self, found: Sequence[Found], fields: ImageSet) -> Scored:
        bundle = self.bundle
        return score_fields(found, fields.boxes, fields.stages, bundle.combination, bundle.classes, bundle.roles)

    def evaluate(self, images: ImageSet, inventory: Inventory) -> dict[str, Any]:
        found = self._found(images)
        scores = fused_scores(self._scorer(images, found)(np.ones(len(images), bool), False), inventory.has_patients)
        return {"detects": True} | inventory.box_flaws() | scores | count_marks(images, inventory, found, self.bundle)


@GRAPH_PREDICTORS.adding(GraphDetector.task)
class GraphFieldPredictor(FieldPredictor[GraphDetector]):
    """Runs a detector's graphs."""

    few, explains = 8, True

    @classmethod
    def of_graphs(cls, folder: Path) -> Self:
        return cls(GraphDetector.load(folder))


def _draw_boxes(found: Detections, roles: Roles, folder: Path) -> None:
    """Writes each field with its boxes, numbered by its row in the summary. Red cells are too many to caption."""
    folder.mkdir(parents=True, exist_ok=True)
    for row, (path, boxes) in enumerate(zip(found.paths, found.boxes, strict=True), start=1):
        image = open_upright(path)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
        for left, top, right, bottom, number, score in sorted(
            boxes.tolist(), key=lambda box: box[4] in roles.parasites
        ):
            label = int(number)
            colour = PARASITE if label in roles.parasites else COLOURS[label % len(COLOURS)]
            pen.rectangle((left, top, right, bottom), outline=colour, width=1 if label in roles.red_cells else 3)
            if label not in roles.red_cells:
                caption = f"{found.classes[label]} {score:.2f}"
                pen.text((left, max(0, top - 17)), caption, colour, font, stroke_width=2, stroke_fill="white")
        image.save(folder / f"{row:05}-{path.stem[:100]}.jpg", quality=90)
