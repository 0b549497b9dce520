"""FedAvgM (Hsu, Qi and Brown 2019): momentum at the coordinator."""

import numpy as np

from fedsmear.models.weights import Weights
from fedsmear.strategies.fedavg import FedAvg


class FedAvgM(FedAvg):
    def step(self, change: np.ndarray, memory: Weights, round_number: int) -> np.ndarray:
        memory["velocity"] = self.settings.momentum * memory.get("velocity", 0) + change
        return (self.settings.server_lr or 1) * memory["velocity"]
