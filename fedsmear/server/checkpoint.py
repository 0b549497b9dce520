"""What a study has done so far, so that a killed one goes on to the same result."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.files import check_format
from fedsmear.models.weights import Weights
from fedsmear.progress import say
from fedsmear.protocol.part import Part
from fedsmear.protocol.plan import FORMAT, Plan, PlannedBackbone
from fedsmear.protocol.results import TrainingSummary
from fedsmear.protocol.task import RECIPE_STAGE
from fedsmear.sealed import damaged, is_sealed, read_arrays, read_sealed, reading, write_arrays, write_sealed

KEPT_WEIGHTS = ("current", "best", "average", "memory")
STAGE_RESULT = (dict, type(None))


@dataclass
class TrainingState:
    """One backbone's weights and history, between rounds."""

    current: Weights
    best: Weights
    best_round: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    average: Weights = field(default_factory=dict)  # of recent rounds, in private training
    memory: Weights = field(default_factory=dict)  # what the coordinator's own optimiser keeps

    def summary(self, backbone: PlannedBackbone) -> TrainingSummary:
        """What metrics.json says of it."""
        summary = TrainingSummary(parameters=backbone.all_parameters, best_round=self.best_round, history=self.history)
        if backbone.part:
            summary["trained_parameters"] = backbone.parameters
        return summary


class Checkpoint:
    """A study's progress on disk. Each file carries a checksum, and is replaced whole."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "checkpoint"
        self._plan_file = self.folder / "plan.json"

    @cached_property
    def _sealed(self) -> bool:
        """False for a study that an earlier release began, whose files have no checksums."""
        with reading(self._plan_file):
            return not self._plan_file.exists() or is_sealed(json.loads(self._plan_file.read_bytes()))

    def _read(self, file: Path, kind: type | tuple[type, ...] = STAGE_RESULT) -> Any:
        if not isinstance(content := read_sealed(file, self._sealed), kind):
            raise damaged(file)
        return content

    def verify(self) -> None:
        """Reads every file, so that damage is found at once, before images are read or labs are asked."""
        for candidate, recipe in zip_longest((plan := self.plan()).candidates(), plan.settings.recipes):
            for member in range(len(candidate.backbones)):
                self.state(member, recipe.name if recipe else None)
            for part in candidate.parts.values():
                self.frozen(part)
        for file in self.folder.glob("[!.]*.json"):
            self._read(file, list if file.stem == "events" else STAGE_RESULT)
        for file in self.folder.glob("cohorts/[!.]*"):
            self._read(file, list)
        for file in self.folder.glob("head-*"):
            read_arrays(_present(file.with_suffix(".safetensors")), self._sealed)

    def plan(self) -> Plan:
        """The plan that runs: the approved one, following the census's choice once there is one."""
        with reading(self.folder / f"{RECIPE_STAGE}.json"):
            return self.approved().following(self.choice())

    def choice(self) -> RecipeChoice | None:
        """The recipe that the census chose, if it had to and has."""
        return RecipeChoice.of(self.stage(RECIPE_STAGE, dict)) if self.has(RECIPE_STAGE) and self._has_recipes else None

    @cached_property
    def _has_recipes(self) -> bool:
        return bool(self.approved().alternatives)

    def approved(self) -> Plan:
        """The plan that the labs approve."""
        stored = self._read(_present(self._plan_file))
        with reading(self._plan_file):
            check_format(self._plan_file, stored["format"], FORMAT)
            return Plan.model_validate(stored)

    def keep_plan(self, plan: Plan) -> None:
        """Stores the plan."""
        write_sealed(self._plan_file, plan.model_dump(mode="json"))

    def stage(self, name: str, run: Callable[[], Any]) -> Any:
        """Runs a stage unless it is done. Its result is a JSON object, or None."""
        file = self.folder / f"{name}.json"
        if not file.exists():
            write_sealed(file, run())
        return self._read(file)

    def has(self, stage: str) -> bool:
        """Whether a stage is done."""
        return (self.folder / f"{stage}.json").exists()

    def cohort_of(self, question: str) -> tuple[str, ...]:
        """The labs over which a secure sum was opened, if it was."""
        file = self._cohort_file(question)
        return tuple(self._read(file, list)) if file.exists() else ()

    def keep_cohort(self, question: str, cohort: tuple[str, ...]) -> None:
        """Stores the labs over which a question is summed."""
        write_sealed(self._cohort_file(question), cohort)

    def _cohort_file(self, question: str) -> Path:
        return self.folder / "cohorts" / hashlib.sha256(question.encode()).hexdigest()

    def kept_bytes(self) -> dict[str, dict[str, int]]:
        """The bytes that each lab had sent and received when last counted."""
        return self._read(self.folder / "bytes.json", dict) if self.has("bytes") else {}

    def keep_bytes(self, totals: dict[str, dict[str, int]]) -> None:
        """Stores those counts."""
        write_sealed(self.folder / "bytes.json", totals)

    def events(self) -> list[dict[str, str]]:
        """What has been recorded, in order."""
        file = self.folder / "events.json"
        return self._read(file, list) if file.exists() else []

    def record(self, event: str) -> None:
        """Tells the user now, and the report later."""
        say(event)
        entry = {"at": datetime.now(UTC).isoformat(timespec="seconds"), "event": event}
        write_sealed(self.folder / "events.json", [*self.events(), entry])

    def state(self, member: int, recipe: str | None = None) -> TrainingState:
        """One backbone's training so far."""
        arrays, notes = read_arrays(_present(file := self._file(member, recipe)), self._sealed)
        with reading(file):
            weights: dict[str, Any] = {which: {} for which in KEPT_WEIGHTS}
            for name, array in arrays.items():
                which, kind = name.split(".")
                weights[which][kind] = array
            return TrainingState(**weights, **json.loads(notes["progress"]))

    def keep_state(self, member: int, state: TrainingState, recipe: str | None = None) -> None:
        """Stores weights and history in one file, so that they can never disagree."""
        arrays = {f"{which}.{kind}": vector for which in KEPT_WEIGHTS for kind, vector in getattr(state, which).items()}
        facts = json.dumps({"best_round": state.best_round, "history": state.history})
        write_arrays(self._file(member, recipe), arrays, progress=facts)

    def frozen(self, part: Part) -> np.ndarray:
        """A model's frozen weights, which its rounds leave out."""
        return read_arrays(_present(self.folder / f"{part.file}.safetensors"))[0]["frozen"]

    def keep_frozen(self, part: Part, frozen: np.ndarray) -> None:
        """Stores them, once."""
        write_arrays(self.folder / f"{part.file}.safetensors", {"frozen": frozen})

    def keep_head(self, member: int, kind: str, arrays: Arrays) -> None:
        """Stores a fitted head."""
        write_arrays(self.folder / f"head-{member}-{kind}.safetensors", arrays)

    def final(self, member: int) -> Arrays:
        """The backbone's kept weights, and the heads on it."""
        arrays = self.state(member).best
        for file in self.folder.glob(f"head-{member}-*.safetensors"):
            arrays |= read_arrays(file, self._sealed)[0]
        return arrays

    def _file(self, member: int, recipe: str | None = None) -> Path:
        if choice := self.choice():
            recipe = choice.name
        return self.folder / f"backbone-{member}{f'-{recipe}' if recipe else ''}.safetensors"


def _present(file: Path) -> Path:
    if not file.is_file():
        raise damaged(file, "missing")
    return file
