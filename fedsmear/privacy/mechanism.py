"""`private_sum`: under differential privacy, the only way from a lab's data to an answer.

With shared noise it is the distributed discrete Gaussian (Kairouz, Liu and Steinke 2021), on a grid so fine that the
labs' sum is accounted as a continuous Gaussian. docs/privacy.md has the proof.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from fedsmear.privacy.accounting import SHARED_GRID_BITS, Release
from fedsmear.privacy.randomness import KeyStream, discrete_gaussian

# Gradient lengths are computed in float32, so contributions are cut a little shorter than the bound.
ROUNDING_MARGIN = 1.001
# Steps of noise beyond the Gaussian's. With them, a sum of discrete Gaussians is a rounded continuous one, to within
# a factor of 1 + exp(-10,000) in the chance of any outcome.
SMOOTHING_STEPS = 32


class Contributions(Protocol):
    """What several units add, each a vector that depends on that unit alone. They need not exist in memory."""

    def norms(self) -> np.ndarray:
        """Each vector's Euclidean norm."""

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        """Adds each vector times its factor. One with a factor of 0 adds nothing, even if it is not finite."""


class Gradients(ABC):
    """`Contributions` that lie on a network's device, and can be summed there."""

    device: torch.device

    @abstractmethod
    def add_to(self, total: np.ndarray | torch.Tensor, factors: np.ndarray) -> None:
        """Adds each gradient, times its factor, to the flat float64 vector `total`, wherever that is."""


@dataclass(frozen=True)
class Vectors:
    """`Contributions` that are held in memory."""

    rows: np.ndarray  # (units, size)

    def norms(self) -> np.ndarray:
        return np.linalg.norm(self.rows.astype(np.float64), axis=1)

    def add_to(self, total: np.ndarray, factors: np.ndarray) -> None:
        total += factors[factors > 0] @ self.rows[factors > 0]


@dataclass(frozen=True)
class Query:
    """A sum to be noised: how many units there are, what each adds, and the clipping norm."""

    units: int
    per_unit: Callable[[np.ndarray], Iterable[Contributions]]  # given the numbers of the sampled units
    clip: float = 1.0


def clipped_sum(contributions: Iterable[Contributions], clip: float, size: int) -> np.ndarray:
    """The sum of the clipped vectors, in units of `clip`: one unit more or less moves it by at most 1."""
    total, on_gpu = np.zeros(size), None
    for batch in contributions:
        norms = batch.norms()
        factors = np.where(np.isfinite(norms), 1 / np.maximum(norms * ROUNDING_MARGIN, clip), 0)
        if isinstance(batch, Gradients) and batch.device.type == "cuda":  # mps has no float64
            on_gpu = torch.zeros(size, dtype=torch.float64, device=batch.device) if on_gpu is None else on_gpu
            batch.add_to(on_gpu, factors)
        else:
            batch.add_to(total, factors)
    return total if on_gpu is None else total + on_gpu.cpu().numpy()


def whole_steps(total: np.ndarray) -> np.ndarray:
    """A clipped sum in steps of the shared grid, as int64. One unit still moves it by at most 2**SHARED_GRID_BITS.

    Rounding can part two sums by one more step in each coordinate, so they are first shrunk by that length.
    """
    return np.rint(total * (2**SHARED_GRID_BITS - math.sqrt(total.size))).astype(np.int64)


def private_sum(query: Query, release: Release, size: int) -> np.ndarray:
    """Poisson sampling, clipping and Gaussian noise. An empty sample gives noise alone.

    With shared noise the result has only this lab's part of it, and must never leave without masks.
    """
    randomness = KeyStream()
    sampled = np.flatnonzero(randomness.uniform(query.units) < release.sample_rate)
    total = clipped_sum(query.per_unit(sampled), query.clip, size)
    if release.shared_among:
        scale = math.hypot(release.noise_multiplier * 2**SHARED_GRID_BITS, SMOOTHING_STEPS)
        return (whole_steps(total) + discrete_gaussian(scale, size)) / 2**SHARED_GRID_BITS  # exact in float64
    randomness.add_gaussian(total, release.noise_multiplier)
    return total
