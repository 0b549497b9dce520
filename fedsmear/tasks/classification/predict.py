"""Using a saved classifier: a label and probabilities for each image, and its scores. It needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from fedsmear.configs.images import ImageSettings
from fedsmear.data.decoding import decode_all
from fedsmear.data.imageset import ImageSet, in_batches
from fedsmear.data.inventory import Inventory
from fedsmear.errors import UserError
from fedsmear.files import write_csv
from fedsmear.folders import filling
from fedsmear.fusion.calibration import decide
from fedsmear.inference.predictor import GRAPH_PREDICTORS, Options, Predictor, Scorer, Summary, fused_scores
from fedsmear.models.classifier import Classifier, GraphBundle
from fedsmear.report.metrics import FUSED, own_sums, summarise
from fedsmear.report.tally import FINE_BINS, count_images
from fedsmear.slide.counting import Film
from fedsmear.slide.healthy import Health, health_of
from fedsmear.slide.intake import take_in
from fedsmear.slide.patients import Finding, Method, Suspect, gather
from fedsmear.slide.scored import Scored, score_cells
from fedsmear.slide.table import PatientOutput, earlier_files
from fedsmear.slide.tally import patient_scores
from fedsmear.slide.verdict import Count
from fedsmear.tasks.classification.report import drift_warnings, unfamiliar_line

NO_HEALTHY_CLASS = "A patient's result needs a model with a healthy class and a diseased one."
OwnClassifier = TypeVar("OwnClassifier", bound=Classifier[Any])


@dataclass(frozen=True)
class Predictions(PatientOutput):
    """A label and probabilities for each image."""

    labels: list[str]
    probabilities: np.ndarray  # (images, classes)
    drift: float | None  # of the batch as a whole, where the model and the batch allow
    unfamiliar: np.ndarray  # (images,): whether each, by itself, is unlike the training images
    has_reference: bool  # without one, no image is marked

    @property
    def unlike_training(self) -> bool:
        """Whether many images are unfamiliar, or the drift score is over its limit."""
        return bool(self.warnings())

    def write_tables(self, file: Path) -> None:
        rows = zip(self.paths, self.labels, self.probabilities.round(8).tolist(), self.unfamiliar, strict=True)
        header = ["path", "label", *(f"p_{name}" for name in self.classes), "unfamiliar"]
        write_csv(file, header, ([path, label, *scores, int(odd)] for path, label, scores, odd in rows))

    def counts(self) -> list[int]:
        return [self.labels.count(name) for name in self.classes]

    def remarks(self, file: Path) -> list[str]:
        marked = int(self.unfamiliar.sum()) if self.has_reference else None
        return [unfamiliar_line(marked, len(self.paths)), *super().remarks(file)]

    def warnings(self) -> list[str]:
        return drift_warnings(int(self.unfamiliar.sum()), len(self.paths), self.drift)


class CellPredictor(Predictor[OwnClassifier]):
    """Classifies images, and adds them up for each patient."""

    @staticmethod
    def files(out: Path) -> list[Path]:
        return [out, *earlier_files(out)]

    def predict(self, sources: Sequence[Path], options: Options) -> Predictions:
        for name in ("min_score", "microns_per_pixel", "white_cells", "classifier"):
            if getattr(options, name) is not None:
                raise UserError(f"--{name.replace('_', '-')} is for a detector, and this model is a classifier.")
        bundle, health = self.bundle, self._health()
        if not health.healthy and options.patient_pattern not in (None, "", "none"):
            raise UserError(f"{NO_HEALTHY_CLASS} Drop --patient-pattern.")
        if not health.healthy and options.as_patient is not None:
            raise UserError(f"{NO_HEALTHY_CLASS} Name the healthy one with `fedsmear calibrate`, in patients.healthy.")
        pattern = options.patient_pattern if health.healthy else "none"
        intake = take_in(sources, pattern, bundle.classes, strict=False, patient=options.as_patient)
        paths, digests = [record.path for record in intake.records], list[bytes]()

        def pixels() -> Iterator[np.ndarray]:
            for image in decode_all(paths, bundle.image, meanwhile=True):
                digests.append(image.digest)
                yield image.pixels

        probabilities, marks, drift = bundle.judge(in_batches(pixels(), bundle.image.size, bundle.batch_scale))
        decided = decide(probabilities, bundle.positive, bundle.threshold)
        if options.explain:
            with filling(options.explain) as draft:
                self._explain(paths, decided, draft)
        labels = [bundle.classes[index] for index in decided]
        unfamiliar = np.zeros(len(paths), bool) if marks is None else marks
        findings = map(partial(self._finding, health), paths, decided, health.scores(probabilities), unfamiliar)
        sexual = bool(health.sexual)
        method = Method(Film.of_cells(health.malaria), bundle.rule, "cell", sexual, bundle.synthetic, marks is not None)
        patients = gather(zip(intake.records, digests, findings, strict=True), method)
        rows = [
            {"patient": own.name} | own.columns() | {f"n_{name}": own.classes[name] for name in bundle.classes}
            for own in patients
        ]
        return Predictions(
            *(paths, bundle.classes, labels, probabilities, drift, unfamiliar, marks is not None),
            patients=rows,
            details=patients,
            origin=intake.origin if health.healthy else NO_HEALTHY_CLASS,
        )

    def _explain(self, paths: Sequence[Path], decided: np.ndarray, folder: Path) -> None:
        raise UserError("Overlays need the model's networks, and a graph has no gradients.")

    def _batched(self, images: ImageSet) -> ImageSet:
        return replace(images, batch_scale=self.bundle.batch_scale)

    def _health(self) -> Health:
        bundle, rule = self.bundle, self.bundle.rule
        return health_of(bundle.classes, bundle.positive, rule.healthy if rule else ())

    def _finding(self, health: Health, path: Path, label: int, score: float, unfamiliar: bool) -> Finding:
        name, rule = self.bundle.classes[label], self.bundle.rule
        diseased, counted = label in health.diseased, label in health.diseased + health.healthy
        sexual = label in health.sexual
        called, sure = diseased and not sexual, diseased and rule is not None and score >= rule.threshold
        count = Count(int(called), int(counted and not called), int(sure), images=1, unfamiliar=int(unfamiliar))
        return Finding(count, {name: 1}, [Suspect(path, float(score), name, diseased)], int(sexual))

    def scorer(self, images: ImageSet) -> Scorer:
        readings = self.bundle.read(self._batched(images).batches()) if len(images) else ()
        none = np.empty((0, len(self.bundle.classes)))
        return partial(self._summary, images, np.concatenate([none, *(each for each, _ in readings)]))

    def _summary(self, images: ImageSet, probabilities: np.ndarray, own: np.ndarray, curves: bool) -> Summary:
        bundle, labels, patients = self.bundle, images.labels[own], images.patients[own]
        counts = count_images(
            probabilities[own, None], [bundle.threshold], labels, patients, bundle.positive, FINE_BINS
        )
        summary = summarise(own_sums(counts, bundle.positive), [FUSED], bundle.classes, bundle.positive, curves)
        if len(np.unique(patients)) == len(patients):  # there are no ids
            return summary
        return summary | patient_scores(
            self._scored(probabilities[own], labels, self._health()).by(patients), bundle.rule
        )

    def _scored(self, probabilities: np.ndarray, labels: np.ndarray, health: Health) -> Scored:
        decided = decide(probabilities, self.bundle.positive, self.bundle.threshold)
        return score_cells(probabilities, decided, labels, health)

    def evaluate(self, images: ImageSet, inventory: Inventory) -> dict[str, Any]:
        probabilities, marks, drift = self.bundle.judge(self._batched(images).batches())
        scorer = partial(self._summary, images, probabilities)

        def scores(own: np.ndarray) -> dict[str, Any]:
            unfamiliar = None if marks is None else int(marks[own].sum())
            return fused_scores(scorer(own, False), inventory.has_patients) | {"unfamiliar": unfamiliar}

        subgroups = {
            name: {str(value): scores(values == value) for value in np.unique(values)}
            for name, values in images.columns.items()
        }
        overall = scores(np.ones(len(images), bool))
        return {"positive": self.bundle.positive_name, **overall, "drift": drift, "subgroups": subgroups}

    def exported_input(self) -> ImageSettings:
        return self.bundle.image


@GRAPH_PREDICTORS.adding(GraphBundle.task)
class GraphPredictor(CellPredictor[GraphBundle]):
    """Runs a classifier's graph."""

    @classmethod
    def of_graphs(cls, folder: Path) -> Self:
        return cls(GraphBundle.load(folder))
