"""From a backbone's features to a head's inputs."""

from dataclasses import dataclass, field

import numpy as np

ROW_BITS = 16


@dataclass(frozen=True)
class Scaler:
    mean: np.ndarray
    scale: np.ndarray
    projection: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (features, bottleneck), or empty
    unit_length: np.ndarray = field(default_factory=lambda: np.array([0], np.uint8))  # applied first, under DP

    @property
    def width(self) -> int:
        return self.projection.shape[1] or len(self.mean)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        inputs = ((to_unit_length(features) if self.unit_length[0] else features) - self.mean) / self.scale
        return (inputs @ self.projection if self.projection.size else inputs).astype(np.float32)

    def pull_back(self, slope: np.ndarray) -> np.ndarray:
        """A slope along the inputs, as one along the features."""
        return (self.projection @ slope if self.projection.size else slope) / self.scale


def to_unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def on_grid(values: np.ndarray) -> np.ndarray:
    """Rows rounded like this add up exactly, so their sum does not depend on which lab holds which."""
    return np.rint(values.astype(np.float64) * 2.0**ROW_BITS) * 2.0**-ROW_BITS


def mean_and_variance(count: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = sums / np.maximum(count, 1)
    return mean, np.maximum(squares / np.maximum(count, 1) - mean**2, 0)


def principal_components(products: np.ndarray, width: int) -> np.ndarray:
    """From the mean outer product of standardised features. The projections have a mean variance of 1."""
    variances, directions = np.linalg.eigh(products)
    return directions[:, ::-1][:, :width] / np.sqrt(max(variances[-width:].mean(), 1e-12))
