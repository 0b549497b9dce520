"""What each unit adds to the sums from which private heads learn."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array

from fedsmear.client.lab import Work
from fedsmear.client.tasks.noised_gradients import balanced, head_query
from fedsmear.heads.fitted import under
from fedsmear.heads.forest import Forest, boosted_classes, gradients
from fedsmear.heads.scaler import to_unit_length
from fedsmear.privacy.mechanism import Query, Vectors
from fedsmear.protocol import noised_heads
from fedsmear.protocol.fixed_point import Arrays

UNITS_AT_ONCE = 512


def _balanced_means(work: Work, rows_of: Callable[[np.ndarray], np.ndarray], clip: float) -> Query:
    """`rows_of` gives a vector for each of some training images."""
    units = work.units("train")
    count, weights = int(units.max(initial=-1)) + 1, balanced(units, work.splits["train"].labels)
    averaging = csr_array((weights, (units, np.arange(len(units)))), shape=(count, len(units)))

    def per_unit(sampled: np.ndarray) -> Iterator[Vectors]:
        for start in range(0, len(sampled), UNITS_AT_ONCE):
            chosen = averaging[sampled[start : start + UNITS_AT_ONCE]]
            yield Vectors(chosen[:, chosen.indices] @ rows_of(chosen.indices))

    return Query(count, per_unit, clip)


def _in_slot(slots: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    placed = np.zeros((len(rows), count, rows.shape[1]))
    placed[np.arange(len(rows)), slots] = rows
    return placed.reshape(len(rows), count * rows.shape[1])


def moments(work: Work, request: noised_heads.Moments, attached: Arrays) -> Query:
    features, labels = work.rows("features", request.member), work.splits["train"].labels

    def rows_of(images: np.ndarray) -> np.ndarray:
        unit = to_unit_length(features[images].astype(np.float64))
        rows = np.column_stack([np.ones(len(unit)), unit, unit**2]) * request.scale(work.plan)
        return _in_slot(labels[images], len(work.plan.classes), rows)

    return _balanced_means(work, rows_of, clip=1)


def logistic_gradient(work: Work, request: noised_heads.LogisticGradient, attached: Arrays) -> Query:
    inputs, labels = work.rows("inputs", request.member), work.splits["train"].labels
    return head_query(attached["head"], inputs, labels, work.units("train"), work.plan.settings.privacy.clip)


def leaf_sums(work: Work, request: noised_heads.LeafSums, attached: Arrays) -> Query:
    inputs, labels = work.rows("inputs", request.member), work.splits["train"].labels
    forest, outputs = Forest(**under("forest/", attached)), boosted_classes(len(work.plan.classes))

    def rows_of(images: np.ndarray) -> np.ndarray:
        nodes, leaves = np.zeros(len(images), dtype=int), 2**noised_heads.DEPTH
        for _ in range(noised_heads.DEPTH):
            nodes = 2 * nodes + 1 + (inputs[images, attached["features"][nodes]] >= attached["thresholds"][nodes])
        first, second = gradients(forest.scores(inputs[images]), labels[images])
        rows = np.hstack([first[:, outputs], noised_heads.HESSIAN_WEIGHT * second[:, outputs]])
        return _in_slot(nodes - (leaves - 1), leaves, rows)

    return _balanced_means(work, rows_of, noised_heads.LEAF_CLIP)
