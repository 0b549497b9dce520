"""Growing trees side by side, a level at a time, from summed histograms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsmear.arrays import shapes_of
from fedsmear.heads.forest import Forest
from fedsmear.heads.splits import Rule, Split, best_split
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.head_requests import Histograms

CELLS_A_QUESTION = 4_000_000


@dataclass
class Node:
    tree: int
    number: int
    columns: np.ndarray | None = None
    sums: np.ndarray = field(default_factory=lambda: np.empty(0))
    histogram: np.ndarray | None = None


class Grower:
    """Adds trees to a forest. `outputs` says, for each, which of the classes' scores its leaves hold."""

    def __init__(
        self, fitting: Fitting, head: Any, rule: Rule, forest: Forest, outputs: Sequence[int | slice], shift: float = 0
    ) -> None:
        self._fitting, self._rule, self._outputs, self._edges = fitting, rule, outputs, fitting.edges
        self._request = Histograms(
            member=fitting.member,
            head=head,
            shapes={},
            finished=len(forest.roots),
            nodes=(),
            class_weights=fitting.class_weights.tolist(),
            shift=shift,
            prior=fitting.balance.prior,
        )
        self._rng = fitting.stream(head) if head == "random_forest" else None
        self.forest = forest.with_leaves(len(outputs), as_roots=True)
        self._open = [self._node(len(forest.roots) + tree, len(forest.left) + tree) for tree in range(len(outputs))]
        self._pairs: list[
            tuple[np.ndarray, Node, Node]
        ] = []  # the parent's histogram, the smaller child and the larger
        self.leaves = {node.number: node for node in self._open}
        self.validation_loss = math.inf  # of the trees that were there before

    def grow(self, depth: int) -> Forest:
        for _ in range(depth):
            self._split_all([(node, self._best_split(node)) for node in self._with_histograms()])
        return self.forest

    def _node(self, tree: int, number: int) -> Node:
        width = self._fitting.width
        return Node(tree, number, self._rng.choice(width, math.isqrt(width), replace=False) if self._rng else None)

    def _with_histograms(self) -> Iterator[Node]:
        """Where the parent's histogram was kept, only the smaller child is asked for."""
        yield from self._ask(self._open + [smaller for _, smaller, _ in self._pairs])
        for parent, smaller, larger in self._pairs:
            larger.histogram = parent - smaller.histogram
            yield larger

    def _ask(self, nodes: list[Node]) -> Iterator[Node]:
        fitting, arrays = self._fitting, vars(self.forest)
        width = math.isqrt(fitting.width) if self._rng else fitting.width
        at_once = max(1, CELLS_A_QUESTION // (width * fitting.settings.bins * (len(fitting.images) + 1)))
        for start in range(0, len(nodes), at_once):
            some = nodes[start : start + at_once]
            asked = {
                "shapes": shapes_of(arrays),
                "nodes": tuple((node.tree, node.number) for node in some),
                "columns": tuple(tuple(node.columns.tolist()) for node in some if node.columns is not None),
            }
            answer = fitting.federation.aggregate(self._request.model_copy(update=asked), arrays)
            self.validation_loss = float(answer.get("validation_loss", math.inf))
            answer["histograms"] *= self._request.step
            for node, histogram in zip(some, answer["histograms"], strict=True):
                node.histogram = histogram
                yield node

    def _best_split(self, node: Node) -> Split | None:
        histogram = node.histogram
        assert histogram is not None
        if not self._request.boosted:  # such trees are deep, and all their histograms would not fit in memory
            node.histogram = None
        if not node.sums.size:
            self._fill(node, histogram[:, 0].sum(axis=1))
        return best_split(histogram, self._rule) if self._rule.may_split(node.sums) else None

    def _fill(self, node: Node, sums: np.ndarray) -> None:
        node.sums = sums
        self.forest.value[node.number, self._outputs[node.tree - self._request.finished]] = self._rule.value(sums)
        self.forest.cover[node.number] = self._rule.size(sums)

    def _split_all(self, decisions: list[tuple[Node, Split | None]]) -> None:
        splits = sorted(((node, split) for node, split in decisions if split), key=lambda pair: pair[0].number)
        first = len(self.forest.left)
        forest = self.forest = self.forest.with_leaves(2 * len(splits))
        self._open, self._pairs = [], []
        for place, (node, split) in enumerate(splits):
            feature = split.column if node.columns is None else node.columns[split.column]
            forest.feature[node.number], forest.threshold[node.number] = feature, self._edges[feature, split.edge]
            forest.left[node.number], forest.gain[node.number] = first + 2 * place, split.gain
            children = [self._node(node.tree, first + 2 * place + side) for side in range(2)]
            del self.leaves[node.number]
            for child, sums in zip(children, split.sides, strict=True):
                self._fill(child, sums)
                self.leaves[child.number] = child
            smaller, larger = sorted(children, key=lambda child: float(self._rule.size(child.sums)))
            wanted = [child for child in children if self._rule.may_split(child.sums)]
            if wanted and node.histogram is not None:
                self._pairs.append((node.histogram, smaller, larger))
            else:
                self._open += wanted
