"""A lab's durable memory of its exact answers: how many of each kind it gave, and for whom."""

from pathlib import Path

from fedsmear.database import Database
from fedsmear.errors import Refusal

FORMAT = 1
TABLES = {
    "answers": "study TEXT NOT NULL, release TEXT NOT NULL, content TEXT NOT NULL, times INTEGER NOT NULL, "
    "PRIMARY KEY (study, release, content)",
    "first_audience": "only INTEGER PRIMARY KEY CHECK (only = 1), audience TEXT NOT NULL",
}
TIMES = "SELECT TOTAL(times) FROM answers WHERE (study, release) = (?, ?)"


class Answers:
    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def count(self, study: str, release: str, content: str, times: int, most: int) -> None:
        """Refuses an answer that would take the release past `most`. The same content again tells nothing new."""
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", (study, release, content, times))
            if sql.execute(TIMES, (study, release)).fetchone()[0] > most:
                raise Refusal(f"it has answered `{release}` as often as the approved plan allows")

    def times(self, study: str, release: str) -> int:
        with self._database.transaction() as sql:
            return int(sql.execute(TIMES, (study, release)).fetchone()[0])

    def first_audience(self, offer: str) -> str:
        """The labs and images, as a digest, for which the lab first gave an exact answer. That is `offer` if none."""
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO first_audience VALUES (1, ?)", (offer,))
            return str(sql.execute("SELECT audience FROM first_audience").fetchone()[0])
