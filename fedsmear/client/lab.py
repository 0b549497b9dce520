"""A lab, and its part in one study."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch

from fedsmear import plugins
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store, StudyStore
from fedsmear.data.imageset import ImageSet
from fedsmear.detection import yolo
from fedsmear.detection.network import Detector
from fedsmear.errors import Refusal
from fedsmear.models.architecture import Architecture, DetectorArchitecture
from fedsmear.models.network import Network
from fedsmear.privacy.ledger import Budget, Charge
from fedsmear.privacy.secure_sum import Masker
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.seeds import stream
from fedsmear.strategies import BUILT_IN

Splits = Mapping[str, ImageSet]

# One network a thread rather than a lab, so that a hundred simulated labs need no more memory than two.
_workbench = threading.local()


@dataclass(frozen=True)
class Holdings:
    """A lab's images for one study."""

    splits: Splits
    has_patient_ids: bool


class Approver(Protocol):
    def check(self, plan: Plan) -> None:
        """Raises a Refusal unless the study may run."""

    def retire(self, plan: Plan) -> None: ...


@dataclass(frozen=True)
class Lab:
    policy: Policy
    store: Store
    masker: Masker
    load: Callable[[Plan], Holdings]
    secret: bytes  # behind row shuffles and bootstrap weights, which the coordinator must not know
    device: torch.device
    approver: Approver | None = None
    results: Path | None = None  # where it keeps final models and its own reports
    pace: Callable[[int], float] = lambda _: 1.0  # the share of a round's steps that a simulated lab manages

    @property
    def name(self) -> str:
        return self.masker.name

    def take_up(self, plan: Plan) -> "Work":
        """Refuses a study that the policy or the ledger does not allow."""
        self.policy.check(plan)
        if self.name not in plan.labs:
            raise Refusal("it is not one of the study's labs")
        if plan.settings.strategy.name not in (*BUILT_IN, *plugins.installed("strategies")):
            raise Refusal(f"it has not installed the strategy {plan.settings.strategy.name}")
        if plan.detects and not yolo.is_installed():
            raise Refusal("it has not installed fedsmear's detect extra")
        if self.approver:
            self.approver.check(plan)
        if plan.private:
            _check_declared_sizes(plan)
        privacy, holdings = plan.settings.privacy, self.load(plan)
        if plan.private and privacy.unit == "patient" and not holdings.has_patient_ids:
            raise Refusal("it has no patient ids, so it cannot protect patients")
        work = Work(self, plan, holdings.splits, holdings.has_patient_ids)
        if plan.private and privacy.skip_spent:
            able = list(self.store.ledger.affording(work.charge, work.patients, self.policy.cap))
            work.splits = {name: split.subset(np.isin(split.owners, able)) for name, split in work.splits.items()}
        charge = work.charge
        if charge.cost and plan.settings.folds and plan.settings.fold == 1:  # else budget could go on half the folds
            charge = replace(charge, cost=Budget(*(plan.settings.folds * part for part in astuple(charge.cost))))
        self.store.ledger.check(charge, work.patients, self.policy.cap)
        return work


def _check_declared_sizes(plan: Plan) -> None:
    """With a false size, a step would fail or not according to the data, and that would be a release."""
    for backbone in plan.backbones:
        network, architecture = _build(backbone.architecture), backbone.architecture
        shapes = {kind: vector.shape for kind, vector in network.weights().items()}
        features = network.head.in_features if isinstance(network, Network) else 0
        real = (shapes, architecture.classes, features, architecture.image)
        if real != (backbone.shapes(), len(plan.classes), backbone.features, plan.settings.image):
            raise Refusal("the plan's sizes do not fit its models")


def _build(architecture: Architecture | DetectorArchitecture) -> Network | Detector:
    return Network(architecture) if isinstance(architecture, Architecture) else Detector(architecture)


@dataclass
class Work:
    """All that a task may use."""

    lab: Lab
    plan: Plan
    splits: Splits
    has_patient_ids: bool = True
    self_tested: set[int] = field(default_factory=set)
    _reserved: bool = False
    _memory: dict[int, dict[Any, Any]] = field(default_factory=dict)

    def reserve(self) -> None:
        if not self._reserved:
            self.lab.store.ledger.reserve(self.charge, self.patients, self.lab.policy.cap)
            self._reserved = True

    def kept_name(self, what: str, split: str, member: int) -> str:
        """Kept rows match images by position, so those of a data set that has since changed must not be found."""
        images = self.splits[split]
        digest = hashlib.sha256(images.owners.tobytes() + images.labels.tobytes()).hexdigest()
        return f"{what}-{split}-{member}-{digest[:32]}"

    def memory(self, member: int) -> dict[Any, Any]:
        """For what can be had again. It lasts until another backbone's turn."""
        self._memory = {member: self._memory.get(member, {})}
        return self._memory[member]

    def keep_rows(self, what: str, member: int, rows: np.ndarray, split: str = "train") -> None:
        """A backbone's features, or something made from them."""
        self.store.keep(self._rows_name(what, member, split), {"features": np.ascontiguousarray(rows)})
        self._memory = {}

    def rows(self, what: str, member: int, split: str = "train") -> np.ndarray:
        memory = self.memory(member)
        if (what, split) not in memory:
            memory[what, split] = self.store.recall(self._rows_name(what, member, split))["features"]
        return np.asarray(memory[what, split])

    def _rows_name(self, what: str, member: int, split: str) -> str:
        """All begin alike, which is how a withdrawal finds them."""
        return self.kept_name(what if what == "features" else f"features-{what}", split, member)

    @property
    def patients(self) -> set[str]:
        return {str(owner) for split in self.splits.values() for owner in split.owners}

    @property
    def charge(self) -> Charge:
        privacy = self.plan.settings.privacy
        if privacy.epsilon is None:
            return Charge(self.plan.study, self.plan.digest())
        return Charge(self.plan.study, self.plan.digest(), privacy.unit, Budget(privacy.epsilon, privacy.delta))

    def units(self, split: str) -> np.ndarray:
        """For each image, the number from 0 of the unit that differential privacy protects."""
        images = self.splits[split]
        if self.plan.settings.privacy.unit == "image":
            return np.arange(len(images))
        return np.unique(images.owners, return_inverse=True)[1]

    @property
    def store(self) -> StudyStore:
        return self.lab.store.study(self.plan.study)

    def secret_stream(self, purpose: str) -> np.random.Generator:
        return stream(self.lab.secret, purpose)

    def model(self, member: int, weights: Arrays) -> Network | Detector:
        wanted = (self.plan.backbones[member].architecture, self.lab.device)
        if getattr(_workbench, "holds", None) != wanted:
            _workbench.holds = _workbench.network = None  # free the old one first
            _workbench.network = _build(wanted[0]).to(self.lab.device)
            _workbench.holds = wanted
        network: Network | Detector = _workbench.network
        network.load_weights(weights)
        return network.eval()

    def network(self, member: int, weights: Arrays) -> Network:
        return cast(Network, self.model(member, weights))

    def detector(self, member: int, weights: Arrays) -> Detector:
        return cast(Detector, self.model(member, weights))
