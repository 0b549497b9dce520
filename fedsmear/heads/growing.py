"""Growing trees side by side, a level at a time, from summed histograms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedsmear.configs.heads import HeadSettings
from fedsmear.heads.forest import Forest
from fedsmear.heads.kind import HeadKind, Needs, Sums
from fedsmear.heads.splits import Rule, Split, best_split

CELLS_A_QUESTION = 4_000_000


class TreeKind(HeadKind):
    """A head that is made of trees. It searches their depth."""

    differs, searched = "Splits lie on shared bin edges.", "depth"
    boosted = False  # whether its trees are grown one round after another
    resampled = False  # whether each tree resamples the rows, and each node draws its inputs
    gradient_channels = 0  # gradients, hessians and perhaps rows. With none, each class's weight and then rows

    def needs(self, settings: HeadSettings, classes: int) -> Needs:
        depths = [int(depth) for depth in settings.grid_of(self.name)]
        boosting = sum(settings.rounds * 2 ** (depth - 1) + 1 for depth in depths)  # siblings come from their parents
        nodes = boosting if self.boosted else 2 ** max(depths) - 1
        return {"fine_counts": 1, "bin": 1, "histograms": self.trees(settings, classes) * nodes}

    def difference(self, settings: HeadSettings, width: int) -> str:
        rounds = self.rounds_at_once(settings, width)
        return self.differs + f" {rounds} rounds grow at once, each on its own share of the features." * (rounds > 1)

    def trees(self, settings: HeadSettings, classes: int) -> int:
        """How many trees make up a round, or the whole forest."""
        return 1

    def rounds_at_once(self, settings: HeadSettings, width: int) -> int:
        """How many rounds grow side by side. If several, each has a share of the inputs to itself."""
        return 1

    def row_weights(self, weights: np.ndarray, labels: np.ndarray, margins: np.ndarray, shift: float) -> np.ndarray:
        """What each row adds to a histogram: (the round's trees or 1 for all, gradient channels or 2, rows)."""
        return np.array([[weights, np.ones(len(labels))]])


@dataclass
class Node:
    """A leaf of a tree that is growing."""

    tree: int
    number: int
    columns: Sequence[int] = ()  # the inputs that it may split on; else all
    sums: np.ndarray = field(default_factory=lambda: np.empty(0))
    histogram: np.ndarray | None = None


class Grower:
    """Adds a round of trees to a forest, or one round for each of `shares`, on just the inputs in that share.

    `outputs` says, for each tree of a round, which of the classes' scores its leaves hold.
    """

    def __init__(
        self,
        sums: Sums,
        kind: TreeKind,
        rule: Rule,
        forest: Forest,
        outputs: Sequence[int | slice],
        shift: float = 0,
        shares: Sequence[Sequence[int]] = (),
    ) -> None:
        self._sums, self._kind, self._rule, self._outputs, self._edges = sums, kind, rule, outputs, sums.edges()
        self._finished, self._shift, self._shares = len(forest.roots), shift, shares
        self._rng = sums.stream(kind.name) if kind.resampled else None
        # The inputs that a node may split on.
        self._width = math.isqrt(sums.width) if kind.resampled else len(shares[0]) if shares else sums.width
        trees = len(outputs) * max(1, len(shares))
        self.forest = forest.with_leaves(trees, as_roots=True)
        self._open = [self._node(self._finished + tree, len(forest.left) + tree) for tree in range(trees)]
        self._pairs: list[tuple[np.ndarray, Node, Node]] = []  # a parent's histogram, its smaller and its larger child
        self.leaves = {node.number: node for node in self._open}
        self.validation_loss = math.inf  # of the trees that were there before

    def grow(self, depth: int) -> Forest:
        """Grows the trees by `depth` more levels."""
        for _ in range(depth):
            self._split_all([(node, self._best_split(node)) for node in self._with_histograms()])
        return self.forest

    def _node(self, tree: int, number: int) -> Node:
        if self._rng:
            return Node(tree, number, self._rng.choice(self._sums.width, self._width, replace=False).tolist())
        return Node(tree, number, self._shares[(tree - self._finished) // len(self._outputs)] if self._shares else ())

    def _with_histograms(self) -> Iterator[Node]:
        """The open nodes, with their histograms. Where the parent's was kept, only the smaller child is asked for."""
        yield from self._ask(self._open + [smaller for _, smaller, _ in self._pairs])
        for parent, smaller, larger in self._pairs:
            larger.histogram = parent - smaller.histogram
            yield larger

    def _ask(self, nodes: list[Node]) -> Iterator[Node]:
        at_once = max(1, CELLS_A_QUESTION // (self._width * self._sums.settings.bins * (len(self._sums.images) + 1)))
        for start in range(0, len(nodes), at_once):
            some = nodes[start : start + at_once]
            places = [(node.tree, node.number) for node in some]
            inputs = {"columns": [node.columns for node in some]} if self._rng else {"shares": self._shares}
            histograms, self.validation_loss = self._sums.histograms(
                self._kind.name, self.forest, finished=self._finished, nodes=places, shift=self._shift, **inputs
            )
            for node, histogram in zip(some, histograms, strict=True):
                node.histogram = histogram
                yield node

    def _best_split(self, node: Node) -> Split | None:
        histogram = node.histogram
        assert histogram is not None
        if not self._kind.boosted:  # such trees are deep, and all their histograms would not fit in memory
            node.histogram = None
        if not node.sums.size:
            self._fill(node, histogram[:, 0].sum(axis=1))
        return best_split(histogram, self._rule) if self._rule.may_split(node.sums) else None

    def _fill(self, node: Node, sums: np.ndarray) -> None:
        node.sums = sums
        output = self._outputs[(node.tree - self._finished) % len(self._outputs)]
        self.forest.value[node.number, output] = self._rule.value(sums)
        self.forest.cover[node.number] = self._rule.size(sums)

    def _split_all(self, decisions: list[tuple[Node, Split | None]]) -> None:
        splits = sorted(((node, split) for node, split in decisions if split), key=lambda pair: pair[0].number)
        first = len(self.forest.left)
        forest = self.forest = self.forest.with_leaves(2 * len(splits))
        self._open, self._pairs = [], []
        for place, (node, split) in enumerate(splits):
            feature = node.columns[split.column] if node.columns else split.column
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
