"""Trees, as flat arrays. A row's scores are the base plus the values of the leaves that it reaches."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax
from torch import Tensor

from fedsmear.heads.model import Model, precise, shares, tensor

LEAF = -1
DEEPEST = 20
TREES_AT_ONCE = 128  # bounds the memory of a forward pass
BY_NODE = ("feature", "threshold", "left", "value", "gain", "cover")
LEAST_VOTE = 1e-3  # a pure leaf is not proof


@dataclass(frozen=True)
class Forest(Model):
    """Trees whose summed leaves are the classes' margins."""

    base: np.ndarray  # (classes)
    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # rows below it go left
    left: np.ndarray  # the right child comes next
    value: np.ndarray  # (nodes, classes), for inner nodes too
    gain: np.ndarray
    cover: np.ndarray

    @classmethod
    def empty(cls, base: np.ndarray) -> Self:
        """A forest of no trees."""
        whole, real = np.empty(0, np.int32), np.empty(0, np.float32)
        return cls(base.astype(np.float32), whole, whole, real, whole, real.reshape(0, len(base)), real, real)

    def with_leaves(self, count: int, as_roots: bool = False) -> Self:
        """A copy with new nodes at its end."""
        grown = {
            name: np.concatenate([part, np.full((count, *part.shape[1:]), LEAF * (name == "left"), part.dtype)])
            for name, part in vars(self).items()
            if name in BY_NODE
        }
        new = np.arange(len(self.left), len(self.left) + count * as_roots, dtype=np.int32)
        return replace(self, roots=np.append(self.roots, new), **grown)

    def first(self, trees: int) -> Self:
        """Its first trees. Only for boosted ones, whose nodes lie round after round."""
        end = self.roots[trees] if trees < len(self.roots) else None
        return replace(self, roots=self.roots[:trees], **{name: getattr(self, name)[:end] for name in BY_NODE})

    def continues(self, earlier: "Forest") -> bool:
        """Whether it begins with all the trees of `earlier`."""
        start = self.first(len(earlier.roots))
        return all(np.array_equal(part, getattr(earlier, name)) for name, part in vars(start).items())

    def check(self, width: int, classes: int) -> None:
        """Checks the structure in full, so that no row need be tried."""
        nodes, inner = len(self.left), np.flatnonzero(self.left != LEAF)
        sound = (
            all(len(getattr(self, name)) == nodes for name in BY_NODE)
            and all(numbers.dtype == "<i4" for numbers in (self.roots, self.feature, self.left))
            and ((self.left[inner] > inner) & (self.left[inner] < nodes - 1)).all()
            and ((self.feature >= 0) & (self.feature < width)).all()
            and ((self.roots >= 0) & (self.roots < nodes)).all()
        )
        if not sound:
            raise ValueError("its trees are malformed")
        if self._depth(self.roots) > DEEPEST:  # so that a long branch cannot be used to time a lab
            raise ValueError("its trees are too deep")
        shapes = {name: array.shape[1:] for name, array in vars(self).items()} | {"base": self.base.shape}
        if shapes != dict.fromkeys(shapes, ()) | dict.fromkeys(("base", "value"), (classes,)):
            raise ValueError("it does not fit the classes")

    def _depth(self, roots: np.ndarray) -> int:
        level, depth = roots, 0
        while depth <= DEEPEST and len(children := self.left[level][self.left[level] != LEAF]):
            level, depth = np.unique([children, children + 1]), depth + 1
        return depth

    def add_trees(self, scores: Tensor, inputs: Tensor, start: int = 0) -> Tensor:
        """`scores` (rows, classes), plus the values of the leaves that the rows reach in the trees from `start` on."""
        left, feature = tensor(self.left).long(), tensor(self.feature).long()
        threshold, value = tensor(self.threshold, inputs), tensor(self.value, scores)
        for first in range(start, len(self.roots), TREES_AT_ONCE):
            roots = self.roots[first : first + TREES_AT_ONCE]
            nodes = tensor(roots).long().expand(inputs.shape[0], -1)
            for _ in range(self._depth(roots)):  # every tree takes a step at once, and a row that is at a leaf stays
                child, right = left[nodes], inputs.gather(1, feature[nodes]) >= threshold[nodes]
                nodes = nodes.where(child == LEAF, child + right.long())
            scores = scores + value[nodes].sum(1)
        return scores

    def scores(self, inputs: Tensor) -> Tensor:
        """The rows' scores (rows, classes)."""
        return self.add_trees(tensor(self.base, precise(inputs[:0])).expand(inputs.shape[0], -1), inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scores(inputs).softmax(1)

    @property
    def parameters(self) -> int:
        """A threshold for each split, and a value for each leaf."""
        return len(self.left)

    def importance(self, width: int) -> np.ndarray:
        inner = self.left != LEAF
        return np.bincount(self.feature[inner], self.gain[inner], minlength=width)


class VotingForest(Forest):
    """Trees whose leaves hold class shares rather than margins."""

    def forward(self, inputs: Tensor) -> Tensor:
        return shares(self.scores(inputs) / len(self.roots) + LEAST_VOTE)


def boosted_classes(classes: int) -> list[int]:
    """The classes that get a tree in each round. Of two, the first keeps a margin of zero."""
    return [1] if classes == 2 else list(range(classes))


def gradients(margins: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log loss's first and second derivatives by the margins, each (rows, classes)."""
    probabilities = softmax(margins, axis=1)
    return probabilities - np.eye(margins.shape[1])[labels], probabilities * (1 - probabilities)
