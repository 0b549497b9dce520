"""A study's progress, which its process keeps in a small file for any other to read."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Self

from pydantic import BaseModel

from fedsmear.configs.validation import validated
from fedsmear.errors import UserError
from fedsmear.files import read_versioned, write_json
from fedsmear.server.deploy.register import Register, now
from fedsmear.server.observer import LabState, Observer

FORMAT = 1
MOST_POINTS, MOST_EVENTS = 200, 200


class LabProgress(BaseModel):
    """Where one lab stands in a study."""

    state: LabState = "asked"
    reason: str = ""

    @property
    def why(self) -> str:
        """The reason, where it says more than the state."""
        return "" if self.state == "waiting" else self.reason


class Progress(BaseModel):
    """How far a study has come. Of a cross-validation, it is that of the latest fold."""

    format: int = FORMAT
    study: str = ""  # the plan's id, by which labs know it
    fold: int | None = None
    labs: dict[str, LabProgress] = {}
    stage: str = ""  # none until every lab has approved
    stages: list[str] = []
    round: int = 0  # over all its models
    rounds: int = 0
    training_ends: datetime | None = None  # at the pace so far, unless it stops early
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}  # rounds and values, by figure and model
    events: list[tuple[datetime, str]] = []

    @classmethod
    def of(cls, register: Register, number: int) -> Self:
        """A study's, which is blank if it has not had a turn."""
        with suppress(UserError, FileNotFoundError):
            return validated(cls, read_versioned(register.folder_of(number) / "progress.json", FORMAT))
        return cls()

    def labs_that(self, *states: LabState) -> list[str]:
        """The labs in any of these states."""
        return [name for name, lab in self.labs.items() if lab.state in states]


class Tracker(Observer):
    """Keeps a study's progress as it goes. `on_waiting` hears how long it has waited to begin."""

    def __init__(self, register: Register, number: int, on_waiting: Callable[[float], None] = lambda _: None) -> None:
        self.progress, self._on_waiting = Progress.of(register, number), on_waiting
        self._file = register.folder_of(number) / "progress.json"
        self._since: tuple[float, int] | None = None  # when this process began to train, and at which round

    def _keep(self) -> None:
        write_json(self._file, self.progress.model_dump(mode="json"))

    def begin(self, study: str, labs: tuple[str, ...], fold: int | None) -> None:
        """The labs are about to be asked for this plan, for the first time or again."""
        if not (again := self.progress.study == study):
            asked = {lab: LabProgress() for lab in labs}
            self.progress = Progress(study=study, fold=fold, labs=asked, events=self.progress.events)
        self.progress.training_ends = self._since = None
        self.event(
            "It goes on from where it stopped." if self.progress.stage else f"The labs are asked{' again' * again}."
        )

    def stage(self, name: str, stages: list[str]) -> None:
        self.progress.stage, self.progress.stages, self.progress.training_ends = name, stages, None
        self._keep()

    def lab(self, lab: str, state: LabState, reason: str = "") -> None:
        before, self.progress.labs[lab] = self.progress.labs[lab], LabProgress(state=state, reason=reason)
        if state != before.state and state in ("approved", "declined") and not self.progress.stage:
            self.event(f"{lab} has {state}.")
        elif self.progress.labs[lab] != before:
            self._keep()

    def event(self, text: str) -> None:
        self.progress.events = [*self.progress.events, (now(), text)][-MOST_EVENTS:]
        self._keep()

    def round(self, model: str, history: list[dict[str, Any]], done: int, total: int) -> None:
        progress = self.progress
        progress.round, progress.rounds = done, total
        began, first = self._since = self._since or (time.monotonic(), done)
        if done > first:
            left = (time.monotonic() - began) / (done - first) * (total - done)
            progress.training_ends = now() + timedelta(seconds=round(left))
        for figure in dict.fromkeys(key for entry in history for key in entry):
            points = [(entry["round"], entry[figure]) for entry in history if _is_figure(entry.get(figure))]
            if points:
                progress.curves.setdefault(figure, {})[model] = points[:: -math.ceil(len(points) / MOST_POINTS)][::-1]
        self._keep()

    def waited(self, seconds: float) -> None:
        self._on_waiting(seconds)


def _is_figure(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)
