"""What a real lab remembers about its patients besides their budget: their split, and who withdrew."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from fedsmear.database import Database

FORMAT = 1
TABLES = {
    "splits": "patient TEXT PRIMARY KEY, split INTEGER NOT NULL",
    "withdrawals": "patient TEXT PRIMARY KEY, at TEXT NOT NULL",
}


class Patients:
    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def splits(self) -> dict[str, int]:
        with self._database.transaction() as sql:
            return dict(sql.execute("SELECT patient, split FROM splits"))

    def keep_splits(self, splits: Mapping[str, int]) -> None:
        with self._database.transaction() as sql:
            sql.executemany("INSERT OR REPLACE INTO splits VALUES (?, ?)", splits.items())

    def withdraw(self, patient: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO withdrawals VALUES (?, ?)", (patient, now))

    def withdrawn(self) -> dict[str, str]:
        """When each patient withdrew."""
        with self._database.transaction() as sql:
            return dict(sql.execute("SELECT patient, at FROM withdrawals"))
