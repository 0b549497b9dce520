"""The uses of a saved classifier that need its networks, and so torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.patients import PatientSettings
from fedsmear.data.imageset import ImageSet
from fedsmear.errors import UserError
from fedsmear.fusion.calibration import decide
from fedsmear.inference.predictor import PREDICTORS, Adapted, Scorer, TorchPredictor
from fedsmear.models.bundle import Bundle
from fedsmear.models.drift import are_many
from fedsmear.models.members import predict_each
from fedsmear.report.jackknife import tally
from fedsmear.report.metrics import summarise
from fedsmear.report.table import Table
from fedsmear.report.tally import FINE_BINS, count_images
from fedsmear.slide.calibrate import own_rule
from fedsmear.slide.healthy import check_healthy, health_of
from fedsmear.tasks.classification.adapt import adapt_bundle, own_reference
from fedsmear.tasks.classification.predict import NO_HEALTHY_CLASS, CellPredictor
from fedsmear.tasks.classification.rows import image_rows


@PREDICTORS.adding(Bundle.task)
class ClassifierPredictor(CellPredictor[Bundle], TorchPredictor[Bundle]):
    """Also explains with Grad-CAM, scores each member, calibrates and adapts."""

    def _explain(self, paths: Sequence[Path], decided: np.ndarray, folder: Path) -> None:
        from fedsmear.inference.explain import write_overlays  # and with it matplotlib

        write_overlays(self.bundle, paths, decided, folder)

    def examine(self, images: ImageSet) -> tuple[Scorer, Table, dict[str, Any]]:
        bundle, members = self.bundle, self.bundle.model.members
        each = self._batched(images).map(partial(predict_each, members), len(members), len(bundle.classes))
        counts = count_images(each, [None] * len(members), images.labels, images.patients, bundle.positive, FINE_BINS)
        names = [member.name for member in members]
        alone = summarise(tally(counts, len(counts["confusion"])), names, bundle.classes, bundle.positive)
        fused = np.array(bundle.model.weights) @ each
        rows = image_rows(fused, decide(fused, bundle.positive, bundle.threshold), images.labels, bundle.classes)
        return partial(self._summary, images, fused), rows, {"members": alone["models"]}

    def calibrated(self, images: ImageSet, wanted: PatientSettings) -> Bundle:
        bundle, named = self.bundle, check_healthy(self.bundle.classes, self.bundle.positive, wanted.healthy)
        health = health_of(bundle.classes, bundle.positive, named) if named else self._health()
        if not health.healthy:
            raise UserError(f"{NO_HEALTHY_CLASS} Name the healthy one in patients.healthy.")
        probabilities, marks, _ = bundle.judge(self._batched(images).batches())
        scored = self._scored(probabilities, images.labels, health)
        rule = own_rule(scored, images.patients, specificity=wanted.specificity, healthy=health.healthy)
        if marks is None or are_many(int(marks.sum()), len(images)):  # the rule holds for these, not the study's
            bundle = replace(bundle, usual=own_reference(bundle, images))
        return replace(bundle, rule=rule)

    def adapter(self) -> Callable[[ImageSet, np.ndarray], Adapted]:
        return partial(adapt_bundle, self.bundle)

    def exportable(self) -> Bundle:
        return self.bundle
