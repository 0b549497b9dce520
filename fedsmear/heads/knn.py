"""Nearest neighbours over prototypes, each the mean of several patients' like images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedsmear.configs.heads import HeadSettings
from fedsmear.heads.kind import HeadKind, Needs, Sums
from fedsmear.heads.model import Model, precise, shares, tensor

LEAST_VOTE = 0.01
MOST_CELLS = 1024  # of one class


@dataclass(frozen=True)
class Prototypes(Model):
    """The nearest prototypes vote, each by the inverse of its distance."""

    centres: np.ndarray  # (prototypes, inputs)
    votes: np.ndarray  # (prototypes, classes)
    neighbours: np.ndarray  # (1)

    def check(self, width: int, classes: int) -> None:
        if len(self.votes) != len(self.centres):
            raise ValueError("its prototypes are malformed")
        super().check(width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = precise(inputs)
        if not len(self.centres):
            return (0 * rows[:, :1] + rows.new_zeros(self.votes.shape[1])).softmax(1)
        centres = tensor(self.centres, rows)
        squares = rows.square().sum(1, keepdim=True) - 2 * rows @ centres.T + centres.square().sum(1)
        least, nearest = squares.topk(min(int(self.neighbours[0]), len(centres)), dim=1, largest=False)
        closeness = shares(least.clamp(min=1e-12).rsqrt())
        return shares((tensor(self.votes, rows)[nearest] * closeness[..., None]).sum(1) + LEAST_VOTE)

    @property
    def parameters(self) -> int:
        return self.centres.size

    def never_predicts(self) -> list[int]:
        return np.flatnonzero(~self.votes.any(axis=0)).tolist()


class NearestNeighbours(HeadKind):
    """kNN. Its sums are asked for once: k-means would ask again, and two sums that differ by an image would show it."""

    name, title, position = "knn", "kNN", 10
    differs = "Its neighbours are means over several patients each, never single images."
    model, searched, grid, most = Prototypes, "k", (1, 3, 7, 15), 10_000

    def needs(self, settings: HeadSettings, classes: int) -> Needs:
        # Each time that the patients are counted, half of the small cells go.
        return {"class_moments": 1, "cell_patients": MOST_CELLS.bit_length() + 2, "cell_sums": 1}

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Model]:
        cells = _cells_of_several_patients(sums)
        centres, classes = np.empty((0, sums.width)), cells["classes"]
        if len(classes):
            total = sums.cell_sums(cells)
            enough = total["patients"] >= sums.settings.prototype_patients  # one may have withdrawn since the count
            centres, classes = total["sums"][enough] / total["patients"][enough, None], classes[enough]
        votes = np.diag(sums.class_weights)[classes]
        return (Prototypes(centres.astype(np.float32), votes, np.array([int(k)])) for k in grid)


def _cells_of_several_patients(sums: Sums) -> dict[str, np.ndarray]:
    """Random cells, thinned by counts alone. The images of a dropped cell go to the others of its class."""
    fewest, (means, _) = sums.settings.prototype_patients, sums.class_moments()
    classes = np.repeat(np.arange(len(means)), np.minimum(sums.images // 2, MOST_CELLS).astype(int))
    directions = sums.stream("knn").normal(size=(len(classes), sums.width))
    while len(classes):
        cells = {"means": means, "directions": directions, "classes": classes}
        patients = sums.cell_patients(cells)
        if patients.min() >= fewest:
            return cells
        kept = (patients > 0) | sums.has_real_labs
        for label in np.unique(classes):
            small = np.flatnonzero((classes == label) & kept & (patients < fewest))
            kept[small[np.argsort(patients[small], kind="stable")[: (len(small) + 1) // 2]]] = False
        classes, directions = classes[kept], directions[kept]
    return {"classes": classes}
