"""SCAFFOLD (Karimireddy et al. 2020): each step is corrected by the global mean gradient less the lab's own.

A control is the mean gradient of the last round. For plain SGD that is the paper's option II, and it also suits AdamW.
Labs send the control itself, not its change, so that one which misses a round leaves no lasting error.
"""

import numpy as np
import torch
from torch import Tensor

from fedsmear.arrays import Arrays
from fedsmear.models.weights import Weights, flatten, shaped_like
from fedsmear.strategies.fedavg import FedAvg, LocalRound


class Scaffold(FedAvg):
    """Corrects each local gradient by the difference between the global control and the lab's."""

    extra_vectors = ("control",)
    _corrections: list[Tensor] | None = None

    def adjust(self, parameters: list[Tensor], local: LocalRound) -> None:
        if self._corrections is None:
            self._corrections = shaped_like(local.start["control"] - local.memory.get("control", 0), parameters)
            self._totals = [torch.zeros_like(parameter) for parameter in parameters]
        for parameter, total, correction in zip(parameters, self._totals, self._corrections, strict=True):
            if parameter.grad is not None:
                total += parameter.grad.nan_to_num(0, 0, 0)  # in float16 a step may overflow, and is then skipped
                parameter.grad += correction

    def contribution(self, change: Weights, local: LocalRound) -> Arrays:
        local.memory["control"] = flatten(self._totals) / np.float32(local.steps)
        return super().contribution(change | {"control": local.memory["control"]}, local)
