"""A lab, and its part in one study."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fedsmear.client.policy import Policy
from fedsmear.client.store import Store, StudyStore
from fedsmear.data.imageset import ImageSet
from fedsmear.models.network import Network
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.seeds import stream

Splits = Mapping[str, ImageSet]

# One network a thread rather than a lab, so that a hundred simulated labs need no more memory than two.
_workbench = threading.local()


@dataclass(frozen=True)
class Lab:
    name: str
    policy: Policy
    store: Store
    load_splits: Callable[[Plan], Splits]
    secret: bytes  # behind row shuffles and bootstrap weights, which the coordinator must not know
    device: torch.device


@dataclass(frozen=True)
class Work:
    """All that a task may use."""

    lab: Lab
    plan: Plan
    splits: Splits

    @property
    def store(self) -> StudyStore:
        return self.lab.store.study(self.plan.study)

    def secret_stream(self, purpose: str) -> np.random.Generator:
        return stream(self.lab.secret, purpose)

    def network(self, member: int, weights: Arrays) -> Network:
        wanted = (self.plan.backbones[member].architecture, self.lab.device)
        if getattr(_workbench, "holds", None) != wanted:
            _workbench.holds = _workbench.network = None  # free the old one first
            _workbench.network = Network(wanted[0]).to(self.lab.device)
            _workbench.holds = wanted
        network: Network = _workbench.network
        network.load_weights(weights)
        return network.eval()
