"""The coordinator's register of studies, which is also its queue. Each study has a numbered folder in `studies/`."""

import fcntl
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from fedsmear.configs.base import Frozen
from fedsmear.configs.validation import validated
from fedsmear.errors import UserError, brief
from fedsmear.files import make_folder, parse_versioned, write_json
from fedsmear.folders import remove
from fedsmear.runfolder import RunFolder
from fedsmear.transport.superlink.home import CoordinatorHome

FORMAT = 1
# `waiting` has stood aside until its labs approve. `stopped` was run from a terminal, and ended part-way.
State = Literal["queued", "waiting", "running", "finished", "failed", "declined", "cancelled", "stopped"]
OPEN: tuple[State, ...] = ("queued", "waiting", "running")


def now() -> datetime:
    """The time, to the second."""
    return datetime.now(UTC).replace(microsecond=0)


class Study(Frozen):
    """One entry of the register."""

    format: int = FORMAT
    id: int
    key: str  # also in its run.json, so that a run is known wherever it is moved, and no other is taken for it
    submitted: datetime
    run: Path  # its folder, which it has from its first turn
    settings: dict[str, Any]  # as `DeployedSettings` dumps them, with the labs and classes filled in
    positive: int | None = None
    state: State = "queued"
    reason: str = ""  # for how it ended
    in_queue: bool = True  # else a terminal runs it, and it does not resume by itself
    waiting_since: datetime | None = None
    to_reach: tuple[str, ...] = ()  # labs whose approval it waits for, or that have yet to hear that it is off

    @property
    def title(self) -> str:
        """What people call it."""
        return str(self.settings.get("title") or f"Study {self.id}")

    @property
    def labs(self) -> tuple[str, ...]:
        """Those that it asks."""
        return tuple(self.settings.get("labs", ()))

    @property
    def is_open(self) -> bool:
        """Whether it has yet to end."""
        return self.state in OPEN

    @property
    def is_private(self) -> bool:
        """Whether it has differential privacy."""
        return bool(self.settings["privacy"]["epsilon"])

    def held_back_by(self, studies: Iterable["Study"]) -> "Study | None":
        """An earlier private study that could never run after this one, which takes away its patients' bounds."""
        earlier = (each for each in studies if each.id < self.id and each.is_open and {*each.labs} & {*self.labs})
        return next((each for each in earlier if each.is_private and not self.is_private), None)

    @property
    def has_run(self) -> bool:
        """Whether its folder is there, and is still its own."""
        with suppress(UserError, OSError):
            return RunFolder(self.run).facts().get("key") == self.key
        return False


@lru_cache(maxsize=4096)  # the queue looks every second
def _parsed(content: bytes, file: Path, home: Path) -> Study:
    study = validated(Study, parse_versioned(content, file, FORMAT), file)
    return study.model_copy(update={"run": home / study.run})


class Register:
    """The studies of one coordinator. Any number of processes may use it at once."""

    def __init__(self, home: CoordinatorHome) -> None:
        self.home, self._folder = home, home.folder / "studies"

    def folder_of(self, number: int) -> Path:
        """Where a study's entry, progress and log are."""
        return self._folder / str(number)

    def _numbers(self) -> list[int]:
        return sorted(int(each.name) for each in self._folder.glob("*") if each.name.isdecimal())

    def studies(self) -> list[Study]:
        """Every study, oldest first. Those that are `damaged` are left out."""
        found = []
        for number in self._numbers():
            with suppress(UserError, FileNotFoundError):
                found.append(self.get(number))
        return found

    def next_in_line(self) -> Study | None:
        """The oldest queued study that nothing holds back."""
        every = self.studies()
        return next((study for study in every if study.state == "queued" and not study.held_back_by(every)), None)

    def damaged(self) -> dict[int, str]:
        """What is wrong with each entry that cannot be read, by its number. The queue passes these by."""
        faults = {}
        for number in self._numbers():
            try:
                self._stored(number)
            except (UserError, FileNotFoundError) as error:
                if (self.folder_of(number) / "study.json").exists():  # else it is just being entered or forgotten
                    faults[number] = str(error)
        return faults

    def _stored(self, number: int | str) -> Study:
        known = str(number).isdecimal() and len(str(number)) < 10
        if not known or not (file := self.folder_of(int(number)) / "study.json").exists():
            raise UserError(f"There is no study {brief(number, 40)}. `fedsmear coordinator studies` lists them.")
        return _parsed(file.read_bytes(), file, self.home.folder)

    def get(self, number: int | str) -> Study:
        """A study as it stands: one whose process has died is no longer running."""
        study = self._stored(number)
        if study.is_open and self.is_held(study.id):
            return study.model_copy(update={"state": "running"})
        if study.state == "running":
            return study.model_copy(update={"state": "queued" if study.in_queue else "stopped"})
        return study

    def add(self, settings: dict[str, Any], run: Path | None = None, key: str = "", **more: Any) -> Study:
        """Enters a study last. If one has this `key` already, that is returned instead."""
        with self.changing():
            if same := next((study for study in self.studies() if study.key == key), None):
                return same
            number = max(self._numbers(), default=0) + 1
            key, run = key or secrets.token_hex(8), run or self.folder_of(number) / "run"
            return self.keep(Study(id=number, key=key, submitted=now(), run=run, settings=settings, **more))

    def changing(self) -> AbstractContextManager[object]:
        """Keeps others from changing the register, between reading an entry and keeping it."""
        make_folder(self._folder)
        return FileLock(self._folder / "lock", is_singleton=True)

    def keep(self, study: Study, **changes: Any) -> Study:
        """Stores a study with these changes. A run inside the home is named from there, so the home may move."""
        study = study.model_copy(update=changes)
        run = study.run.relative_to(self.home.folder) if study.run.is_relative_to(self.home.folder) else study.run
        write_json(self.folder_of(study.id) / "study.json", study.model_dump(mode="json") | {"run": str(run)})
        return study

    def change(self, number: int, only_if: tuple[State, ...] = (), **changes: Any) -> Study:
        """Changes a study, unless its state is no longer one of `only_if`."""
        with self.changing():
            study = self.get(number)
            return study if only_if and study.state not in only_if else self.keep(study, **changes)

    def forget(self, number: int) -> None:
        """Removes a study that never began."""
        remove(self.folder_of(number))

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """Marks a study as this process's. The system lets go however the process ends."""
        try:
            held = FileLock(self.folder_of(number) / "lock").acquire(timeout=2)  # `is_held` takes it for a moment
        except Timeout as error:
            raise UserError(
                f"Another process is working on {self.get(number).run}. Wait for it, or stop it."
            ) from error
        with held:
            yield

    def is_held(self, number: int) -> bool:
        """Whether a process is working on a study."""
        with suppress(FileNotFoundError), (self.folder_of(number) / "lock").open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that two who look do not see each other
            except BlockingIOError:
                return True
        return False
