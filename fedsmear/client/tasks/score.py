"""A lab's part in the validation and test rounds."""

import numpy as np

from fedsmear.client.lab import Work
from fedsmear.fusion.calibration import with_temperature
from fedsmear.fusion.rows import Rows, folds_by_position
from fedsmear.models.compute import inference_batch
from fedsmear.models.members import Backbone
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import BlendCounts, Predict, TemperatureLosses, TestTally, ValidationRows
from fedsmear.report.tally import tally


def predict(work: Work, request: Predict, weights: Arrays) -> Arrays:
    settings = work.plan.settings
    member = Backbone(work.plan.members[request.member], work.network(request.member, weights), tta=settings.fusion.tta)
    parts = [
        member.predict(pixels) for pixels in work.splits[request.split].batches(inference_batch(settings.image.size))
    ]
    probabilities = np.concatenate([np.empty((0, len(work.plan.classes))), *parts])
    work.store.keep(f"{request.split}-{request.member}", {"probabilities": probabilities})
    return {}


def _probabilities(work: Work, split: str) -> np.ndarray:
    """(images, members, classes), as `predict` kept them."""
    kept = [work.store.recall(f"{split}-{member}") or {} for member in range(len(work.plan.members))]
    return np.stack([member["probabilities"] for member in kept], axis=1)


def _shuffled_rows(work: Work) -> Rows:
    labels = work.splits["validation"].labels
    order = work.secret_stream("shuffle").permutation(len(labels))
    probabilities = _probabilities(work, "validation")
    return Rows(probabilities[order], labels[order], folds_by_position(len(order)), work.plan.positive)


def validation_rows(work: Work, request: ValidationRows, attached: Arrays) -> Arrays:
    rows = _shuffled_rows(work)
    return {"probabilities": rows.probabilities, "labels": rows.labels}


def temperature_losses(work: Work, request: TemperatureLosses, attached: Arrays) -> Arrays:
    return {"losses": _shuffled_rows(work).temperature_losses()}


def blend_counts(work: Work, request: BlendCounts, attached: Arrays) -> Arrays:
    rows = _shuffled_rows(work).calibrated(np.array(request.temperatures))
    return vars(rows.counts(attached["weights"], request.bins))


def tally_test(work: Work, request: TestTally, attached: Arrays) -> Arrays:
    images = work.splits["test"]
    members = with_temperature(_probabilities(work, "test"), np.array(request.temperatures)[:, None])
    if request.subgroup:
        column, value = request.subgroup
        chosen = images.columns[column] == value
        images, members = images.subset(chosen), members[chosen]
    return tally(
        np.array([model.weights for model in request.models]) @ members,
        [model.threshold for model in request.models],
        images.labels,
        images.patients,
        work.plan.positive,
        work.secret_stream("bootstrap"),
    )
