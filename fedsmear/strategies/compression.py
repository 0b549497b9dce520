"""Thin links: 16-bit updates of some coordinates. All labs send the same ones, so that masked updates still add up."""

import math
from dataclasses import dataclass

import numpy as np

from fedsmear.seeds import stream

BITS = 16
STEPS_A_RATE = 64  # the grid's fineness, against the learning rate


@dataclass(frozen=True)
class Compression:
    """Which coordinates of an update are sent in each round, and on what grid."""

    ratio: float  # against 32 bits for every parameter
    parameters: int
    lr: float
    seed: int

    @property
    def count(self) -> int:
        """How many coordinates are sent in a round."""
        return max(1, int(self.parameters * (32 / BITS) / self.ratio))

    @property
    def fraction_bits(self) -> int:
        """The bits after the point, so that the grid is fine against the learning rate."""
        return max(1, math.ceil(math.log2(STEPS_A_RATE / self.lr)))

    def coordinates(self, round_number: int) -> np.ndarray:
        """The next stretch of one shuffled order, so that every coordinate has its turn."""
        order = stream(self.seed, "coordinates").permutation(self.parameters)
        return order.take(np.arange(self.count) + (round_number - 1) * self.count % self.parameters, mode="wrap")

    def squeeze(self, update: np.ndarray, round_number: int, labs: int) -> tuple[np.ndarray, np.ndarray]:
        """What is sent, and what is left over. The lab starts its next round from the rest."""
        chosen, step, most = self.coordinates(round_number), 2.0**-self.fraction_bits, 2 ** (BITS - 1) // labs - 1
        sent, rest = np.rint(update[chosen] / step).clip(-most, most) * step, update.copy()
        rest[chosen] -= sent
        return sent, rest

    def expand(self, sums: np.ndarray, round_number: int) -> np.ndarray:
        """A whole update from the round's summed coordinates, with zero elsewhere."""
        whole = np.zeros(self.parameters)
        whole[self.coordinates(round_number)] = sums
        return whole
