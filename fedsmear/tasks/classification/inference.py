"""Using a saved classifier: a label and probabilities for each image, and its scores."""

from collections.abc import Callable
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
from fedsmear.models.drift import FEWEST_IMAGES, LIMIT, folded
from fedsmear.models.members import Shared, predict_each
from fedsmear.report.jackknife import tally
from fedsmear.report.metrics import FUSED, own_sums, summarise
from fedsmear.report.tally import FINE_BINS, count_images
from fedsmear.tasks.classification.adapt import adapt_bundle


@dataclass(frozen=True)
class Predictions(Output):
    """A label and probabilities for each image."""

    labels: list[str]
    probabilities: np.ndarray  # (images, classes)
    drift: float | None = None  # of the batch as a whole, where the model and the batch allow

    @property
    def unlike_training(self) -> bool:
        """Whether the drift score is over its limit."""
        return (self.drift or 0) > LIMIT

    def write_csv(self, file: str | Path) -> None:
        rows = zip(self.paths, self.labels, self.probabilities.round(8).tolist(), strict=True)
        header = ["path", "label", *(f"p_{name}" for name in self.classes)]
        write_csv(Path(file), header, ([path, label, *scores] for path, label, scores in rows))

    def counts(self) -> list[int]:
        return [self.labels.count(name) for name in self.classes]

    def warnings(self) -> list[str]:
        if not self.unlike_training:
            return []
        return [
            f"Warning: these images are unlike the training data (drift score {self.drift:.1f}, limit {LIMIT:g}). "
            "The predictions may be wrong. Check the stain, the microscope and how the cells were cut out."
        ]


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
        probabilities, drift = self._probabilities_and_drift(paths)
        decided = decide(probabilities, bundle.positive, bundle.threshold)
        if explain:
            with filling(explain) as draft:
                write_overlays(bundle, paths, decided, draft)
        return Predictions(paths, bundle.classes, [bundle.classes[index] for index in decided], probabilities, drift)

    def _probabilities_and_drift(self, paths: list[Path]) -> tuple[np.ndarray, float | None]:
        bundle, decoded = self.bundle, decode_all(paths, self.bundle.image)
        parts, sums, usual = [], [], bundle.usual if len(paths) >= FEWEST_IMAGES else None
        while batch := [image.pixels for image in islice(decoded, inference_batch(bundle.image.size))]:
            pixels, shared = np.stack(batch), Shared()
            parts.append(bundle.predict(pixels, shared))
            if usual:
                sums.append(folded(bundle.model.backbones[0].features(pixels, shared)[0].cpu().numpy()).sum(axis=0))
        return np.concatenate(parts), usual.score(np.sum(sums, axis=0) / len(paths), len(paths)) if usual else None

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
        scorer = self.scorer(images)

        def scores(own: np.ndarray) -> dict[str, Any]:
            return fused_scores(scorer(own, False), inventory.has_patients)

        subgroups = {
            name: {str(value): scores(values == value) for value in np.unique(values)}
            for name, values in images.columns.items()
        }
        return {"positive": self.bundle.positive_name, **scores(np.ones(len(images), bool)), "subgroups": subgroups}

    def adapter(self) -> Callable[[ImageSet, np.ndarray], Adapted]:
        return partial(adapt_bundle, self.bundle)

    def exportable(self) -> Bundle:
        return self.bundle
