"""A lab's part in growing trees. Each row's weight is a whole number, so the sums are exact."""

from itertools import groupby

import numpy as np
from scipy.special import log_softmax

# scikit-learn has no public name for its compiled histogram loop, so its version is pinned.
from sklearn.ensemble._hist_gradient_boosting.histogram import HistogramBuilder

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.heads.forest import LEAF, Forest, boosted_classes, gradients
from fedsmear.heads.scaler import on_grid
from fedsmear.tasks.classification.head_requests import Histograms


@handles(Histograms)
def histograms(context: LabContext, request: Histograms, attached: Arrays) -> Arrays:
    forest, labels, field = (
        Forest(**attached),
        context.splits["train"].labels,
        request.layout(context.plan)["histograms"],
    )
    inputs, binned = context.rows("inputs", request.member), context.rows("bins", request.member, order="F")
    margins = _margins(context, request.member, forest.first(request.finished))
    sums = np.zeros(field.shape, field.dtype)
    for tree, places in groupby(range(len(request.nodes)), lambda place: request.nodes[place][0]):
        first, second = (
            np.rint(weights / request.step).astype(np.float32)
            for weights in _row_weights(context, request, margins["train"], tree)
        )
        builder = HistogramBuilder(binned, context.plan.settings.heads.bins, first, second, False, 1)
        leaves = _leaves(context, forest, inputs, forest.roots[tree])
        for place in places:
            rows = np.flatnonzero(leaves == request.nodes[place][1]).astype(np.uint32)
            columns = np.array(request.columns[place], np.uint32) if request.columns else None
            if request.by_gradient and len(rows):
                table = _table(builder, rows, columns)
                sums[place, 0], sums[place, 1] = table["sum_gradients"], table["sum_hessians"]
                if request.head == "gradient_boosting":
                    sums[place, 2] = table["count"] / request.step
            for label in () if request.by_gradient else np.unique(labels[rows]):
                table = _table(builder, rows[labels[rows] == label], columns)
                sums[place, label] = table["sum_gradients"]
                sums[place, -1] += table["sum_hessians"].astype(field.dtype)
    if not request.by_gradient:
        return {"histograms": sums}
    truth = context.splits["validation"].labels
    losses = -log_softmax(margins["validation"] + request.offsets, axis=1)[np.arange(len(truth)), truth]
    return {"histograms": sums, "validation_loss": np.array(on_grid(losses).sum())}


def _leaves(context: LabContext, forest: Forest, inputs: np.ndarray, root: int) -> np.ndarray:
    """Each row's leaf. Rows of a class that a split would leave below the floor follow the rest of their class.

    Merely withholding a small node would not do: it is its parent less its sibling.
    """
    if not context.floor:
        return forest.leaves(inputs, root)
    images, classes = context.splits["train"], len(context.plan.classes)
    nodes, moving = np.full(len(inputs), root), np.arange(len(inputs))
    while len(moving := moving[forest.left[nodes[moving]] != LEAF]):
        at = nodes[moving]
        right = inputs[moving, forest.feature[at]] >= forest.threshold[at]
        _, group = np.unique(at * classes + images.labels[moving], return_inverse=True)
        too_small = np.bincount(group, ~context.floor.large_groups(2 * group + right, images.patients[moving])) > 0
        mostly_right = 2 * np.bincount(group, right) > np.bincount(group)
        nodes[moving] = forest.left[at] + np.where(too_small[group], mostly_right[group], right)
    return nodes


def _table(builder: HistogramBuilder, rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    table = np.asarray(builder.compute_histograms_brute(rows, columns))
    return table if columns is None else table[columns]


def _row_weights(
    context: LabContext, request: Histograms, margins: np.ndarray, tree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gradients and hessians or, for a tree that splits by class, weights and whether the row counts."""
    labels, classes = context.splits["train"].labels, len(context.plan.classes)
    weights = np.array(request.class_weights)[labels]
    if request.by_gradient:
        output = boosted_classes(classes)[tree - request.finished]
        first, second = (part[:, output] * weights for part in gradients(margins, labels))
        return first, second * (2 if request.head == "xgboost" and classes > 2 else 1)  # as XGBoost's softmax does
    if request.head == "adaboost":
        return weights * np.exp(request.shift - margins[np.arange(len(labels)), labels]), np.ones(len(labels))
    if request.head == "random_forest":
        draws = context.secret_stream(f"forest {tree}").poisson(1, len(labels))
        return weights * draws, np.minimum(draws, 1)
    return weights, np.ones(len(labels))


def _margins(context: LabContext, member: int, finished: Forest) -> dict[str, np.ndarray]:
    """Only the trees that are new since the last question are run."""
    earlier, margins = context.memory(member).get("margins", (None, {}))
    if earlier is None or not finished.continues(earlier):
        earlier, margins = finished.first(0), {}
    margins = {
        split: finished.scores(context.rows("inputs", member, split), margins.get(split), len(earlier.roots))
        for split in ("train", "validation")
    }
    context.memory(member)["margins"] = (finished, margins)
    return margins
