"""A lab's durable memory of secure-sum attempts, which keeps it from helping to isolate another lab."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsmear.database import Database
from fedsmear.errors import Refusal
from fedsmear.privacy.secure_aggregation import SecAggRound

FORMAT = 2
TABLES = {
    "attempts": "study TEXT NOT NULL, id TEXT NOT NULL, question TEXT NOT NULL, cohort TEXT NOT NULL, "
    "state TEXT NOT NULL, PRIMARY KEY (study, id)",
    "contents": "study TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL, sequence INTEGER NOT NULL, "
    "PRIMARY KEY (study, id)",
}


class SecAggRounds:
    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def begin(self, attempt: SecAggRound) -> None:
        """Earlier attempts at the question that are still unopened are abandoned for good."""
        question, cohort = (attempt.study, attempt.question), json.dumps(attempt.cohort)
        with self._database.transaction() as sql:
            opened = "SELECT 1 FROM attempts WHERE (study, question) = (?, ?) AND state = 'opened' AND cohort != ?"
            if sql.execute(opened, (*question, cohort)).fetchone():
                raise Refusal("this question was already summed over other labs, and two such sums give a lab away")
            # If labs took two cohorts in different orders, some would still open the one, and some the other.
            for other, sequence in sql.execute(
                "SELECT cohort, MAX(sequence) FROM attempts JOIN contents USING (study, id) "
                "WHERE (study, question) = (?, ?) AND cohort != ? GROUP BY cohort",
                (*question, cohort),
            ).fetchall():
                if (attempt.sequence, set(attempt.cohort) < set(json.loads(other))) <= (sequence, False):
                    raise Refusal("it has since been asked this question for other labs")
            sql.execute(
                "UPDATE attempts SET state = 'abandoned' WHERE (study, question) = (?, ?) AND state = 'sent'", question
            )
            try:
                sql.execute(
                    "INSERT INTO attempts VALUES (?, ?, ?, ?, 'sent')",
                    (attempt.study, attempt.id, attempt.question, cohort),
                )
            except sqlite3.IntegrityError as error:
                raise Refusal("this attempt's masks have been used") from error
            sql.execute(
                "INSERT INTO contents VALUES (?, ?, ?, ?)",
                (attempt.study, attempt.id, attempt.content, attempt.sequence),
            )

    @contextmanager
    def opening(self, study: str, attempt_id: str) -> Iterator[SecAggRound]:
        """The attempt, which counts as opened unless the block raises."""
        key = (study, attempt_id)
        with self._database.transaction() as sql:
            row = sql.execute(
                "SELECT question, cohort, content, sequence FROM attempts JOIN contents USING (study, id) "
                "WHERE (study, id) = (?, ?) AND state != 'abandoned'",
                key,
            ).fetchone()
            if not row:
                raise Refusal("this attempt is unknown, or was abandoned")
            yield SecAggRound(study, row[0], tuple(json.loads(row[1])), attempt_id, *row[2:])
            sql.execute("UPDATE attempts SET state = 'opened' WHERE (study, id) = (?, ?)", key)

    def was_opened(self, study: str, content: str) -> bool:
        query = (
            "SELECT 1 FROM attempts JOIN contents USING (study, id) WHERE (study, content, state) = (?, ?, 'opened')"
        )
        with self._database.transaction() as sql:
            return bool(sql.execute(query, (study, content)).fetchone())
