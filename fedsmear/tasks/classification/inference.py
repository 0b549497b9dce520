"""Using a saved classifier: a label and probabilities for each image, and its scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.data.decoding import decode_all
from fedsmear.data.imageset import ImageSet, inference_batch
from fedsmear.data.inventory import Inventory
from fedsmear.data.records import Record
from fedsmear.errors import UserError
from fedsmear.files import write_csv
from fedsmear.folders import filling
from fedsmear.fusion.calibration import decide
from fedsmear.inference.explain import write_overlays
from fedsmear.inference.predictor import PREDICTORS, Adapted, Output, Predictor, Scorer, Summary, fused_scores
from fedsmear.models.bundle import Bundle
from fedsmear.models.drift import FEWEST_IMAGES
from fedsmear.models.members import Shared, predict_each
from fedsmear.report.jackknife import tally
from fedsmear.report.metrics import FUSED, own_sums, summarise
from fedsmear.report.tally import FINE_BINS, count_images
from fedsmear.tasks.classification.adapt import adapt_bundle
from fedsmear.tasks.classification.report import drift_warnings, unfamiliar_line


@dataclass(frozen=True)
class Predictions(Output):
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

    def write_csv(self, file: str | Path) -> None:
        rows = zip(self.paths, self.labels, self.probabilities.round(8).tolist(), self.unfamiliar, strict=True)
        header = ["path", "label", *(f"p_{name}" for name in self.classes), "unfamiliar"]
        write_csv(Path(file), header, ([path, label, *scores, int(odd)] for path, label, scores, odd in rows))

    def counts(self) -> list[int]:
        return [self.labels.count(name) for name in self.classes]

    def remarks(self, file: Path) -> list[str]:
        return [unfamiliar_line(int(self.unfamiliar.sum()) if self.has_reference else None, len(self.paths))]

    def warnings(self) -> list[str]:
        return drift_warnings(int(self.unfamiliar.sum()), len(self.paths), self.drift)


@PREDICTORS.adding(Bundle.task)
class ClassifierPredictor(Predictor[Bundle]):
    """Classifies images, and explains with Grad-CAM."""

    patient_pattern = "none"

    def predict(
        self, records: list[Record], explain: Path | None, min_score: float | None, patient_pattern: str | None
    ) -> Predictions:
        if min_score is not None or patient_pattern:
            raise UserError("--min-score and --patient-pattern are for a detector, and this model is a classifier.")
        bundle, paths = self.bundle, [record.path for record in records]
        decoded, size = decode_all(paths, bundle.image), inference_batch(bundle.image.size)
        batches = iter(lambda: [image.pixels for image in islice(decoded, size)], [])
        probabilities, marks, drift = self._run(map(np.stack, batches))
        decided = decide(probabilities, bundle.positive, bundle.threshold)
        if explain:
            with filling(explain) as draft:
                write_overlays(bundle, paths, decided, draft)
        labels = [bundle.classes[index] for index in decided]
        unfamiliar = np.zeros(len(paths), bool) if marks is None else marks
        return Predictions(paths, bundle.classes, labels, probabilities, drift, unfamiliar, marks is not None)

    def _run(self, batches: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None, float | None]:
        """Each image's probabilities and whether it is unfamiliar, and the drift score of all together."""
        bundle, usual = self.bundle, self.bundle.usual
        parts, marks, sums = [], [], []
        for pixels in batches:
            parts.append(bundle.predict(pixels, shared := Shared()))
            if usual:
                features = bundle.drift_features(pixels, shared)
                marks.append(usual.scores(features) > usual.limit)
                sums.append(features.sum(axis=0))
        images = len(probabilities := np.concatenate(parts))
        drift = usual.score(np.sum(sums, axis=0) / images, images) if usual and images >= FEWEST_IMAGES else None
        return probabilities, np.concatenate(marks) if usual else None, drift

    def scorer(self, images: ImageSet) -> Scorer:
        return partial(self._summary, images, images.map(self.bundle.predict, len(self.bundle.classes)))

    def scorer_and_members(self, images: ImageSet) -> tuple[Scorer, dict[str, Any]]:
        bundle, members = self.bundle, self.bundle.model.members
        each = images.map(partial(predict_each, members), len(members), len(bundle.classes))
        counts = count_images(each, [None] * len(members), images.labels, images.patients, bundle.positive, FINE_BINS)
        names = [member.name for member in members]
        alone = summarise(tally(counts, len(counts["confusion"])), names, bundle.classes, bundle.positive)
        return partial(self._summary, images, np.array(bundle.model.weights) @ each), {"members": alone["models"]}

    def _summary(self, images: ImageSet, probabilities: np.ndarray, own: np.ndarray, curves: bool) -> Summary:
        bundle, labels, patients = self.bundle, images.labels[own], images.patients[own]
        counts = count_images(
            probabilities[own, None], [bundle.threshold], labels, patients, bundle.positive, FINE_BINS
        )
        return summarise(own_sums(counts, bundle.positive), [FUSED], bundle.classes, bundle.positive, curves)

    def evaluate(self, images: ImageSet, inventory: Inventory) -> dict[str, Any]:
        probabilities, marks, drift = self._run(images.batches())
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

    def adapter(self) -> Callable[[ImageSet, np.ndarray], Adapted]:
        return partial(adapt_bundle, self.bundle)

    def exportable(self) -> Bundle:
        return self.bundle
