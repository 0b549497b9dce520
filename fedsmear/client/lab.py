"""A lab, and its part in one study."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.data.imageset import ImageSet
from fedsmear.privacy.secure_aggregation import Masker
from fedsmear.protocol.plan import Plan

if TYPE_CHECKING:
    import torch


Splits = Mapping[str, ImageSet]


@dataclass(frozen=True)
class LocalDataset:
    """A lab's images for one study."""

    splits: Splits
    has_patient_ids: bool


class Approver(Protocol):
    """Whatever stands for the person who approves studies at a lab."""

    def check(self, plan: Plan, vet: Callable[[LocalDataset], int]) -> None:
        """Raises a Refusal unless the lab may load its images. `vet` says how many patients would lose their bound."""

    def confirm(self, plan: Plan, losing_bounds: int, splits: Splits) -> None:
        """Raises a Refusal unless so many patients may lose their bound."""

    def shelve(self, study: str) -> None:
        """Notes that the coordinator no longer waits for an approval."""

    def remind(self, study: str) -> None:
        """Raises `NotYet` while the study still needs a person."""

    def retire(self, plan: Plan) -> None:
        """Ends a closed study's approval."""


@dataclass(frozen=True)
class Lab:
    """A lab's policy, keys, records and way to its images, whatever the study."""

    policy: Policy
    store: Store
    masker: Masker
    load: Callable[[Plan], LocalDataset]
    secret: bytes  # behind batches, shuffles and blurring, which the coordinator must not know
    device: "torch.device"
    approver: Approver | None = None
    results: Path | None = None  # where it keeps final models and its own reports
    pace: Callable[[int], float] = lambda _: 1.0  # the share of a round's steps that a simulated lab manages
    seeded: bool = False  # a simulated lab draws its batches from the run's seed, so that runs repeat
    gives_up_bounds: bool = False  # stands for a person's consent, where there is no approver

    @property
    def name(self) -> str:
        """Its name in the roster."""
        return self.masker.name
