"""FedProx (Li et al. 2020): the local loss gains mu / 2 times the squared distance from the global weights."""

from typing import TYPE_CHECKING

from fedsmear.strategies.fedavg import FedAvg, LocalRound

if TYPE_CHECKING:
    from torch import Tensor


class FedProx(FedAvg):
    """Pulls each local step towards the round's global weights."""

    _anchors: list["Tensor"] | None = None

    def adjust(self, parameters: list["Tensor"], local: LocalRound) -> None:
        from fedsmear.models.weights import shaped_like

        self._anchors = self._anchors or shaped_like(local.start["parameters"], parameters)
        for parameter, anchor in zip(parameters, self._anchors, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.data - anchor, alpha=self.settings.mu)
