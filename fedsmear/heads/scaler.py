"""From a backbone's features to a head's inputs."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fedsmear.heads.model import precise, tensor

ROW_BITS = 16


@dataclass(frozen=True)
class Scaler:
    """Standardises features, and projects them onto the bottleneck if there is one."""

    mean: np.ndarray
    scale: np.ndarray
    projection: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (features, bottleneck), or empty
    unit_length: np.ndarray = field(default_factory=lambda: np.array([0], np.uint8))  # applied first, under DP

    @property
    def width(self) -> int:
        """The number of inputs that it gives."""
        return self.projection.shape[1] or len(self.mean)

    def forward(self, features: Tensor) -> Tensor:
        """Inputs (rows, width) in float32, for features (rows, features)."""
        rows = precise(to_unit_length(features) if self.unit_length[0] else features)
        inputs = (rows - tensor(self.mean, rows)).div_(tensor(self.scale, rows))
        return (inputs @ tensor(self.projection, rows) if self.projection.size else inputs).float()

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.forward(tensor(features)).numpy()

    def pull_back(self, slope: np.ndarray) -> np.ndarray:
        """Turns a slope along the inputs into one along the features."""
        return (self.projection @ slope if self.projection.size else slope) / self.scale


def to_unit_length(features: Tensor) -> Tensor:
    """Each row divided by its Euclidean norm."""
    return features / features.norm(dim=1, keepdim=True).clamp(min=1e-12)


def on_grid(values: np.ndarray) -> np.ndarray:
    """Rounds to `ROW_BITS` fraction bits. Such rows add up exactly, whichever lab holds which."""
    return np.rint(values.astype(np.float64) * 2.0**ROW_BITS) * 2.0**-ROW_BITS


def mean_and_variance(count: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of `count` rows, from their sums and the sums of their squares."""
    mean = sums / np.maximum(count, 1)
    return mean, np.maximum(squares / np.maximum(count, 1) - mean**2, 0)


def principal_components(products: np.ndarray, width: int) -> np.ndarray:
    """The leading directions (features, width) of a mean outer product, scaled to a mean variance of 1."""
    variances, directions = np.linalg.eigh(products)
    return directions[:, ::-1][:, :width] / np.sqrt(max(variances[-width:].mean(), 1e-12))
