"""A lab's part in training a head on proposals. Each field is proposed, measured and matched by itself."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np
import torch
from scipy.special import softmax
from torch.nn import functional

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.client.queries import balanced
from fedsmear.client.training import Batches, local_round
from fedsmear.models.detector.combination import USUAL_THRESHOLD, Combination
from fedsmear.models.detector.matching import by_class, judged
from fedsmear.models.detector.proposal_head import Examples, ProposalHead
from fedsmear.models.detector.proposals import propose
from fedsmear.models.detector.roles import Roles, roles_of
from fedsmear.models.weights import flatten
from fedsmear.privacy.mechanism import Query, Vectors
from fedsmear.privacy.selftest import self_test
from fedsmear.protocol.training import Train
from fedsmear.seeds import stream
from fedsmear.tasks.detection.requests import NoisedBoxErrors

OfField = Callable[[Examples], np.ndarray]
SURPLUS = 0.6  # what a parasite too many weighs against one too few, where thresholds are for counting
SIZE_ERROR, SIZE_WEIGHT = 0.15, 0.5  # the log ratio of sides that counts in full, and its weight beside a miscount
TEST_UNITS, TEST_SIZE = 3, 96


def head_gradient(context: LabContext, weights: Arrays) -> Query:
    """Each unit's mean over its fields of the head's gradient."""
    head = _tested_head(context, weights)
    return _query(
        context.units("train"),
        partial(_examples, context),
        partial(_gradient, head),
        context.plan.settings.privacy.clip,
    )


@handles(NoisedBoxErrors)
def box_errors(context: LabContext, request: NoisedBoxErrors, weights: Arrays) -> Query:
    """Each unit's mean over its fields of the errors in the boxes' number and size."""
    errors = _errors_of(context, _tested_head(context, weights))
    return _query(context.units("train"), partial(_examples, context), errors)


def _tested_head(context: LabContext, weights: Arrays) -> ProposalHead:
    if 0 not in context.self_tested:
        _self_test(context, weights)
        context.self_tested.add(0)
    return context.model(ProposalHead, 0, weights)


def _query(units: np.ndarray, examples: Callable[[int], Examples], of_field: OfField, clip: float = 1) -> Query:
    def per_unit(sampled: np.ndarray) -> Iterator[Vectors]:
        for unit in sampled:
            each = [of_field(examples(field)).ravel() for field in np.flatnonzero(units == unit).tolist()]
            yield Vectors(np.mean(each, axis=0, keepdims=True))

    return Query(int(units.max(initial=-1)) + 1, per_unit, clip)


def _examples(context: LabContext, field: int) -> Examples:
    """Those of one training field. They need no weights, so they are worked out once."""
    fields, known = context.splits["train"], context.memory(0)
    if (row := int(fields.rows[field])) not in known:
        proposals = propose(fields.cache.band(row), context.plan.settings.image.cell)
        known[row] = Examples.of(proposals, fields.boxes[field], len(context.plan.classes))
    examples: Examples = known[row]
    return examples


def _gradient(head: ProposalHead, examples: Examples) -> np.ndarray:
    """Of the cross-entropy, in which each class that the field has, and its background, have the same say."""
    features, labels = examples.taught()
    with np.errstate(all="ignore"):  # the mechanism drops what is not finite
        errors = softmax(head.logits(features), axis=1) - np.eye(len(head.matrix), dtype=np.float32)[labels]
        return np.asarray((errors.T * _equal_classes(labels)) @ features)


def _equal_classes(labels: np.ndarray) -> np.ndarray:
    return balanced(np.zeros_like(labels), labels).astype(np.float32)


def _loss(head: ProposalHead, examples: Examples) -> torch.Tensor:
    """What `_gradient` is the gradient of."""
    features, labels = examples.taught()
    inputs, targets, weights = (
        torch.tensor(own, device=head.device) for own in (features, labels, _equal_classes(labels))
    )
    return functional.cross_entropy(head(inputs)[0], targets, reduction="none") @ weights


def _errors_of(context: LabContext, head: ProposalHead) -> OfField:
    settings, classes = context.plan.settings.detect, context.plan.classes
    return partial(_errors, head, roles_of(classes, settings), SURPLUS if settings.thresholds == "counting" else 1)


def _errors(head: ProposalHead, roles: Roles, surplus: float, examples: Examples) -> np.ndarray:
    """(2, classes), each from -1 to 1: above 0 where too few boxes pass the threshold, and where they are too small."""
    classes = head.architecture.classes
    shipped = Combination(method="best", thresholds=(USUAL_THRESHOLD,) * classes)
    found, truth = judged(shipped.decided(head.boxes(examples.proposals, least=USUAL_THRESHOLD), roles), examples.truth)
    most = np.where(np.isin(np.arange(classes), roles.parasites), surplus, 1)
    missing = np.clip(by_class(truth, classes) - by_class(found, classes), -most, 1)
    own = np.flatnonzero((examples.labels >= 0) & (examples.labels < classes))
    labels, boxes = examples.labels[own], examples.proposals.boxes(np.append(head.scales(), 1)[examples.labels])[own]
    wanted, given = (
        (each[:, 2:4] - each[:, :2]).prod(axis=1) for each in (examples.truth[examples.matched[own]], boxes)
    )
    short = np.clip(np.log((wanted + 1) / (given + 1)) / (2 * SIZE_ERROR), -1, 1)
    return np.array([missing, SIZE_WEIGHT * np.bincount(labels, short * _one_a_class(labels), classes)])


def _one_a_class(labels: np.ndarray) -> np.ndarray:
    return np.asarray(1 / np.bincount(labels)[labels])


def _self_test(context: LabContext, weights: Arrays) -> None:
    """Both releases, on made-up fields. The gradient is held against autograd's."""
    rng, head = np.random.default_rng(0), context.model(ProposalHead, 0, weights)
    made_up = {"parameters": rng.normal(0, 0.1, head.matrix.numel()), "buffers": np.zeros(head.calibration.numel())}
    head.load_weights(made_up)
    fields, errors = [], _errors_of(context, head)
    for unit in range(TEST_UNITS):
        proposals = propose(rng.normal(160, 40, (TEST_SIZE, TEST_SIZE, 3)).clip(0, 255).astype(np.uint8), None)
        truth = np.pad(proposals.boxes(1.2)[: unit + 1], [(0, 0), (0, 1)])
        fields.append(Examples.of(proposals, truth, head.architecture.classes))
    gradients = [flatten([*torch.autograd.grad(_loss(head, own), head.matrix)]) for own in fields]
    for of_field, by_loop in ((partial(_gradient, head), gradients), (errors, [errors(own).ravel() for own in fields])):
        self_test(_query(np.arange(TEST_UNITS), fields.__getitem__, of_field).per_unit, by_loop)


def train_head(context: LabContext, request: Train, start: Arrays) -> Arrays:
    """One round without differential privacy, on random training fields."""
    head, size = context.model(ProposalHead, request.member, start), context.plan.settings.train.batch_size

    def losses(batches: Batches) -> Iterator[torch.Tensor]:
        for step in count(batches.first):
            chosen = stream(batches.seed, "fields", step).integers(len(context.splits["train"]), size=size).tolist()
            batches.used.update(chosen)
            yield torch.stack([_loss(head, _examples(context, field)) for field in chosen]).mean()

    return local_round(context, request, start, head, losses, personal={})
