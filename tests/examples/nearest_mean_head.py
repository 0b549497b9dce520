"""A new head in one file: the nearest class mean. Put it in fedsmear/heads/, and `heads=[nearest_mean]` works."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedsmear.configs.heads import HeadSettings
from fedsmear.heads.kind import HeadKind, Needs, Sums
from fedsmear.heads.model import Model, tensor


@dataclass(frozen=True)
class ClassMeans(Model):
    """The nearer a class's mean, the likelier the class. A bundle keeps the fields, and ONNX traces `forward`."""

    means: np.ndarray  # (classes, inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        distances = (inputs[:, None] - tensor(self.means, like=inputs)).square().mean(2)
        return (-distances).softmax(1)


class NearestMean(HeadKind):
    """Validation chooses how far the class means are drawn towards the overall mean, which is 0."""

    name, title = "nearest_mean", "Nearest class mean"
    differs = "It is the pooled method."
    model, searched, grid = ClassMeans, "shrinkage", (0.01, 1)

    def needs(self, settings: HeadSettings, classes: int) -> Needs:
        return {"class_moments": 1}  # this puts the sum on the approval page, and labs refuse any other

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Model]:
        means, _ = sums.class_moments()
        for shrinkage in grid:
            yield ClassMeans(means / (1 + shrinkage))
