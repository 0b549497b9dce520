"""A lab, and its part in one study."""

import hashlib
import hmac
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, cast

import numpy as np
import torch

from fedsmear import plugins
from fedsmear.client.blur import Blur, audience_of
from fedsmear.client.floor import GROUP_PATIENTS, Floor
from fedsmear.client.policy import Policy
from fedsmear.client.provenance import Provenance
from fedsmear.client.store import Store, StudyStore
from fedsmear.data.imageset import ImageSet
from fedsmear.detection import yolo
from fedsmear.detection.network import Detector
from fedsmear.errors import Refusal, UserError
from fedsmear.models.architecture import Architecture, DetectorArchitecture
from fedsmear.models.network import Network
from fedsmear.privacy.ledger import Budget, Charge
from fedsmear.privacy.secure_sum import Masker
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import Request
from fedsmear.seeds import derive_seed, stream
from fedsmear.strategies import BUILT_IN

Splits = Mapping[str, ImageSet]

# One network a thread rather than a lab, so that a hundred simulated labs need no more memory than two.
_workbench = threading.local()


@dataclass(frozen=True)
class LocalDataset:
    """A lab's images for one study."""

    splits: Splits
    has_patient_ids: bool


class Approver(Protocol):
    def check(self, plan: Plan, vet: Callable[[LocalDataset], int]) -> None:
        """Raises a Refusal unless the lab may load its images. `vet` says how many patients would lose their bound."""

    def confirm(self, plan: Plan, losing_bounds: int) -> None:
        """Raises a Refusal unless so many patients may lose their bound."""

    def shelve(self, study: str) -> None:
        """The coordinator no longer waits for an approval."""

    def retire(self, plan: Plan) -> None: ...


@dataclass(frozen=True)
class Lab:
    policy: Policy
    store: Store
    masker: Masker
    load: Callable[[Plan], LocalDataset]
    secret: bytes  # behind batches, shuffles and blurring, which the coordinator must not know
    device: torch.device
    approver: Approver | None = None
    results: Path | None = None  # where it keeps final models and its own reports
    pace: Callable[[int], float] = lambda _: 1.0  # the share of a round's steps that a simulated lab manages
    seeded: bool = False  # a simulated lab draws its batches from the run's seed, so that runs repeat
    gives_up_bounds: bool = False  # stands for a person's consent, where there is no approver

    @property
    def name(self) -> str:
        return self.masker.name

    def take_up(self, plan: Plan) -> "LabContext":
        """Refuses a study that the policy or the ledger does not allow."""
        self.policy.check(plan)
        if self.name not in plan.labs:
            raise Refusal("it is not one of the study's labs")
        if plan.settings.strategy.name not in (*BUILT_IN, *plugins.installed("strategies")):
            raise Refusal(f"it has not installed the strategy {plan.settings.strategy.name}")
        if plan.detects and not yolo.is_installed():
            raise Refusal("it has not installed fedsmear's detect extra")
        if self.approver:
            self.approver.check(plan, lambda dataset: self._vetted(plan, dataset).losing_bounds())
        if plan.private:
            _check_declared_sizes(plan)
        context = self._vetted(plan, self.load(plan))
        # Not before approval: the coordinator could count the lab's patients by trying numbers of folds.
        if context.floor and len(context.patients) < GROUP_PATIENTS * (plan.settings.folds or 0):
            raise Refusal("it has too few patients for so many folds")
        if self.approver:
            self.approver.confirm(plan, context.losing_bounds())
        elif not self.gives_up_bounds and (count := context.losing_bounds()):
            raise BoundsAtStake(f"{count:,} patients would lose the bound that private studies have kept for them")
        return context

    def _vetted(self, plan: Plan, dataset: LocalDataset) -> "LabContext":
        privacy, ledger, folds = plan.settings.privacy, self.store.ledger, plan.settings.folds or 0
        if plan.private and privacy.unit == "patient" and not dataset.has_patient_ids:
            raise Refusal("it has no patient ids, so it cannot protect patients")
        context = LabContext(self, plan, dataset.splits, dataset.has_patient_ids)
        if plan.task == "train" and context.floor and (shortfall := self.policy.shortfall(context.splits["train"])):
            raise Refusal("it has too few images or patients for its policy's floor") from UserError(shortfall)
        if plan.private and privacy.skip_spent:
            able = list(ledger.affording(context.charge, context.patients, self.policy.cap, context.owners))
            context.splits = {name: split.subset(np.isin(split.owners, able)) for name, split in context.splits.items()}
        charge = context.charge
        if charge.cost and folds and plan.settings.fold == 1:  # else budget could go on half the folds
            charge = replace(charge, cost=Budget(*(folds * part for part in astuple(charge.cost))))
        ledger.check(charge, context.patients, self.policy.cap, context.owners)
        return context


class BoundsAtStake(Refusal):
    """A study without differential privacy on patients whom private studies have protected so far."""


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
class LabContext:
    """All that a task may use. The gate hands each task a view of its own, from `answering`."""

    lab: Lab
    plan: Plan
    splits: Splits
    has_patient_ids: bool = True
    self_tested: set[int] = field(default_factory=set)
    provenance: Provenance = field(default_factory=Provenance)
    _whole: "LabContext | None" = None  # of which this is a view
    _blur: Blur | None = None
    _positions: Mapping[str, np.ndarray] = field(default_factory=dict)
    _reserved: bool = False
    _memory: dict[Any, dict[Any, Any]] = field(default_factory=dict)
    _views: dict[tuple[str, ...], tuple[Blur | None, dict[str, np.ndarray]]] = field(default_factory=dict)

    def answering(self, request: Request, attached: Arrays, cohort: tuple[str, ...]) -> "LabContext":
        """The view for one request. An exact answer sees only the images that blurring and the floor leave."""
        blur, positions = None, dict[str, np.ndarray]()
        if request.layout(self.plan) and not self.plan.private:
            blur, positions = self._blurred(cohort)
            if request.sums_by_class and self.floor:
                kept = positions.get("train", np.arange(len(self.splits["train"])))
                images = self.splits["train"].subset(kept)
                positions = positions | {"train": kept[self.floor.large_groups(images.labels, images.patients)]}
        return replace(
            self,
            splits={**self.splits, **{name: self.splits[name].subset(own) for name, own in positions.items()}},
            provenance=Provenance(self._plan_digest + request.content(attached)),
            _whole=self,
            _blur=blur,
            _positions=positions,
        )

    @cached_property
    def _plan_digest(self) -> str:
        return self.plan.digest()

    def _blurred(self, cohort: tuple[str, ...]) -> tuple[Blur | None, dict[str, np.ndarray]]:
        if self.lab.policy.blur and cohort not in self._views:
            store, audience = self.lab.store, audience_of(cohort, self.splits, self.plan.classes)
            # Exact answers from before this record began went to an audience that is not known.
            first = store.answers.first_audience("unknown" if None in store.ledger.costs().values() else audience)
            blur = None if audience == first else Blur(self.lab.secret, audience)
            kept = {name: blur.kept(name, own) for name, own in self.splits.items() if blur}
            patients = self.splits["train"].patients
            if kept and len(np.unique(patients[kept["train"]])) < self.floor.patients:  # the floor needs them all
                kept["train"] = np.union1d(kept["train"], np.unique(patients, return_index=True)[1])
            self._views[cohort] = blur, kept
        return self._views.get(cohort, (None, {}))

    @property
    def floor(self) -> Floor:
        return Floor() if self.plan.private else self.lab.policy.floor

    def unblurred(self, split: str) -> ImageSet:
        """All of a split's images, for an answer that brings its own noise."""
        return (self._whole or self).splits[split]

    def positions(self, split: str) -> np.ndarray:
        """Where this view's images lie among all of the split's, and so among rows that were kept."""
        return self._positions.get(split, np.arange(len(self.splits[split])))

    def count_patients(self, split: str) -> int:
        """The number of a split's patients, as the lab may report it."""
        if self._blur and self.has_patient_ids:
            return self._blur.patients(split, len(np.unique(self.unblurred(split).patients)))
        return len(np.unique(self.splits[split].patients))

    def batch_seed(self, backbone: str) -> int | bytes:
        """A real lab's is a secret key, new in each study: else two studies' sums could differ by exactly one lab."""
        if self.lab.seeded:
            return derive_seed(self.plan.settings.seed, self.lab.name, backbone)
        purpose = ["batches", self.plan.study, backbone, self._blur and self._blur.audience]
        return hmac.digest(self.lab.secret, json.dumps(purpose).encode(), "sha256")

    def headroom(self, request: Request) -> int:
        """How many labs' answers of this size must fit into a sum.

        Refusing a number as too large tells on this lab alone, so a lab that blurs keeps the limit a little secret.
        """
        clipped = request.kind == "train" and self.plan.settings.compression  # to the public limit, so never refused
        fuzzy = self.lab.policy.blur and not (self.plan.private or clipped)
        return math.ceil(
            len(self.plan.labs) * (self.secret_stream(self.provenance.asked).uniform(1, 8) if fuzzy else 1)
        )

    def state_before(self, name: str, round_number: int) -> dict[str, np.ndarray] | None:
        """What the lab kept from its last round. Under masks, only a round that its peers were also told counts."""

        def usable(origin: str) -> bool:
            return not (self.plan.secure_sums and origin) or self.lab.store.attempts.was_opened(self.plan.study, origin)

        return self.store.state_before(name, round_number, usable)

    def reserve(self) -> None:
        if not self._reserved:
            self.lab.store.ledger.reserve(self.charge, self.patients, self.lab.policy.cap, self.owners)
            self._reserved = True

    def losing_bounds(self) -> int:
        """How many patients' bounds the study would end. None are lost if nothing can leave."""
        if not (self.lab.policy.can_sum(self.plan) or self.lab.policy.answers_alone):
            return 0
        return self.lab.store.ledger.losing_bounds(self.charge, self.patients, self.owners)

    def kept_name(self, what: str, split: str, member: int) -> str:
        """Kept rows match images by position, so those of a data set that has since changed must not be found."""
        images = self.unblurred(split)
        digest = hashlib.sha256(images.owners.tobytes() + images.labels.tobytes() + images.digests.tobytes())
        return f"{what}-{split}-{member}-{digest.hexdigest()[:32]}"

    def memory(self, member: int) -> dict[Any, Any]:
        """For what can be had again. It lasts until another backbone's turn, or another choice of images."""
        key = (member, self._blur, len(self.splits["train"]))
        if key not in self._memory:
            self._memory.clear()
        return self._memory.setdefault(key, {})

    def keep_rows(self, what: str, member: int, rows: np.ndarray, split: str = "train") -> None:
        """A backbone's features, or something made from them: a row for each image."""
        self.store.keep(self._rows_name(what, member, split), {"features": np.ascontiguousarray(rows)})
        self._memory.clear()

    def rows(self, what: str, member: int, split: str = "train", order: Literal["C", "F"] = "C") -> np.ndarray:
        memory = self.memory(member)
        if (what, split) not in memory:
            name = self._rows_name(what, member, split)
            rows = self.store.load(name)["features"][self._positions.get(split, slice(None))]
            memory[what, split] = np.asarray(rows, order=order), self.store.origin(name)
        rows, origin = memory[what, split]
        self.provenance.read.add(origin)
        return rows

    def _rows_name(self, what: str, member: int, split: str) -> str:
        """All begin alike, which is how a withdrawal finds them."""
        return self.kept_name(what if what == "features" else f"features-{what}", split, member)

    @property
    def patients(self) -> set[str]:
        return {str(owner) for split in self.splits.values() for owner in split.owners}

    @property
    def owners(self) -> dict[str, str]:
        return {digest: name for split in self.splits.values() for digest, name in split.owners_by_digest().items()}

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
        return self.lab.store.study(self.plan.study, self.provenance)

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
