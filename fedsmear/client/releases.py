"""A record of all that left the lab. Each entry's hash covers the one before, and goes out as a receipt."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedsmear.database import Database
from fedsmear.errors import UserError

FORMAT = 1
TABLES = {"entries": "number INTEGER PRIMARY KEY, entry TEXT NOT NULL, receipt TEXT NOT NULL"}


def _chain(previous: str, entry: str) -> str:
    return hashlib.sha256((previous + entry).encode()).hexdigest()


class ReleaseLog:
    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def add(self, facts: dict[str, Any]) -> str:
        """Returns the receipt. A notice that only repeats the last one, such as "still waiting", is kept once."""
        with self._database.transaction() as sql:
            last, head = sql.execute("SELECT entry, receipt FROM entries ORDER BY number DESC").fetchone() or ("{}", "")
            if facts["outcome"] != "done" and json.loads(last) | {"at": None} == facts | {"at": None}:
                return str(head)
            entry = json.dumps({"at": datetime.now(UTC).isoformat(timespec="seconds")} | facts)
            sql.execute("INSERT INTO entries (entry, receipt) VALUES (?, ?)", (entry, _chain(head, entry)))
        return _chain(head, entry)

    def verified(self) -> list[dict[str, Any]]:
        """Every entry, with its receipt. A cut-off end shows only against a receipt that someone else holds."""
        with self._database.transaction() as sql:
            rows = sql.execute("SELECT number, entry, receipt FROM entries ORDER BY number").fetchall()
        head = ""
        for number, entry, receipt in rows:
            head = _chain(head, entry)
            if head != receipt:
                raise UserError(f"The release log was changed at or just before entry {number}.")
        return [json.loads(entry) | {"receipt": receipt} for _, entry, receipt in rows]
