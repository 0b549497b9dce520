"""What a study has done so far, so that a killed one goes on to the same result."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import safe_open

from fedsmear.files import read_versioned, write_atomically, write_json
from fedsmear.models.network import Weights
from fedsmear.protocol.plan import FORMAT, Plan


@dataclass
class Progress:
    """One backbone's training."""

    current: Weights
    best: Weights
    best_round: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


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

    def progress(self, member: int) -> Progress:
        with safe_open(self._file(member), "numpy") as file:
            current, best = (
                {kind: file.get_tensor(f"{which}.{kind}") for kind in ("parameters", "buffers")}
                for which in ("current", "best")
            )
            return Progress(current, best, **json.loads(file.metadata()["progress"]))

    def keep_progress(self, member: int, progress: Progress) -> None:
        """Weights and history share one file, so that they can never disagree."""
        arrays = {
            f"{which}.{kind}": vector
            for which in ("current", "best")
            for kind, vector in getattr(progress, which).items()
        }
        facts = json.dumps({"best_round": progress.best_round, "history": progress.history})
        write_atomically(self._file(member), safetensors.numpy.save(arrays, {"progress": facts}))

    def _file(self, member: int) -> Path:
        return self.folder / f"backbone-{member}.safetensors"
