"""q-FedAvg (Li et al. 2020, Algorithm 2): labs count by their loss to the power of q, whatever their size."""

import numpy as np

from fedsmear.arrays import Arrays, Weights
from fedsmear.strategies.fedavg import FedAvg, LocalRound


class QFedAvg(FedAvg):
    """Weights each lab's change by its loss to the power of q."""

    extra_numbers = ("curvature",)

    def contribution(self, change: Weights, local: LocalRound) -> Arrays:
        """The paper's delta and h, both divided by L."""
        q, loss = self.settings.q, local.loss + 1e-10
        squared = np.square(change["parameters"], dtype=np.float64).sum()
        return {
            "parameters": change["parameters"] * np.float32(loss**q),
            "buffers": change["buffers"] * np.float32(local.share),
            "curvature": np.array(loss**q + q * loss ** (q - 1) * self.settings.lipschitz * squared),
        }

    def mean_change(self, sums: Arrays) -> Weights:
        return super().mean_change(sums) | {"parameters": sums["parameters"] / max(float(sums["curvature"]), 1e-6)}
