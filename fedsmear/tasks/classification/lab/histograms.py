"""A lab's part in growing trees. Each row's weight is a whole number, so the sums are exact."""

from itertools import groupby

import numpy as np
from scipy.special import log_softmax

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.heads.bins import weighted_histograms
from fedsmear.heads.forest import LEAF, Forest
from fedsmear.heads.model import tensor
from fedsmear.heads.scaler import on_grid
from fedsmear.tasks.classification.head_requests import Histograms


@handles(Histograms)
def histograms(context: LabContext, request: Histograms, attached: Arrays) -> Arrays:
    """The histograms of the nodes asked for and, in gradient boosting, the finished trees' validation loss."""
    kind, forest, labels = request.head_kind, Forest(**attached), context.splits["train"].labels
    inputs, binned = context.rows("inputs", request.member), context.rows("bins", request.member, order="F").T
    margins = _margins(context, request.member, forest.first(request.finished))
    by_tree = kind.row_weights(np.array(request.class_weights)[labels], labels, margins["train"], request.shift)
    field = request.layout(context.plan)["histograms"]
    sums, classes, bins = np.zeros(field.shape, field.dtype), len(context.plan.classes), field.shape[-1]
    for tree, places in groupby(range(len(request.nodes)), lambda place: request.nodes[place][0]):
        weights = by_tree[(tree - request.finished) % len(by_tree)]
        if kind.resampled:
            draws = context.secret_stream(f"forest {tree}").poisson(1, len(labels))
            weights = weights * [draws, np.minimum(draws, 1)]
        weights = np.rint(weights / request.step).astype(np.float32)
        leaves = _leaves(context, forest, inputs, forest.roots[tree])
        for place in places:
            rows = np.flatnonzero(leaves == request.nodes[place][1])
            own = binned[list(request.columns[place])] if request.columns else binned
            own = own if len(rows) == len(labels) else own.take(rows, axis=1)
            if kind.gradient_channels:
                sums[place] = weighted_histograms(own, weights[:, rows], bins)
            else:  # each class gets bins of its own
                table = weighted_histograms(own, weights[:, rows], classes * bins, bins * labels[rows])
                by_class, counts = table.reshape(2, -1, classes, bins).swapaxes(1, 2)
                sums[place, :-1], sums[place, -1] = by_class, counts.sum(axis=0)
    if not kind.gradient_channels:
        return {"histograms": sums}
    truth = context.splits["validation"].labels
    losses = -log_softmax(margins["validation"] + request.offsets, axis=1)[np.arange(len(truth)), truth]
    return {"histograms": sums, "validation_loss": np.array(on_grid(losses).sum())}


def _leaves(context: LabContext, forest: Forest, inputs: np.ndarray, root: int) -> np.ndarray:
    """Each row's leaf. Rows of a class that a split would leave below the floor follow the rest of their class.

    Merely withholding a small node would not do: it is its parent less its sibling.
    """
    images, classes = context.splits["train"], len(context.plan.classes)
    nodes, moving = np.full(len(inputs), root), np.arange(len(inputs))
    while len(moving := moving[forest.left[nodes[moving]] != LEAF]):
        at = nodes[moving]
        right = inputs[moving, forest.feature[at]] >= forest.threshold[at]
        if context.floor:
            _, group = np.unique(at * classes + images.labels[moving], return_inverse=True)
            too_small = np.bincount(group, ~context.floor.large_groups(2 * group + right, images.patients[moving])) > 0
            mostly_right = 2 * np.bincount(group, right) > np.bincount(group)
            right = np.where(too_small[group], mostly_right[group], right)
        nodes[moving] = forest.left[at] + right
    return nodes


def _margins(context: LabContext, member: int, finished: Forest) -> dict[str, np.ndarray]:
    """The finished trees' scores, by split. Only the trees that are new since the last request are run."""
    inputs = {split: tensor(context.rows("inputs", member, split)) for split in ("train", "validation")}
    earlier, margins = context.memory(member).get("margins", (None, {}))
    if earlier is None or not finished.continues(earlier):
        margins = {split: finished.scores(rows) for split, rows in inputs.items()}
    else:
        margins = {split: finished.add_trees(margins[split], inputs[split], len(earlier.roots)) for split in inputs}
    context.memory(member)["margins"] = (finished, margins)
    return {split: scores.numpy() for split, scores in margins.items()}
