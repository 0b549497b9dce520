"""Counts under differential privacy. A task only says what each unit adds; the gate does the rest.

A patient adds the mean over their images, so each patient counts once however many images they have.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from fedsmear.client.lab import Work
from fedsmear.client.tasks.score import calibrated_probabilities, kept_probabilities, probabilities_of
from fedsmear.fusion.histograms import bin_of, scored_classes
from fedsmear.fusion.threshold import decide
from fedsmear.models.members import Backbone
from fedsmear.privacy.mechanism import Query, Vectors
from fedsmear.protocol import noised
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS


def unit_means(units: np.ndarray, values: np.ndarray, clip: float = 1.0, weights: np.ndarray | None = None) -> Query:
    """`values` has a row for each image, and `units` numbers each image's unit from 0."""
    count = units.max(initial=-1) + 1
    weights = 1 / np.bincount(units)[units] if weights is None else weights
    averaging = csr_array((weights, (units, np.arange(len(units)))), shape=(count, len(units)))

    def per_unit(sampled: np.ndarray) -> Iterator[Vectors]:
        yield Vectors(averaging[sampled] @ values)

    return Query(int(count), per_unit, clip)


def _one_hot(cells: np.ndarray, size: int) -> np.ndarray:
    return (cells[:, None] == np.arange(size)).astype(np.float64)


def census(work: Work, request: noised.Census, attached: Arrays) -> Query:
    classes = len(work.plan.classes)
    units = np.concatenate([work.units(split) * len(SPLITS) + index for index, split in enumerate(SPLITS)])
    cells = np.concatenate([index * classes + work.splits[split].labels for index, split in enumerate(SPLITS)])
    return unit_means(np.unique(units, return_inverse=True)[1], _one_hot(cells, len(SPLITS) * classes))


def accuracy(work: Work, request: noised.Accuracy, weights: Arrays) -> Query:
    backbone = Backbone("", work.network(request.member, weights), tta=work.plan.settings.fusion.tta)
    decided = probabilities_of(work, [backbone], "validation")[:, 0].argmax(axis=1)
    return unit_means(work.units("validation"), _one_hot(decided == work.splits["validation"].labels, 2))


def reliability(work: Work, request: noised.Reliability, attached: Arrays) -> Query:
    labels = work.splits["validation"].labels
    members = kept_probabilities(work, "validation").swapaxes(0, 1)
    cells = [(each.argmax(axis=1) == labels) * noised.BINS + bin_of(each.max(axis=1), noised.BINS) for each in members]
    rows = np.hstack([_one_hot(cell, 2 * noised.BINS) for cell in cells])
    return unit_means(work.units("validation"), rows / np.sqrt(len(members)))


def blends(work: Work, request: noised.Blends, attached: Arrays) -> Query:
    members = calibrated_probabilities(work, "validation", request.temperatures)
    labels, grid = work.splits["validation"].labels[:, None], noised.blend_grid(work.plan)
    right = (grid @ members).argmax(axis=2) == labels
    right_when_equal = members.mean(axis=1, keepdims=True).argmax(axis=2) == labels
    return unit_means(work.units("validation"), (right.astype(float) - right_when_equal) / np.sqrt(len(grid)))


def positives(work: Work, request: noised.Positives, attached: Arrays) -> Query:
    scores = np.array(request.weights) @ calibrated_probabilities(work, "validation", request.temperatures)
    diseased = work.splits["validation"].labels == work.plan.positive
    rows = _one_hot(bin_of(scores[:, work.plan.positive], noised.POSITIVE_BINS), noised.POSITIVE_BINS)
    return unit_means(work.units("validation"), rows * diseased[:, None])


def count_test(work: Work, request: noised.TestCounts, attached: Arrays) -> Query:
    plan, labels = work.plan, work.splits["test"].labels
    classes, members = len(plan.classes), calibrated_probabilities(work, "test", request.temperatures)
    rows = []
    for model in request.models:
        scores = np.array(model.weights) @ members
        parts = [_one_hot(labels * classes + decide(scores, plan.positive, model.threshold), classes**2)]
        for index in scored_classes(classes, plan.positive):
            parts.append(
                _one_hot((labels == index) * noised.BINS + bin_of(scores[:, index], noised.BINS), 2 * noised.BINS)
            )
        rows.append(np.hstack(parts) * request.scale(plan))
    return unit_means(work.units("test"), np.hstack(rows))
