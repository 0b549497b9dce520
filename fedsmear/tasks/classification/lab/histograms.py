"""A lab's part in growing trees. Each row's weight is a whole number, so the sums are exact."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.special import log_softmax
from torch import Tensor

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.heads.bins import weighted_histograms
from fedsmear.heads.forest import LEAF, Forest
from fedsmear.heads.model import tensor
from fedsmear.heads.scaler import on_grid
from fedsmear.tasks.classification.head_requests import Histograms


@dataclass(frozen=True)
class Boosted:
    """What the finished trees make of a lab's rows. It holds for every level of the trees that grow next."""

    finished: Forest
    terms: tuple[object, ...]  # the request's fields on which the weights and the loss depend
    margins: dict[str, Tensor]  # by split
    weights: np.ndarray  # see `TreeKind.row_weights`
    validation_loss: np.ndarray


@handles(Histograms)
def histograms(context: LabContext, request: Histograms, attached: Arrays) -> Arrays:
    """The histograms of the nodes asked for and, in gradient boosting, the finished trees' validation loss."""
    kind, forest, labels = request.head_kind, Forest(**attached), context.splits["train"].labels
    inputs, binned = _inputs(context, request.member), context.rows("bins", request.member, order="F").T
    boosted = _boosted(context, request, forest.first(request.finished))
    field = request.layout(context.plan)["histograms"]
    sums, classes, bins = np.zeros(field.shape, field.dtype), len(context.plan.classes), field.shape[-1]
    for tree, places in groupby(range(len(request.nodes)), lambda place: request.nodes[place][0]):
        weights = boosted.weights[(tree - request.finished) % len(boosted.weights)]
        if kind.resampled:
            draws = context.secret_stream(f"forest {tree}").poisson(1, len(labels))
            weights = weights * [draws, np.minimum(draws, 1)]
        weights = np.rint(weights / request.step).astype(np.float32)
        leaves = _leaves(context, forest, inputs, forest.roots[tree])
        if kind.gradient_channels:
            together, share = list(places), request.share_of(tree, context.plan)
            nodes = [request.nodes[place][1] for place in together]
            sums[together] = _by_node(binned[list(share)] if share else binned, weights, bins, leaves, nodes)
            continue
        for place in places:  # each class gets bins of its own
            rows = np.flatnonzero(leaves == request.nodes[place][1])
            own = _of_rows(binned[list(request.columns[place])] if request.columns else binned, rows)
            table = weighted_histograms(own, weights[:, rows], classes * bins, bins * labels[rows])
            by_class, counts = table.reshape(2, -1, classes, bins).swapaxes(1, 2)
            sums[place, :-1], sums[place, -1] = by_class, counts.sum(axis=0)
    return {"histograms": sums} | ({"validation_loss": boosted.validation_loss} if kind.gradient_channels else {})


def _by_node(binned: np.ndarray, weights: np.ndarray, bins: int, leaves: np.ndarray, nodes: list[int]) -> np.ndarray:
    """Histograms (nodes, channels, inputs, bins) in one pass over the rows, since each node gets bins of its own."""
    rows, node = np.nonzero(leaves[:, None] == nodes)
    offsets = bins * node if len(nodes) > 1 else None
    table = weighted_histograms(_of_rows(binned, rows), weights[:, rows], len(nodes) * bins, offsets)
    return np.moveaxis(table.reshape(len(weights), len(binned), len(nodes), bins), 2, 0)


def _of_rows(binned: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return binned if len(rows) == binned.shape[1] else binned.take(rows, axis=1)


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


def _inputs(context: LabContext, member: int) -> np.ndarray:
    """The training inputs (rows, width), stored column by column, since a split reads one input of many rows."""
    rows, memory = context.rows("inputs", member), context.memory(member)
    if "columns" not in memory:
        memory["columns"] = np.asfortranarray(rows)
    return memory["columns"]


def _boosted(context: LabContext, request: Histograms, finished: Forest) -> Boosted:
    """Only the trees that are new since the last request are run."""
    inputs = {split: tensor(context.rows("inputs", request.member, split)) for split in ("train", "validation")}
    memory, terms = context.memory(request.member), (request.head, request.class_weights, request.shift, request.prior)
    earlier: Boosted | None = memory.get("boosted")
    if earlier is None or not finished.continues(earlier.finished):
        margins = {split: finished.scores(rows) for split, rows in inputs.items()}
    elif (done := len(earlier.finished.roots)) == len(finished.roots) and terms == earlier.terms:
        return earlier
    else:
        margins = {split: finished.add_trees(earlier.margins[split], rows, done) for split, rows in inputs.items()}
    labels, truth = (context.splits[split].labels for split in inputs)
    by_class = np.array(request.class_weights)[labels]
    weights = request.head_kind.row_weights(by_class, labels, margins["train"].numpy(), request.shift)
    losses = -log_softmax(margins["validation"].numpy() + request.offsets, axis=1)[np.arange(len(truth)), truth]
    memory["boosted"] = boosted = Boosted(finished, terms, margins, weights, np.array(on_grid(losses).sum()))
    return boosted
