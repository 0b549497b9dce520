"""Federated averaging (McMahan et al. 2017), written as a sum. Every other strategy changes a part of it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedsmear.arrays import Arrays, Weights
from fedsmear.configs.federation import StrategySettings
from fedsmear.configs.validation import validated

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class LocalRound:
    """What a strategy sees at a lab.

    Attributes:
        start: The global weights as flat `parameters` and `buffers`, with the strategy's `extra_vectors`.
        share: The lab's weight in the average.
        steps: The optimiser's steps in this round.
        memory: Arrays that the lab keeps from round to round.
        loss: The mean training loss, once the round is over.
    """

    start: Arrays
    share: float
    steps: int
    memory: Weights = field(default_factory=dict)
    loss: float = 0


class FedAvg:
    """Averages the labs' changes, weighted by their training images. It is the base of every strategy.

    One is made for each round on either side, so what must last goes into `memory`.
    """

    needs_each: ClassVar[bool] = False  # single updates, which secure aggregation hides
    extra_vectors: ClassVar[tuple[str, ...]] = ()  # like the parameters; summed, and also sent to the labs
    extra_numbers: ClassVar[tuple[str, ...]] = ()  # summed

    def __init__(self, settings: StrategySettings | None = None, **changes: Any) -> None:
        """Takes the `strategy.*` settings, whole or by name: `FedProx(mu=0.1)`."""
        self.settings = settings or validated(StrategySettings, changes)

    def fewest_labs(self) -> int:
        """How many labs the strategy needs."""
        return 1

    def adjust(self, parameters: list["Tensor"], local: LocalRound) -> None:
        """May change the gradients, at a lab, between each clipped backward pass and its step."""

    def contribution(self, change: Weights, local: LocalRound) -> Arrays:
        """A lab's part of the sum."""
        return {kind: vector * np.float32(local.share) for kind, vector in change.items()}

    def combine(self, answers: list[Arrays]) -> Weights:
        """One change from the labs' single contributions, where `needs_each` is set."""
        raise NotImplementedError

    def mean_change(self, sums: Arrays) -> Weights:
        """One change from the sums. Dividing by the summed shares keeps it right when a lab is missing."""
        return {kind: sums[kind] / sums["share"] for kind in ("parameters", "buffers")}

    def step(self, change: np.ndarray, memory: Weights, round_number: int) -> np.ndarray:
        """The change that the coordinator makes to the parameters, given the labs' own."""
        return change
