"""A lab's part in one study: all that a handler may use."""

import hashlib
import hmac
import json
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from fedsmear import plugins
from fedsmear.arrays import Arrays
from fedsmear.client.blur import Blur, audience_of
from fedsmear.client.floor import Floor
from fedsmear.client.lab import Lab, Splits
from fedsmear.client.store import Provenance, StudyStore
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.data.imageset import ImageSet
from fedsmear.models.weights import FlatModule
from fedsmear.privacy.ledger import Charge
from fedsmear.protocol.budget import price, trust
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Broadcast, Request
from fedsmear.protocol.task import model_of, most_answers
from fedsmear.protocol.training import FULL_LAB, CensusRequest, Train
from fedsmear.seeds import derive_seed, stream

# One network a thread rather than a lab, so that a hundred simulated labs need no more memory than two.
_workbench = threading.local()
FEWEST_VALIDATING = 20  # of a class at a lab, if it has so many
Model = TypeVar("Model", bound=FlatModule)


@dataclass
class LabContext:
    """A lab's images, store and secrets for one study. Each handler gets a view of its own, from `answering`."""

    lab: Lab
    approved: Plan
    splits: Splits
    has_patient_ids: bool = True
    choice: RecipeChoice | None = None
    self_tested: set[int] = field(default_factory=set)
    failed_hooks: set[str] = field(default_factory=set)  # the kinds whose failure is in errors.log
    provenance: Provenance = field(default_factory=Provenance)
    cohort: tuple[str, ...] = ()  # the labs of a view's secure sum
    _whole: "LabContext | None" = None  # of which this is a view
    _blur: Blur | None = None
    _positions: Mapping[str, np.ndarray] = field(default_factory=dict)
    _reserved: bool = False
    _memory: dict[Any, dict[Any, Any]] = field(default_factory=dict)
    _most: dict[type[Request], int] = field(default_factory=dict)
    _views: dict[tuple[str, ...], tuple[Blur | None, dict[str, np.ndarray]]] = field(default_factory=dict)

    @cached_property
    def plan(self) -> Plan:
        """The plan that runs: the approved one, following the census's choice once there is one."""
        return self._whole.plan if self._whole else self.approved.following(self.choice)

    def most_answers(self, request: Request) -> int:
        """How often the plan lets the lab answer requests of this kind."""
        if type(request) not in self._most:
            self._most[type(request)] = most_answers(self.plan, request)
        return self._most[type(request)]

    def answering(self, request: Request, attached: Arrays, cohort: tuple[str, ...]) -> "LabContext":
        """The view for one request. An exact answer sees only the images that blurring and the floor leave."""
        blur, positions = None, dict[str, np.ndarray]()
        if not isinstance(request, Broadcast) and not self.plan.private:
            blur, positions = self._blurred(cohort)
            if request.sums_by_class and self.floor:
                kept = positions.get("train", np.arange(len(self.splits["train"])))
                images = self.splits["train"].subset(kept)
                positions = positions | {"train": kept[self.floor.large_groups(images.labels, images.patients)]}
            if request.by_patient and blur:
                whole = {name: blur.kept_patients(name, own) for name, own in self.splits.items()}
                positions = {name: np.intersect1d(own, whole[name]) for name, own in positions.items()}
            sampled = not (request.by_patient or isinstance(request, CensusRequest))
            if self.plan.settings.train.validation_images and sampled:
                kept = positions.get("validation", np.arange(len(self.splits["validation"])))
                positions = positions | {"validation": np.intersect1d(kept, self._validating)}
        return replace(
            self,
            splits={**self.splits, **{name: self.splits[name].subset(own) for name, own in positions.items()}},
            provenance=Provenance(self._plan_digest + request.content(attached)),
            cohort=cohort,
            _whole=self,
            _blur=blur,
            _positions=positions,
        )

    @cached_property
    def _validating(self) -> np.ndarray:
        """The positions of a secret sample of each validation class, so that no large lab or class decides."""
        plan, labels = self.plan, self.splits["validation"].labels
        most = max(
            FEWEST_VALIDATING, (plan.settings.train.validation_images or 0) // (len(plan.labs) * len(plan.classes))
        )
        order = self.secret_stream(f"validation {most}").permutation(len(labels))
        if self.lab.policy.blur:  # else this sample and another study's could differ by one image of one lab
            kept = Blur(self.lab.secret, f"validation {most}").kept("validation", self.splits["validation"])
            order = order[np.isin(order, kept)]
        return np.concatenate([order[labels[order] == label][:most] for label in range(len(plan.classes))])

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
    def is_blurred(self) -> bool:
        """Whether this view leaves images out, since the labs or their images have changed."""
        return self._blur is not None

    @property
    def floor(self) -> Floor:
        """The policy's floor. Differential privacy has none, since a refusal would depend on the data."""
        return Floor() if self.plan.private else self.lab.policy.floor

    @property
    def full_size(self) -> float:
        """The training images beyond which this lab counts for no more. If it were known, sums would show sizes."""
        return self.secret_cap("full size", FULL_LAB)

    def secret_cap(self, purpose: str, most: int) -> float:
        """A secret number a little below `most`. It changes with the audience, or it would cancel between two sums."""
        if not self.lab.policy.blur:
            return most
        anew = self.secret_stream(f"{purpose} {self._blur.audience}").uniform(0.85, 1) if self._blur else 1
        return most * self.secret_stream(purpose).uniform(0.7, 1) * anew

    def jitter(self, purpose: str, shape: tuple[int, ...], most: float) -> np.ndarray:
        """Secret factors within `most` of 1, for an answer whose kept rows have been read.

        One half lasts for the audience, so that many studies do not average it away. The other is the question's own,
        or it would cancel in the ratio of two models' answers.
        """
        name = f"jitter {purpose} {self._blur and self._blur.audience}"
        lasting, own = (self.secret_stream(name + end).uniform(-1, 1, shape) for end in ("", self.provenance.digest()))
        return 1 + self.lab.policy.blur * most * (lasting + own) / 2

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
        """The seed of a backbone's batches. A real lab's is new in each study, or two sums could differ by one lab."""
        if self.lab.seeded:
            return derive_seed(self.plan.settings.seed, self.lab.name, backbone)
        purpose = ["batches", self.plan.study, backbone, self._blur and self._blur.audience]
        return hmac.digest(self.lab.secret, json.dumps(purpose).encode(), "sha256")

    def headroom(self, request: Request) -> int:
        """How many labs' answers of this size must fit into a sum.

        Refusing a number as too large tells on this lab alone, so a lab that blurs keeps the limit a little secret.
        """
        clipped = isinstance(request, Train) and self.plan.settings.compression  # to the public limit, so never refused
        fuzzy = self.lab.policy.blur and not (self.plan.private or clipped)
        return math.ceil(
            len(self.plan.labs) * (self.secret_stream(self.provenance.asked).uniform(1, 8) if fuzzy else 1)
        )

    def state_before(self, name: str, round_number: int) -> dict[str, np.ndarray] | None:
        """What the lab kept from its last round. Under masks, only a round that its peers were also told counts."""

        def usable(origin: str) -> bool:
            return not (self.plan.secure_sums and origin) or self.lab.store.secagg_rounds.was_opened(
                self.plan.study, origin
            )

        return self.store.state_before(name, round_number, usable)

    def reserve(self) -> None:
        """Charges the whole study to the ledger, once."""
        if not self._reserved:
            self.lab.store.ledger.reserve(self.charge, self.patients, self.lab.policy.cap, self.owners)
            self._reserved = True

    def losing_bounds(self) -> int:
        """How many patients' bounds the study would end. None are lost if nothing can leave."""
        if not (self.lab.policy.can_sum(self.plan) or self.lab.policy.answers_alone):
            return 0
        return self.lab.store.ledger.losing_bounds(self.charge, self.patients, self.owners)

    def kept_name(self, what: str, split: str, member: int) -> str:
        """A name for kept rows that changes with the split's images, since rows match them by position."""
        images = self.unblurred(split)
        digest = hashlib.sha256(images.owners.tobytes() + images.labels.tobytes() + images.digests.tobytes())
        return f"{what}-{split}-{member}-{digest.hexdigest()[:32]}"

    def memory(self, member: int) -> dict[Any, Any]:
        """A cache in memory. It lasts until another backbone's turn, or another choice of images."""
        key = (member, self._blur, len(self.splits["train"]))
        if key not in self._memory:
            self._memory.clear()
        return self._memory.setdefault(key, {})

    def keep_rows(self, what: str, member: int, rows: np.ndarray, split: str = "train") -> None:
        """Stores a backbone's features, or something made from them: a row for each image."""
        self.store.keep(self._rows_name(what, member, split), {"features": np.ascontiguousarray(rows)})
        self._memory.clear()

    def rows(self, what: str, member: int, split: str = "train", order: Literal["C", "F"] = "C") -> np.ndarray:
        """What `keep_rows` kept, for this view's images."""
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
        """The ledger's names of all who take part."""
        return {str(owner) for split in self.splits.values() for owner in split.owners}

    @property
    def owners(self) -> dict[str, str]:
        """Each image's patient, by the image's digest."""
        return {digest: name for split in self.splits.values() for digest, name in split.owners_by_digest().items()}

    @property
    def charge(self) -> Charge:
        """What the study costs each patient."""
        privacy = self.plan.settings.privacy
        if privacy.epsilon is None:
            return Charge(self.plan.study, self.approved.digest())
        cost, curve = price(self.plan)
        return Charge(self.plan.study, self.approved.digest(), privacy.unit, cost, trust(self.plan), curve)

    def units(self, split: str) -> np.ndarray:
        """For each image, the number from 0 of the unit that differential privacy protects."""
        images = self.splits[split]
        if self.plan.settings.privacy.unit == "image":
            return np.arange(len(images))
        return np.unique(images.owners, return_inverse=True)[1]

    @property
    def store(self) -> StudyStore:
        """The study's working files."""
        return self.lab.store.study(self.plan.study, self.provenance)

    def secret_stream(self, purpose: str) -> np.random.Generator:
        """Random numbers that repeat for the same purpose, and that the coordinator cannot know."""
        return stream(self.lab.secret, purpose)

    def model(self, kind: type[Model], member: int, weights: Arrays) -> Model:
        """One of the plan's models with these weights, in evaluation mode. It is good until the next call."""
        backbone = self.plan.backbones[member]
        wanted = (backbone.architecture, backbone.part, self.lab.device, plugins.lent("backbones"))
        if getattr(_workbench, "holds", None) != wanted:
            _workbench.holds = _workbench.model = None  # free the old one first
            _workbench.model = model_of(self.plan, member, self.store.frozen).to(self.lab.device)
            _workbench.holds = wanted
        model = _workbench.model
        assert isinstance(model, kind)
        model.load_weights(weights)
        return model.eval()
