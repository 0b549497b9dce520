"""A record of all that left the lab, and of what its staff decided.

Each entry's hash covers the one before, and goes out as a receipt.
"""

import hashlib
import json
import secrets
import sqlite3
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from fedsmear.configs.base import Frozen
from fedsmear.configs.description import Description
from fedsmear.database import Database
from fedsmear.errors import UserError

FORMAT = 2
TABLES = {"entries": "number INTEGER PRIMARY KEY, entry TEXT NOT NULL, receipt TEXT NOT NULL"}
DECISION = "decision"  # the kind of entry that records one. It is no message, and never leaves
# A tampered entry need not be JSON, and it is for `verified` to say so.
STUDY, KIND = (f"CASE WHEN json_valid(entry) THEN json_extract(entry, '$.{key}') END" for key in ("study", "kind"))
INDEXES = {"by_study": f"entries ({STUDY})", "decisions": f"entries ({STUDY}) WHERE {KIND} = '{DECISION}'"}
DECISIONS = f"SELECT number, entry, receipt FROM entries INDEXED BY decisions WHERE {KIND} = '{DECISION}'"
LAST_DECISION = f"{DECISIONS} AND {STUDY} = ? ORDER BY number DESC LIMIT 1"
Entry = dict[str, Any]
NOTHING_SENT: Entry = dict(outcome="done", reason="", bytes=0, sha256=None, data=False, masked=False, epsilon=None)


class Decision(Frozen):
    """What a person decided about a study, and what they had been shown."""

    verdict: Literal["approved", "declined", "left"]
    name: str
    reason: str = ""
    shares_reason: bool = False  # with the coordinator
    code: str = ""  # of the page
    losing_bounds: int = 0  # the patients whose bound an approval gave up
    plan: str = ""  # its digest
    description: Description = Description()
    terms: str = ""  # the page's text, as HTML


class Record(Decision):
    """A decision as it stands in the log."""

    study: str
    at: str
    number: int
    receipt: str


class Overtaken(UserError):
    """A decision made from a page that is out of date."""

    def __init__(self) -> None:
        super().__init__("Nothing was recorded: the request changed, or someone else decided, while you were reading.")


def _chain(previous: str, entry: str) -> str:
    return hashlib.sha256((previous + entry).encode()).hexdigest()


class ReleaseLog:
    """The hash chain of a lab's replies, in SQLite."""

    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES, INDEXES)

    def add(self, facts: dict[str, Any]) -> str:
        """Appends an entry, and returns its receipt. A notice that only repeats the last one is kept once."""
        with self._database.transaction() as sql:
            return _append(sql, facts)

    def decide(self, study: str, decision: Decision, after: int | None = None) -> Record:
        """Appends a decision. With `after`, only if that is the number of the study's last one, or 0 for none."""
        # The receipt leaves. Without the salt, the coordinator could try names and reasons until one gave it.
        own = {DECISION: decision.model_dump(), "salt": secrets.token_hex(16)}
        facts = {"study": study, "kind": DECISION} | NOTHING_SENT
        with self._database.transaction() as sql:
            if after not in (None, (sql.execute(LAST_DECISION, (study,)).fetchone() or [0])[0]):
                raise Overtaken
            _append(sql, facts | own)
            return _record(*sql.execute(LAST_DECISION, (study,)).fetchone())

    def last_decision(self, study: str) -> Record | None:
        """The decision about a study that stands."""
        return next((_record(*row) for row in self._database.rows(LAST_DECISION, study)), None)

    def decisions(self, study: str | None = None) -> list[Record]:
        """The decisions about one study or all, the latest first."""
        rows = self._database.rows(f"{DECISIONS} AND {STUDY} = ?", study) if study else self._database.rows(DECISIONS)
        return [_record(*row) for row in sorted(rows, reverse=True)]

    def latest(self) -> dict[str, Entry]:
        """The last entry of each study, the latest first. It steps through the index from one study to the next."""
        step = f"SELECT entry, number FROM entries WHERE {STUDY} < ? ORDER BY {STUDY} DESC, number DESC LIMIT 1"
        found, study = {}, "~"  # which comes after every id
        with self._database.transaction() as sql:
            while row := sql.execute(step, (study,)).fetchone():
                entry = json.loads(row[0]) | {"number": row[1]}
                found[study := entry["study"]] = entry
        return dict(sorted(found.items(), key=lambda pair: -pair[1]["number"]))

    def entries(self, study: str) -> list[Entry]:
        """One study's entries with their numbers, oldest first. They are not verified."""
        rows = self._database.rows(f"SELECT number, entry FROM entries WHERE {STUDY} = ? ORDER BY number", study)
        return [json.loads(entry) | {"number": number} for number, entry in rows]

    def verified(self) -> list[dict[str, Any]]:
        """Every entry, with its receipt. A cut-off end shows only against a receipt that someone else holds."""
        return [json.loads(entry) | {"receipt": receipt} for _, entry, receipt in self._verified_rows()]

    def last_sent(self) -> Entry | None:
        """The last entry that is no decision, once the whole chain is verified."""
        entries = (json.loads(entry) for _, entry, _ in reversed(self._verified_rows()))
        return next((entry for entry in entries if entry["kind"] != DECISION), None)

    def _verified_rows(self) -> list[tuple[int, str, str]]:
        rows = self._database.rows("SELECT number, entry, receipt FROM entries ORDER BY number")
        head = ""
        for number, entry, receipt in rows:
            head = _chain(head, entry)
            if head != receipt:
                raise UserError(f"The release log was changed at or just before entry {number}.")
        return rows


def _append(sql: sqlite3.Connection, facts: Entry) -> str:
    last, head = sql.execute("SELECT entry, receipt FROM entries ORDER BY number DESC").fetchone() or ("{}", "")
    if facts["outcome"] != "done" and json.loads(last) | {"at": None} == facts | {"at": None}:
        return str(head)
    entry = json.dumps({"at": datetime.now(UTC).isoformat(timespec="seconds")} | facts)
    sql.execute("INSERT INTO entries (entry, receipt) VALUES (?, ?)", (entry, _chain(head, entry)))
    return _chain(head, entry)


def _record(number: int, text: str, receipt: str) -> Record:
    entry = json.loads(text)
    return Record(**entry[DECISION], study=entry["study"], at=entry["at"], number=number, receipt=receipt)
