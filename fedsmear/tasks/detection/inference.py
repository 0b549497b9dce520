"""The uses of a saved detector in torch."""

from dataclasses import replace
from typing import Any

from fedsmear.configs.patients import PatientSettings
from fedsmear.data.imageset import ImageSet
from fedsmear.errors import UserError
from fedsmear.inference.predictor import PREDICTORS, Scorer, TorchPredictor
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.report.table import Table
from fedsmear.slide.calibrate import own_rule
from fedsmear.slide.scored import counted_against
from fedsmear.tasks.detection.predict import FieldPredictor
from fedsmear.tasks.detection.rows import field_rows


@PREDICTORS.adding(DetectorBundle.task)
class DetectorPredictor(FieldPredictor[DetectorBundle], TorchPredictor[DetectorBundle]):
    """Also gives a row for each field, and calibrates."""

    def examine(self, images: ImageSet) -> tuple[Scorer, Table, dict[str, Any]]:
        bundle, found = self.bundle, self._found(images)
        rows = field_rows(found, images.boxes, bundle.combination, bundle.classes, bundle.roles)
        return self._scorer(images, found), rows, {}

    def calibrated(self, images: ImageSet, wanted: PatientSettings) -> DetectorBundle:
        if not self.bundle.roles.parasites:
            raise UserError("A patient's result needs a detector with a class of parasites.")
        scored, against = self._scored(self._found(images), images), counted_against(self.bundle.roles)
        return replace(
            self.bundle, rule=own_rule(scored, images.patients, specificity=wanted.specificity, against=against)
        )
