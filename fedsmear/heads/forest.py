"""Trees, as flat arrays. A row's scores are the base plus the values of the leaves that it reaches."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from fedsmear.configs.heads import DEEPEST

LEAF = -1
BY_NODE = ("feature", "threshold", "left", "value", "gain", "cover")
LEAST_VOTE = 1e-3  # a pure leaf is not proof


@dataclass(frozen=True)
class Forest:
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
        """For boosted trees, whose nodes lie round after round."""
        end = self.roots[trees] if trees < len(self.roots) else None
        return replace(self, roots=self.roots[:trees], **{name: getattr(self, name)[:end] for name in BY_NODE})

    def continues(self, earlier: "Forest") -> bool:
        start = self.first(len(earlier.roots))
        return all(np.array_equal(part, getattr(earlier, name)) for name, part in vars(start).items())

    def check(self, width: int) -> None:
        nodes, inner = len(self.left), np.flatnonzero(self.left != LEAF)
        sound = (
            all(len(getattr(self, name)) == nodes for name in BY_NODE)
            and ((self.left[inner] > inner) & (self.left[inner] < nodes - 1)).all()
            and ((self.feature >= 0) & (self.feature < width)).all()
            and ((self.roots >= 0) & (self.roots < nodes)).all()
        )
        if not sound:
            raise ValueError("its trees are malformed")
        level = self.roots
        for _ in range(DEEPEST + 1):  # a long branch would make a lab's time show whether an image goes down it
            children = self.left[level][self.left[level] != LEAF]
            level = np.unique([children, children + 1])
        if len(level):
            raise ValueError("its trees are too deep")

    def leaves(self, inputs: np.ndarray, root: int) -> np.ndarray:
        nodes, moving = np.full(len(inputs), root), np.arange(len(inputs))
        while len(moving := moving[self.left[nodes[moving]] != LEAF]):
            at = nodes[moving]
            nodes[moving] = self.left[at] + (inputs[moving, self.feature[at]] >= self.threshold[at])
        return nodes

    def scores(self, inputs: np.ndarray, known: np.ndarray | None = None, trees_known: int = 0) -> np.ndarray:
        """`known` are the scores of the first trees."""
        total = np.tile(self.base.astype(np.float64), (len(inputs), 1)) if known is None else known.copy()
        for root in self.roots[trees_known:]:
            total += self.value[self.leaves(inputs, root)]
        return total

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        return softmax(self.scores(inputs), axis=1)

    @property
    def parameters(self) -> int:
        """A threshold for each split, and a value for each leaf."""
        return len(self.left)

    def importance(self, width: int) -> np.ndarray:
        inner = self.left != LEAF
        return np.bincount(self.feature[inner], self.gain[inner], minlength=width)


class VotingForest(Forest):
    """Its leaves hold class shares rather than margins."""

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        votes = self.scores(inputs) / len(self.roots) + LEAST_VOTE
        return votes / votes.sum(axis=1, keepdims=True)


def boosted_classes(classes: int) -> list[int]:
    """The classes that get a tree in each round. Of two, the first keeps a margin of zero."""
    return [1] if classes == 2 else list(range(classes))


def gradients(margins: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the log loss, by margin: the first and the second."""
    probabilities = softmax(margins, axis=1)
    return probabilities - np.eye(margins.shape[1])[labels], probabilities * (1 - probabilities)
