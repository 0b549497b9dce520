"""What a study has done so far, so that a killed one goes on to the same result."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import safe_open

from fedsmear.files import read_versioned, replacing, write_atomically, write_json
from fedsmear.models.weights import Weights
from fedsmear.progress import say
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import FORMAT, Plan

KEPT_WEIGHTS = ("current", "best", "average", "memory")


@dataclass
class Progress:
    """One backbone's training."""

    current: Weights
    best: Weights
    best_round: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    average: Weights = field(default_factory=dict)  # of recent rounds, in private training
    memory: Weights = field(default_factory=dict)  # what the coordinator's own optimiser keeps

    def summary(self, parameters: int) -> dict[str, Any]:
        return {"parameters": parameters, "best_round": self.best_round, "history": self.history}


class Checkpoint:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoint"

    def plan(self) -> Plan:
        return Plan.model_validate(read_versioned(self.folder / "plan.json", FORMAT))

    def keep_plan(self, plan: Plan) -> None:
        write_json(self.folder / "plan.json", plan.model_dump(mode="json"))

    def stage(self, name: str, run: Callable[[], Any]) -> Any:
        """Runs a stage unless it is done. Its result is JSON."""
        file = self.folder / f"{name}.json"
        if not file.exists():
            write_json(file, run())
        return json.loads(file.read_bytes())

    def has(self, stage: str) -> bool:
        return (self.folder / f"{stage}.json").exists()

    def cohort_of(self, question: str) -> tuple[str, ...]:
        """The labs over which a secure sum was opened, if it was."""
        file = self._cohort_file(question)
        return tuple(json.loads(file.read_bytes())) if file.exists() else ()

    def keep_cohort(self, question: str, cohort: tuple[str, ...]) -> None:
        write_json(self._cohort_file(question), cohort)

    def _cohort_file(self, question: str) -> Path:
        return self.folder / "cohorts" / hashlib.sha256(question.encode()).hexdigest()

    def kept_bytes(self) -> dict[str, dict[str, int]]:
        return json.loads((self.folder / "bytes.json").read_bytes()) if self.has("bytes") else {}

    def keep_bytes(self, totals: dict[str, dict[str, int]]) -> None:
        write_json(self.folder / "bytes.json", totals)

    def events(self) -> list[dict[str, str]]:
        file = self.folder / "events.json"
        return json.loads(file.read_bytes()) if file.exists() else []

    def record(self, event: str) -> None:
        """Tells the user now, and the report later."""
        say(event)
        entry = {"at": datetime.now(UTC).isoformat(timespec="seconds"), "event": event}
        write_json(self.folder / "events.json", [*self.events(), entry])

    def progress(self, member: int) -> Progress:
        with safe_open(self._file(member), "numpy") as file:
            weights: dict[str, Any] = {which: {} for which in KEPT_WEIGHTS}
            for name in file.offset_keys():
                which, kind = name.split(".")
                weights[which][kind] = file.get_tensor(name)
            return Progress(**weights, **json.loads(file.metadata()["progress"]))

    def keep_progress(self, member: int, progress: Progress) -> None:
        """Weights and history share one file, so that they can never disagree."""
        arrays = {
            f"{which}.{kind}": vector for which in KEPT_WEIGHTS for kind, vector in getattr(progress, which).items()
        }
        facts = json.dumps({"best_round": progress.best_round, "history": progress.history})
        with replacing(self._file(member)) as draft:
            safetensors.numpy.save_file(arrays, draft, {"progress": facts})

    def keep_head(self, member: int, kind: str, arrays: Arrays) -> None:
        write_atomically(self.folder / f"head-{member}-{kind}.safetensors", safetensors.numpy.save(dict(arrays)))

    def final(self, member: int) -> Arrays:
        """The backbone's kept weights, and the heads on it."""
        arrays = self.progress(member).best
        for file in self.folder.glob(f"head-{member}-*.safetensors"):
            arrays |= safetensors.numpy.load_file(file)
        return arrays

    def _file(self, member: int) -> Path:
        return self.folder / f"backbone-{member}.safetensors"
