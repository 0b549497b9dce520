"""FedYogi and FedAdam (Reddi et al. 2021), and FedAvgM: an optimiser at the coordinator, in Flower's form."""

import numpy as np

from fedsmear.arrays import Weights
from fedsmear.strategies.fedavg import FedAvg

SECOND_DECAY = 0.99
TAU = 1e-3
RATE = 3e-3


class FedYogi(FedAvg):
    """Yogi at the coordinator, with the mean change as its step's direction."""

    def step(self, change: np.ndarray, memory: Weights, round_number: int) -> np.ndarray:
        decay = self.settings.momentum
        memory["first"] = decay * memory.get("first", 0) + (1 - decay) * change
        memory["second"] = self._second(memory.get("second", 0 * change), change**2)
        return self._rate(round_number) * memory["first"] / (np.sqrt(memory["second"]) + TAU)

    def _second(self, second: np.ndarray, square: np.ndarray) -> np.ndarray:
        return second - (1 - SECOND_DECAY) * square * np.sign(second - square)

    def _rate(self, round_number: int) -> float:
        return self.settings.server_lr or RATE


class FedAdam(FedYogi):
    """Adam at the coordinator, with its bias correction in the rate."""

    def _second(self, second: np.ndarray, square: np.ndarray) -> np.ndarray:
        return SECOND_DECAY * second + (1 - SECOND_DECAY) * square

    def _rate(self, round_number: int) -> float:
        first, second = (1 - decay ** (round_number + 1) for decay in (self.settings.momentum, SECOND_DECAY))
        return float(super()._rate(round_number) * np.sqrt(second) / first)


class FedAvgM(FedAvg):
    """Momentum at the coordinator (Hsu et al. 2019)."""

    def step(self, change: np.ndarray, memory: Weights, round_number: int) -> np.ndarray:
        memory["velocity"] = self.settings.momentum * memory.get("velocity", 0) + change
        return (self.settings.server_lr or 1) * memory["velocity"]
