"""SCAFFOLD (Karimireddy et al. 2020): each step is corrected by the global mean gradient less the lab's own.

A control is the mean gradient of the last round. For plain SGD that is the paper's option II, and it also suits AdamW.
Labs send the control itself, not its change, so that one which misses a round leaves no lasting error.
"""

from typing import TYPE_CHECKING

import numpy as np

from fedsmear.arrays import Arrays, Weights
from fedsmear.strategies.fedavg import FedAvg, LocalRound

if TYPE_CHECKING:
    from torch import Tensor


class Scaffold(FedAvg):
    """Corrects each local gradient by the difference between the global control and the lab's."""

    extra_vectors = ("control",)
    _corrections: list["Tensor"] | None = None

    def adjust(self, parameters: list["Tensor"], local: LocalRound) -> None:
        from fedsmear.models.weights import shaped_like

        if self._corrections is None:
            self._corrections = shaped_like(local.start["control"] - local.memory.get("control", 0), parameters)
            self._totals = [parameter.detach().clone().zero_() for parameter in parameters]
        for parameter, total, correction in zip(parameters, self._totals, self._corrections, strict=True):
            if parameter.grad is not None:
                total += parameter.grad.nan_to_num(0, 0, 0)  # in float16 a step may overflow, and is then skipped
                parameter.grad += correction

    def contribution(self, change: Weights, local: LocalRound) -> Arrays:
        from fedsmear.models.weights import flatten

        local.memory["control"] = flatten(self._totals) / np.float32(local.steps)
        return super().contribution(change | {"control": local.memory["control"]}, local)
