"""Studies of the audit's own making, on the real gate and coordinator. They leave nothing, and charge nobody."""

import io
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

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
FRESH_LABS = (
    "lab.stores=null",
    "lab.cap_epsilon=null",
    "lab.cap_delta=null",
    "folds=null",
    "fold=null",
    "tensorboard=false",
)


class NotTested(Exception):
    """The text says why an audit does not fit this run."""


class LabRefused(UserError):
    """One of the audit's own labs did not answer."""

    @classmethod
    def check(cls, reply: Reply) -> None:
        if reply.outcome != "done":
            raise cls(f"The audit's own lab did not answer, because {reply.reason}.")


def put(gate: Gate, instruction: Instruction, attached: Arrays | None = None) -> tuple[Reply, Arrays]:
    """One letter to a gate, and what that puts on the wire."""
    text, answer = gate.handle(pack(instruction, attached))
    return Reply.model_validate_json(text), answer


def only(**splits: ImageSet) -> Splits:
    """A lab's holdings, with the other splits empty."""
    empty = next(iter(splits.values())).subset(np.array([], dtype=int))
    return dict.fromkeys(SPLITS, empty) | splits


def probabilities(bundle: Bundle, images: ImageSet) -> np.ndarray:
    """(images, models, classes): each member, and last the fused model."""
    each = images.map(partial(predict_each, bundle.model.members), len(bundle.model.members), len(bundle.classes))
    return np.concatenate([each, (np.array(bundle.model.weights) @ each)[:, None]], axis=1)


@dataclass(frozen=True)
class Bench:
    settings: Settings
    classes: tuple[str, ...]
    positive: int | None
    scratch: Path
    effort: float = 1

    def changed(self, *words: str, **parts: Any) -> "Bench":
        """Its labs are few and small, so they all train, by plain averaging."""
        parts |= {name: Settings.model_fields[name].default for name in PLAIN}
        return replace(
            self, settings=compose.settings(*FRESH_LABS, *words, base=self.settings.model_copy(update=parts))
        )

    def spec(self, labs: int) -> StudySpec:
        names = tuple(f"lab {number + 1}" for number in range(labs))
        return StudySpec(names, self.classes, self.positive, {}, uses_secure_sums(self.settings))

    def initial(self, labs: int) -> InitialState:
        return open_study(self.settings.study(), self.spec(labs))

    def labs(self, plan: Plan, held: Sequence[Splits], stores: Path) -> list[Lab]:
        dataset = {name: LocalDataset(own, True) for name, own in zip(plan.labs, held, strict=True)}
        return simulated_labs(self.settings, dataset, stores)

    @contextmanager
    def gates(self, initial: InitialState, held: Sequence[Splits], **options: Any) -> Iterator[tuple[list[Gate], Path]]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name, redirect_stderr(io.StringIO()):
            folder = Path(name)
            initial.keep(Checkpoint(folder))
            yield [Gate(lab, **options) for lab in self.labs(initial.plan, held, folder / "labs")], folder

    @contextmanager
    def federation(self, initial: InitialState, held: Sequence[Splits]) -> Iterator[Federation]:
        with self.gates(initial, held) as (gates, folder), self.coordinator(gates, folder) as federation:
            yield federation

    @contextmanager
    def coordinator(self, gates: list[Gate], folder: Path, kind: type[Federation] = Federation) -> Iterator[Federation]:
        with self._grid(gates) as grid:
            yield kind(Channel(grid), Checkpoint(folder), FaultTolerance())

    def train(self, held: Sequence[Splits]) -> Bundle:
        """The run's recipe on its first backbone, with fewer rounds if that is all the effort allows."""
        bench = self._affordable([len(own["train"]) for own in held])
        with bench.gates(bench.initial(len(held)), held) as (gates, folder), self._grid(gates) as grid:
            coordinate(grid, folder)
            return Bundle.load(folder / "model", choose_device(self.settings.device))

    def _affordable(self, sizes: Sequence[int]) -> "Bench":
        train, privacy = self.settings.train, self.settings.privacy
        a_round = sum(steps_a_round(size, train) for size in sizes if size) * train.batch_size
        rounds = math.ceil(self.effort * PIXELS_A_MODEL / (max(a_round, 1) * self.settings.image.size**2))
        steps = min(privacy.finetune_rounds, math.ceil(self.effort * PRIVATE_STEPS))
        return self.changed(
            f"train.rounds={min(train.rounds, rounds)}",
            "privacy.secure_sums=false",  # masks do not change a model
            "fusion.target_sensitivity=null",
            backbones=self.settings.backbones[:1],
            privacy=privacy.model_copy(update={"finetune_rounds": steps}),
        )

    @staticmethod
    def _grid(gates: list[Gate]) -> EmbeddedGrid:
        return EmbeddedGrid(gates, side_by_side=gates[0].lab.device.type == "cpu")
