"""A lab's durable state."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedsmear.files import write_atomically
from fedsmear.protocol.plan import Plan


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def study(self, study: str) -> "StudyStore":
        return StudyStore(self.folder / "studies" / study)


class StudyStore:
    """Working state of one study. It outlives a restart, and is dropped when the study closes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def plan(self) -> Plan | None:
        file = self._folder / "plan.json"
        return Plan.model_validate_json(file.read_bytes()) if file.exists() else None

    def keep_plan(self, plan: Plan) -> None:
        write_atomically(self._folder / "plan.json", plan.model_dump_json().encode())

    def keep(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        write_atomically(self._folder / f"{name}.safetensors", safetensors.numpy.save(dict(arrays)))

    def recall(self, name: str) -> dict[str, np.ndarray] | None:
        file = self._folder / f"{name}.safetensors"
        return safetensors.numpy.load_file(file) if file.exists() else None

    def state_before(self, name: str, round_number: int) -> dict[str, np.ndarray] | None:
        """Being asked for a round commits the one before it. A round that is asked again starts afresh."""
        earlier = sorted(int(file.stem) for file in (self._folder / name).glob("*.safetensors"))
        earlier = [number for number in earlier if number < round_number]
        for number in earlier[:-1]:
            (self._folder / name / f"{number}.safetensors").unlink()
        return self.recall(f"{name}/{earlier[-1]}") if earlier else None

    def keep_state(self, name: str, round_number: int, arrays: Mapping[str, np.ndarray]) -> None:
        self.keep(f"{name}/{round_number}", arrays)

    def drop(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
