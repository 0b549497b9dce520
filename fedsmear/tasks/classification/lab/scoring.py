"""A lab's part in the census, the validation round and the test round."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.client.patient_counts import keep_scored
from fedsmear.client.results import TEST_ROWS, keep_result
from fedsmear.fusion.calibration import decide, with_temperature
from fedsmear.fusion.counts import Rows, folds_by_position
from fedsmear.models.density import contrast
from fedsmear.models.members import Member, predict_each
from fedsmear.models.network import Network, channels_first
from fedsmear.report.jackknife import Counts, released, tally
from fedsmear.report.metrics import spread
from fedsmear.report.table import Table
from fedsmear.report.tally import count_images
from fedsmear.slide.scored import score_cells
from fedsmear.splits import SPLITS
from fedsmear.tasks.classification.bundle import attach, bundle_of, members_on
from fedsmear.tasks.classification.lab.training import personalised
from fedsmear.tasks.classification.requests import (
    LONGEST_SIDE,
    SIDE_UNIT,
    Appearance,
    BlendCounts,
    Census,
    CountCalls,
    Deliver,
    OnTestImages,
    Predict,
    TemperatureLosses,
    TestSpread,
    TestTally,
    ValidationRows,
    health_in,
)
from fedsmear.tasks.classification.rows import image_rows


def probabilities_of(context: LabContext, members: Sequence[Member], split: str) -> np.ndarray:
    """A split's probabilities, (images, members, classes)."""
    return context.splits[split].map(partial(predict_each, members), len(members), len(context.plan.classes))


@handles(Predict)
def predict(context: LabContext, request: Predict, attached: Arrays) -> Arrays:
    """Keeps each member's probabilities for one split."""
    if request.personal:
        attached = personalised(context, request.member, attached, request.prior)
        context.store.keep(f"personal-{request.member}", attached)
    members = members_on(context.plan, request.member, context.model(Network, request.member, attached), attached)
    places = [context.plan.members.index(member.name) for member in members]
    names = [context.kept_name(_scores(request.personal), request.split, place) for place in places]
    if request.personal or not all(map(context.store.is_current, names)):
        for name, scores in zip(names, probabilities_of(context, members, request.split).swapaxes(0, 1), strict=True):
            context.store.keep(name, {"probabilities": np.ascontiguousarray(scores)})
    return {}


def _scores(personal: bool) -> str:
    return "scores-personal" if personal else "scores"


def kept_probabilities(context: LabContext, split: str, personal: bool = False) -> np.ndarray:
    """The probabilities (images, members, classes) that `predict` kept."""
    kept = [
        context.store.recall(context.kept_name(_scores(personal), split, member))["probabilities"]
        for member in range(len(context.plan.members))
    ]
    return np.stack(kept, axis=1)[context.positions(split)]


def calibrated_probabilities(
    context: LabContext, split: str, temperatures: tuple[float, ...], personal: bool = False
) -> np.ndarray:
    """The kept probabilities, each member at its temperature."""
    return with_temperature(kept_probabilities(context, split, personal), np.array(temperatures)[:, None])


def _shuffled_rows(context: LabContext) -> Rows:
    labels = context.splits["validation"].labels
    order = context.secret_stream("shuffle").permutation(len(labels))
    probabilities = kept_probabilities(context, "validation")
    return Rows(probabilities[order], labels[order], folds_by_position(len(order)), context.plan.positive)


@handles(ValidationRows)
def validation_rows(context: LabContext, request: ValidationRows, attached: Arrays) -> Arrays:
    """The validation probabilities and labels, in a secret order."""
    rows = _shuffled_rows(context)
    return {"probabilities": rows.probabilities, "labels": rows.labels}


@handles(TemperatureLosses)
def temperature_losses(context: LabContext, request: TemperatureLosses, attached: Arrays) -> Arrays:
    """Each member's validation loss at each temperature."""
    return {"losses": _shuffled_rows(context).temperature_losses(request.prior)}


@handles(BlendCounts)
def blend_counts(context: LabContext, request: BlendCounts, attached: Arrays) -> Arrays:
    """Validation counts for each blend attached."""
    rows = _shuffled_rows(context).calibrated(np.array(request.temperatures))
    return vars(rows.counts(attached["weights"], request.bins))


def _blended(weights: Sequence[object], members: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # the coordinator chooses the weights, and no error may depend on the data
        return np.nan_to_num(np.array(weights) @ members).clip(0, 1)


@handles(CountCalls)
def count_calls(context: LabContext, request: CountCalls, attached: Arrays) -> Arrays:
    """Keeps the fused model's right and false calls in one split."""
    fused = _blended(request.weights, calibrated_probabilities(context, request.split, request.temperatures))
    decided, labels = decide(fused, context.plan.positive, request.threshold), context.splits[request.split].labels
    return keep_scored(context, request.split, score_cells(fused, decided, labels, health_in(context.plan)))


def _test_counts(context: LabContext, request: OnTestImages) -> Counts:
    chosen = np.arange(len(context.splits["test"]))
    if request.subgroup:
        column, value = request.subgroup
        chosen = chosen[context.splits["test"].columns[column] == value]
    members = calibrated_probabilities(context, "test", request.temperatures, request.personal)
    return count_tested(context, request, members, chosen)


def count_tested(context: LabContext, request: OnTestImages, members: np.ndarray, chosen: np.ndarray) -> Counts:
    """Each patient's counts over the test images at the positions `chosen`, from all of the members' probabilities."""
    images = context.splits["test"]
    return count_images(
        _blended([model.weights for model in request.models], members[chosen]),
        [model.threshold for model in request.models],
        images.labels[chosen],
        images.patients[chosen],
        context.plan.positive,
    )


@TEST_ROWS.adding("classify")
def kept_rows(context: LabContext, fusion: Any, personal: bool) -> Table:
    """The fused model's row for each test image."""
    fused = _blended(fusion["weights"], calibrated_probabilities(context, "test", fusion["temperatures"], personal))
    decided = decide(fused, context.plan.positive, fusion["threshold"])
    return image_rows(fused, decided, context.splits["test"].labels, context.plan.classes)


@handles(TestTally)
def tally_test(context: LabContext, request: TestTally, attached: Arrays) -> Arrays:
    """The test images' counts, over all patients."""
    counts = _test_counts(context, request)
    return tally(counts, patients=len(counts["confusion"]) if request.subgroup else context.count_patients("test"))


@handles(TestSpread)
def spread_test(context: LabContext, request: TestSpread, attached: Arrays) -> Arrays:
    """The summed squares of the test patients' influences."""
    counts = _test_counts(context, request)
    return released(
        lambda totals: spread(counts, totals, context.plan.positive, request.rival, request.gain_in), counts, attached
    )


@handles(Census)
def census(context: LabContext, request: Census, attached: Arrays) -> Arrays:
    """Images by split and class, and patients by split."""
    splits = [context.splits[name] for name in SPLITS]
    return {
        "images": np.array([np.bincount(split.labels, minlength=len(context.plan.classes)) for split in splits]),
        "patients": np.array([context.count_patients(name) for name in SPLITS]),
        "labs_without_ids": np.array(int(not context.has_patient_ids)),
    }


@handles(Deliver)
def deliver(context: LabContext, request: Deliver, attached: Arrays) -> Arrays:
    """Keeps the final classifier, and the lab's personal one if it has one."""
    plan = context.plan
    if context.store.has("personal-0"):
        own = attach([context.store.recall(f"personal-{member}") for member in range(len(plan.backbones))])
        # The reference holds for a personal model only if that has the shared one's first stage.
        frozen = plan.settings.personal == "finetune" and all(each.frozen for each in plan.settings.backbones)
        usual = request.usual if plan.settings.unfamiliar and (frozen or plan.settings.personal == "head") else None
        bundle = bundle_of(plan, request.model_copy(update={"usual": usual, "rule": None}), own, context.store.frozen)
        context.lab.store.keep_personal(plan.study, bundle.save)
    return keep_result(context, partial(bundle_of, plan, request, attached, context.store.frozen))


@handles(Appearance)
def appearance(context: LabContext, request: Appearance, attached: Arrays) -> Arrays:
    """The summed sides and contrasts of a secret sample, which is as large at a large lab as at a small one."""
    images = context.splits["train"]
    sample = images.subset(context.secret_stream("appearance").permutation(len(images))[: int(context.full_size)])
    contrasts = sample.map(lambda pixels: contrast(channels_first(torch.tensor(pixels))).numpy())
    sums = {"sides": sample.sides.clip(max=LONGEST_SIDE).sum() / SIDE_UNIT, "contrasts": contrasts.sum()}
    return {
        name: np.array(value) for name, value in (sums | {"labs": int(len(sample) > 0), "images": len(sample)}).items()
    }
