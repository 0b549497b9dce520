"""What each patient of a lab has spent, over their lifetime.

A study is charged in full before anything leaves, and nothing is ever refunded. Across studies, epsilons and
deltas add. A study without differential privacy, or with another unit, leaves a patient with no bound at all.
"""

import math
import sqlite3
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedsmear.database import Database
from fedsmear.errors import Refusal

FORMAT = 1
TABLES = {
    "studies": "study TEXT PRIMARY KEY, plan TEXT NOT NULL, at TEXT NOT NULL, unit TEXT, epsilon REAL, delta REAL",
    "charges": "patient TEXT NOT NULL, study TEXT NOT NULL, PRIMARY KEY (patient, study)",
    "draws": "study TEXT NOT NULL, draw TEXT NOT NULL, kept_as TEXT NOT NULL, PRIMARY KEY (study, draw)",
}
SLACK = 1 + 1e-9  # 0.1 + 0.2 must fit in 0.3


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:.4g} and delta {self.delta:.3g}"


@dataclass(frozen=True)
class Charge:
    study: str
    plan: str  # a digest, so that a study's id cannot be reused for other releases
    unit: str | None = None  # None, with no cost, for a study without differential privacy
    cost: Budget | None = None


NOTHING, UNBOUNDED = Budget(0, 0), Budget(math.inf, math.inf)


class Ledger:
    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def check(self, charge: Charge, patients: Collection[str], cap: Budget) -> None:
        """Refuses a study that does not fit, without charging."""
        with self._database.transaction() as sql:
            _check(sql, charge, patients, cap)

    def reserve(self, charge: Charge, patients: Collection[str], cap: Budget) -> None:
        """All or nothing. Reserving again charges only patients who are new to the study."""
        cost = (charge.cost.epsilon, charge.cost.delta) if charge.cost else (None, None)
        row = (charge.study, charge.plan, datetime.now(UTC).isoformat(timespec="seconds"), charge.unit, *cost)
        with self._database.transaction() as sql:
            _check(sql, charge, patients, cap)
            sql.execute("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?, ?, ?)", row)
            sql.executemany("INSERT OR IGNORE INTO charges VALUES (?, ?)", [(each, charge.study) for each in patients])

    def affording(self, charge: Charge, patients: Collection[str], cap: Budget) -> set[str]:
        """The patients who have enough left for the study."""
        with self._database.transaction() as sql:
            spent = _spent(sql, charge.unit, besides=charge.study)
        return {patient for patient in patients if _fits(spent.get(patient, NOTHING), charge.cost, cap)}

    def spent(self, unit: str) -> dict[str, Budget]:
        with self._database.transaction() as sql:
            return _spent(sql, unit)

    def costs(self) -> dict[str, Budget | None]:
        """What each study was charged, or None for one without differential privacy."""
        with self._database.transaction() as sql:
            rows = sql.execute("SELECT study, epsilon, delta FROM studies ORDER BY at").fetchall()
        return {study: None if epsilon is None else Budget(epsilon, delta) for study, epsilon, delta in rows}

    def patients_of(self, study: str) -> set[str]:
        with self._database.transaction() as sql:
            return {patient for (patient,) in sql.execute("SELECT patient FROM charges WHERE study = ?", (study,))}

    def studies_of(self, patient: str) -> list[tuple[str, str, str | None, float | None]]:
        """Each as (study, when, unit, epsilon)."""
        query = "SELECT study, at, unit, epsilon FROM charges JOIN studies USING (study) WHERE patient = ? ORDER BY at"
        with self._database.transaction() as sql:
            return sql.execute(query, (patient,)).fetchall()

    def drawn(self, study: str, draw: str, kept_as: str | None = None) -> str | None:
        """Where a noised answer is kept. Offering `kept_as` claims it, unless another came first."""
        key = (study, draw)
        with self._database.transaction() as sql:
            if kept_as:
                sql.execute("INSERT OR IGNORE INTO draws VALUES (?, ?, ?)", (*key, kept_as))
            row = sql.execute("SELECT kept_as FROM draws WHERE (study, draw) = (?, ?)", key).fetchone()
        return row[0] if row else None


def _spent(sql: sqlite3.Connection, unit: str | None, besides: str = "") -> dict[str, Budget]:
    """Leaves out patients who have already paid for the study `besides`: nothing later can take that from them."""
    rows = sql.execute(
        "SELECT patient, MAX(unit IS NULL OR unit IS NOT ?), TOTAL(epsilon), TOTAL(delta) "
        "FROM charges JOIN studies USING (study) GROUP BY patient HAVING MAX(study = ?) = 0",
        (unit, besides),
    )
    return {patient: UNBOUNDED if unbounded else Budget(epsilon, delta) for patient, unbounded, epsilon, delta in rows}


def _fits(spent: Budget, cost: Budget | None, cap: Budget) -> bool:
    if cost is None:  # whether such a study is allowed is for the lab's policy to say
        return True
    return spent.epsilon + cost.epsilon <= cap.epsilon * SLACK and spent.delta + cost.delta <= cap.delta * SLACK


def _check(sql: sqlite3.Connection, charge: Charge, patients: Collection[str], cap: Budget) -> None:
    if sql.execute("SELECT 1 FROM studies WHERE study = ? AND plan != ?", (charge.study, charge.plan)).fetchone():
        raise Refusal("it has already charged this study under another plan")
    spent = _spent(sql, charge.unit, besides=charge.study)
    present = [NOTHING, *(spent[patient] for patient in patients if patient in spent)]
    worst = Budget(max(each.epsilon for each in present), max(each.delta for each in present))
    if not _fits(worst, charge.cost, cap):
        left = Budget(max(0, cap.epsilon - worst.epsilon), max(0, cap.delta - worst.delta))
        why = ", as a study without DP or with another unit used them" if worst == UNBOUNDED else ""
        raise Refusal(f"the study needs {charge.cost}, but some patients have only {left} left{why}")
