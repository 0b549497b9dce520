"""Studies of the audit's own making, on the real gate and coordinator. They leave nothing, and charge nobody."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab, LocalDataset, Splits
from fedsmear.client.training import steps_a_round
from fedsmear.configs import compose
from fedsmear.configs.schema import Settings
from fedsmear.data.imageset import ImageSet
from fedsmear.errors import UserError
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.members import predict_each
from fedsmear.protocol.messages import Instruction, Reply, pack
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import stages_of
from fedsmear.seeds import stream
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import FaultTolerance
from fedsmear.server.federation import Federation
from fedsmear.server.planning import InitialState, StudySpec, open_study
from fedsmear.server.study import coordinate
from fedsmear.simulation.labs import simulated_labs, uses_secure_sums
from fedsmear.splits import SPLITS
from fedsmear.transport.channel import Channel
from fedsmear.transport.embedded import EmbeddedGrid

PIXELS_A_MODEL = 12_000 * 64 * 64  # what one of the audit's models may see in training, at an effort of 1
PRIVATE_STEPS = 10
PLAIN = ("strategy", "selection", "personal", "compression", "shift", "drift")
FRESH_LABS = [f"{key}=null" for key in ("lab.stores", "lab.cap_epsilon", "lab.cap_delta", "folds", "fold")]
PIXELS_A_SPLIT = 5000 * 64 * 64
FEWEST_A_SPLIT = 500
MEMORY, ROOM = Path("/dev/shm"), 4 * 2**30
Kind = TypeVar("Kind", bound=Federation)


class NotTested(Exception):
    """An audit does not fit this run. The text says why."""


class LabRefused(UserError):
    """One of the audit's own labs did not answer."""

    @classmethod
    def check(cls, reply: Reply) -> None:
        """Raises this error unless the reply is an answer."""
        if reply.outcome != "done":
            raise cls(f"The audit's own lab did not answer, because {reply.reason}.")


def put(gate: Gate, instruction: Instruction, attached: Arrays | None = None) -> tuple[Reply, Arrays]:
    """Sends one instruction to a gate, and returns all that comes back."""
    text, answer = gate.handle(pack(instruction, attached))
    return Reply.model_validate_json(text), answer


def only(**splits: ImageSet) -> Splits:
    """A lab's splits: these, and the others empty."""
    empty = next(iter(splits.values())).subset(np.array([], dtype=int))
    return dict.fromkeys(SPLITS, empty) | splits


def probabilities(bundle: Bundle, images: ImageSet) -> np.ndarray:
    """Probabilities (images, models, classes): each member's, and last the fused model's."""
    each = images.map(partial(predict_each, bundle.model.members), len(bundle.model.members), len(bundle.classes))
    return np.concatenate([each, (np.array(bundle.model.weights) @ each)[:, None]], axis=1)


@dataclass(frozen=True)
class Bench:
    """Opens and runs small studies with a run's settings, in a scratch folder. `effort` scales their size."""

    settings: Settings
    classes: tuple[str, ...]
    positive: int | None
    scratch: Path
    effort: float = 1
    names: tuple[str, ...] = ()  # of the run's labs, which a study of as many takes over

    @contextmanager
    def in_memory(self) -> Iterator["Bench"]:
        """A bench for labs that hold nothing real. A gate waits for the disk several times in each answer."""
        roomy = os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > ROOM
        with tempfile.TemporaryDirectory(dir=MEMORY if roomy else self.scratch, prefix="fedsmear-") as scratch:
            yield replace(self, scratch=Path(scratch))

    def changed(self, *words: str, **parts: Any) -> "Bench":
        """A bench with other settings or sections. Its labs are few and small, so all train, by plain averaging."""
        parts |= {name: Settings.model_fields[name].default for name in PLAIN}
        base = self.settings.model_copy(update=parts)
        return replace(self, settings=compose.settings(*FRESH_LABS, "tensorboard=false", *words, base=base))

    def spec(self, labs: int) -> StudySpec:
        """The labs and classes of a study at so many labs."""
        names = self.names if len(self.names) == labs else tuple(f"lab {number + 1}" for number in range(labs))
        return StudySpec(names, self.classes, self.positive, {}, uses_secure_sums(self.settings, len(names)))

    def initial(self, labs: int) -> InitialState:
        """The plan and starting weights of a new study at so many labs."""
        return open_study(self.settings.study(), self.spec(labs))

    def labs(self, plan: Plan, held: Sequence[Splits], stores: Path) -> list[Lab]:
        """Simulated labs that hold these splits."""
        dataset = {name: LocalDataset(own, True) for name, own in zip(plan.labs, held, strict=True)}
        return simulated_labs(self.settings, dataset, stores)

    @contextmanager
    def gates(self, initial: InitialState, held: Sequence[Splits]) -> Iterator[tuple[list[Gate], Path]]:
        """Each lab's gate and the study's folder, which lasts as long as the context."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as name, redirect_stderr(io.StringIO()):
            folder = Path(name)
            initial.keep(Checkpoint(folder))
            yield [Gate(lab) for lab in self.labs(initial.plan, held, folder / "labs")], folder

    @contextmanager
    def federation(self, initial: InitialState, held: Sequence[Splits]) -> Iterator[Federation]:
        """A federation of new labs that hold these splits."""
        with self.gates(initial, held) as (gates, folder), self.coordinator(gates, folder, Federation) as federation:
            yield federation

    @contextmanager
    def coordinator(self, gates: Sequence[Gate], folder: Path, kind: type[Kind]) -> Iterator[Kind]:
        """A federation of existing gates, whose study is in `folder`."""
        with self._grid(list(gates)) as grid:
            yield kind(Channel(grid), Checkpoint(folder), FaultTolerance())

    def train(self, held: Sequence[Splits]) -> Bundle:
        """Trains the run's recipe on its first backbone, with fewer rounds if that is all the effort allows."""
        bench = self._affordable([len(own["train"]) for own in held])
        initial = bench.initial(len(held))
        with bench.gates(initial, held) as (gates, folder), self._grid(gates) as grid:
            coordinate(grid, folder, until=stages_of(initial.plan)[-1].name)  # nobody would read its report
            return Bundle.load(folder / "model", choose_device(self.settings.device))

    def _affordable(self, sizes: Sequence[int]) -> "Bench":
        train, privacy = self.settings.train, self.settings.privacy
        a_round = sum(steps_a_round(size, train) for size in sizes if size) * train.batch_size
        rounds = math.ceil(self.effort * PIXELS_A_MODEL / (max(a_round, 1) * self.settings.image.size**2))
        steps = min(privacy.finetune_rounds, math.ceil(self.effort * PRIVATE_STEPS))
        return self.changed(
            f"train.rounds={min(train.rounds, rounds)}",
            f"privacy.secure_sums={privacy.shared}",  # masks do not change a model, but shared noise needs them
            "fusion.target_sensitivity=null",
            backbones=self.settings.backbones[:1],
            privacy=privacy.model_copy(update={"finetune_rounds": steps}),
        )

    @staticmethod
    def _grid(gates: list[Gate]) -> EmbeddedGrid:
        return EmbeddedGrid(gates, side_by_side=gates[0].lab.device.type == "cpu")


@dataclass(frozen=True)
class Population:
    """All of a run's images, with each one's split (-1 for none) and lab."""

    images: ImageSet
    splits: np.ndarray
    labs: np.ndarray
    has_patients: bool

    def sample(self, split: str, size: int, effort: float) -> np.ndarray:
        """The numbers of as many of a split's images as the effort allows, at random."""
        own = np.flatnonzero(self.splits == SPLITS.index(split))
        most = round(effort * max(FEWEST_A_SPLIT, PIXELS_A_SPLIT // size**2))
        return np.sort(stream("audit", split).permutation(own)[: max(most, 1)])

    def dealt(self, **chosen: np.ndarray) -> list[Splits]:
        """Each lab's part of some images, by the split that they are to serve as."""
        return [
            only(**{split: self.images.subset(rows[self.labs[rows] == lab]) for split, rows in chosen.items()})
            for lab in range(self.labs.max() + 1)
        ]
