"""A lab's durable state."""

import hashlib
import json
import shutil
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from safetensors import safe_open

from fedsmear.client.corrections import Corrections
from fedsmear.client.patients import PatientRecords
from fedsmear.client.release_log import ReleaseLog
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.database import Database
from fedsmear.errors import Refusal, UserError
from fedsmear.files import make_folder, read_versioned, write_atomically, write_json
from fedsmear.privacy.ledger import Ledger
from fedsmear.privacy.secure_aggregation import SecAggRounds
from fedsmear.protocol.part import Part
from fedsmear.protocol.plan import Plan
from fedsmear.sealed import read_arrays, reading, write_arrays
from fedsmear.version import __version__

FORMAT = 1
GROUPINGS_FORMAT = 1
TABLES = {
    "answers": "study TEXT NOT NULL, release TEXT NOT NULL, content TEXT NOT NULL, times INTEGER NOT NULL, "
    "PRIMARY KEY (study, release, content)",
    "first_audience": "only INTEGER PRIMARY KEY CHECK (only = 1), audience TEXT NOT NULL",
}
TIMES = "SELECT TOTAL(times) FROM answers WHERE (study, release) = (?, ?)"


@dataclass
class Provenance:
    """The requests behind an answer: a handler that reads kept features or scores takes on their digests."""

    asked: str = ""  # the digests of the plan and the request
    read: set[str] = field(default_factory=set)

    def digest(self) -> str:
        """One digest of the request and of all that was read for it."""
        return hashlib.sha256(json.dumps([self.asked, sorted(self.read)]).encode()).hexdigest()


class Store:
    """A lab's databases, error log and cache, in a folder that only its owner can enter."""

    def __init__(self, folder: Path, ledger: Ledger | None = None) -> None:
        make_folder(folder, 0o700)
        self.cache, self.errors, self.personal = folder / "cache", folder / "errors.log", folder / "personal"
        self.ledger = ledger or Ledger(folder / "ledger.sqlite")
        self.secagg_rounds = SecAggRounds(folder / "attempts.sqlite")
        self.answers = AnswerCounts(folder / "answers.sqlite")
        self.releases = ReleaseLog(folder / "releases.sqlite")
        self.patients = PatientRecords(folder / "patients.sqlite")
        self._groupings = folder / "groupings.json"

    @cached_property
    def corrections(self) -> Corrections:
        """The decisions on labels, which only a real lab has."""
        return Corrections(self.cache.with_name("corrections.sqlite"))

    def note_error(self, error: BaseException) -> None:
        """Appends to errors.log, which never leaves the lab."""
        text = f"{error}\n" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
        with suppress(OSError), self.errors.open("a", errors="backslashreplace") as log:
            log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}")

    def first_groupings(self, offer: list[str]) -> list[str]:
        """Digests of the only columns by which the lab gives exact scores. They are `offer` if it has given none."""
        if not self._groupings.exists():
            write_json(self._groupings, {"format": GROUPINGS_FORMAT, "exact": offer})
        with reading(self._groupings):
            return list(read_versioned(self._groupings, GROUPINGS_FORMAT)["exact"])

    def keep_personal(self, study: str, save: Callable[[Path], None]) -> None:
        """Keeps a study's personal model, which `save` writes into a folder."""
        save(self.personal / study)

    def forget_rows(self) -> None:
        """Drops every image's kept features and scores. A running study has them worked out again."""
        for file in [*self.cache.glob("*/features-*"), *self.cache.glob("*/scores-*")]:
            file.unlink(missing_ok=True)

    def study(self, study: str, provenance: Provenance | None = None) -> "StudyStore":
        """One study's working state, as seen by the request that has this provenance."""
        return StudyStore(self.cache / study, provenance or Provenance())


class StudyStore:
    """Working state of one study. It outlives a restart, and is dropped when the study closes.

    What is kept is stamped with the provenance of the request at hand, and passes that on to whoever recalls it.
    """

    def __init__(self, folder: Path, provenance: Provenance) -> None:
        self._folder, self._provenance = folder, provenance

    def plan(self) -> Plan | None:
        """The study's kept plan, if it has one."""
        file = self._folder / "plan.json"
        with reading(file):
            return _parse_plan(file.read_bytes()) if file.exists() else None

    def keep_plan(self, plan: Plan, choice: RecipeChoice | None = None) -> None:
        """Stores the plan."""
        write_atomically(self._folder / "plan.json", plan.model_dump_json().encode())
        if choice:
            write_atomically(self._folder / "choice.json", choice.model_dump_json().encode())
        if not self.is_joined():
            write_atomically(self._folder / f"{__version__}.joined", b"")

    def is_joined(self) -> bool:
        """Whether this very release has taken an invitation to the study, and so has met a coordinator of its own."""
        return (self._folder / f"{__version__}.joined").exists()

    def choice(self) -> RecipeChoice | None:
        """The recipe that the lab has been told, which cannot change."""
        with reading(file := self._folder / "choice.json"):
            return RecipeChoice.model_validate_json(file.read_bytes()) if file.exists() else None

    def keep(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores arrays under `name`, stamped with the request's provenance."""
        write_arrays(self._folder / f"{name}.safetensors", arrays, origin=self._provenance.digest())

    def has(self, name: str) -> bool:
        """Whether anything is kept under `name`."""
        return (self._folder / f"{name}.safetensors").exists()

    def is_current(self, name: str) -> bool:
        """Whether `name` was kept for this very request, so that working it out again would give the same."""
        return self.has(name) and self.origin(name) == self._provenance.digest()

    def origin(self, name: str) -> str:
        """The provenance stamp of `name`, which is empty on what an earlier release kept."""
        with reading(path := self._folder / f"{name}.safetensors"), safe_open(path, "numpy") as file:
            return str((file.metadata() or {}).get("origin", ""))

    def recall(self, name: str) -> dict[str, np.ndarray]:
        """The arrays kept under `name`. Their stamp joins the request's provenance."""
        self._provenance.read.add(self.origin(name))
        return self.load(name)

    def load(self, name: str) -> dict[str, np.ndarray]:
        """The arrays without their stamp, for what is the lab's own affair and differs from lab to lab."""
        return read_arrays(self._folder / f"{name}.safetensors", required=False)[0]

    def frozen(self, part: Part) -> np.ndarray:
        """A model's frozen weights. They need no stamp, since the plan holds their digest."""
        return self.load(part.file)["frozen"]

    def forget_draws(self, release: str, before: int) -> None:
        """Deletes a release's noised answers numbered below `before`. A resumed study asks only for the latest."""
        for file in (self._folder / "draws" / release).glob("[0-9]*.safetensors"):
            if int(file.name.partition("-")[0]) < before:
                file.unlink(missing_ok=True)

    def state_before(self, name: str, round_number: int, usable: Callable[[str], bool]) -> dict[str, np.ndarray] | None:
        """The state of the last earlier round whose origin is `usable`. Being asked for a round commits that one.

        A round that is asked again starts afresh. Going back is refused: a later round would then repeat differently at
        this lab alone, and show it.
        """
        folder = self._folder / name
        if any(int(file.stem) > round_number for file in folder.glob("*.asked")):
            raise Refusal("it has already gone on to a later round")
        write_atomically(folder / f"{round_number}.asked", b"")
        earlier = sorted(int(file.stem) for file in folder.glob("*.safetensors"))
        earlier = [number for number in earlier if number < round_number]
        last = next((number for number in reversed(earlier) if usable(self.origin(f"{name}/{number}"))), None)
        for number in set(earlier) - {last}:
            (folder / f"{number}.safetensors").unlink()
        return None if last is None else self.load(f"{name}/{last}")

    def state_origins(self, name: str) -> list[str]:
        """The origins of the states among which `state_before` chooses."""
        return [self.origin(f"{name}/{file.stem}") for file in (self._folder / name).glob("*.safetensors")]

    def keep_state(self, name: str, round_number: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores the state after a round, for `state_before`."""
        self.keep(f"{name}/{round_number}", arrays)

    def drop(self) -> None:
        """Deletes all of the study's working state."""
        shutil.rmtree(self._folder, ignore_errors=True)


@lru_cache(maxsize=4)  # the file is read for every request
def _parse_plan(text: bytes) -> Plan:
    return Plan.model_validate_json(text)


class AnswerCounts:
    """A lab's durable record of its exact answers: how many of each kind it gave, and for whom."""

    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def count(self, study: str, release: str, content: str, times: int, most: int) -> None:
        """Counts an answer, or refuses one that would pass `most`. The same content again tells nothing new."""
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", (study, release, content, times))
            if sql.execute(TIMES, (study, release)).fetchone()[0] > most:
                raise Refusal(f"it has answered `{release}` as often as the approved plan allows")

    def times(self, study: str, release: str) -> int:
        """How often the study has had this release."""
        return int(self._database.rows(TIMES, study, release)[0][0])

    def first_audience(self, offer: str) -> str:
        """The labs and images, as a digest, for which the lab first gave an exact answer. That is `offer` if none."""
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO first_audience VALUES (1, ?)", (offer,))
            return str(sql.execute("SELECT audience FROM first_audience").fetchone()[0])
