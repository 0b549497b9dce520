"""What each patient of a lab has spent, over their lifetime.

A study is charged in full before anything leaves, and nothing is ever refunded. The filter says what fits under
the cap. A study without differential privacy, or with another unit, leaves a patient with no bound at all.
Spending follows the images: whoever holds an image inherits the charges of the name that held it before.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal

from fedsmear.database import Database
from fedsmear.errors import Refusal
from fedsmear.privacy.curves import Curve
from fedsmear.privacy.filter import DEFAULT_CAP, UNBOUNDED, Account, Budget
from fedsmear.spelling import has_one_spelling, plain_number

FORMAT = 3
TABLES = {
    "studies": "study TEXT PRIMARY KEY, plan TEXT NOT NULL, at TEXT NOT NULL, unit TEXT, epsilon REAL, delta REAL",
    "charges": "patient TEXT NOT NULL, study TEXT NOT NULL, PRIMARY KEY (patient, study)",
    "draws": "study TEXT NOT NULL, draw TEXT NOT NULL, kept_as TEXT NOT NULL, PRIMARY KEY (study, draw)",
    "images": "digest TEXT PRIMARY KEY, patient TEXT NOT NULL",
    "inherited": "patient TEXT NOT NULL, study TEXT NOT NULL, charged_as TEXT NOT NULL, "
    "PRIMARY KEY (patient, study, charged_as)",
    "trust": "study TEXT PRIMARY KEY, noise TEXT NOT NULL, labs INTEGER NOT NULL, colluders INTEGER NOT NULL",
    "curves": "study TEXT PRIMARY KEY, mu REAL NOT NULL, slack REAL NOT NULL",
    # The charges that went into a pool. All others, those of formats 1 and 2 among them, are set apart.
    "pooled": "patient TEXT NOT NULL, study TEXT NOT NULL, PRIMARY KEY (patient, study)",
}
# SQLite takes no condition into a union, so one that saves reading every charge is written inside.
BORNE_BY = "(SELECT patient, study, patient AS charged_as FROM charges {0} UNION SELECT * FROM inherited {0})"
BORNE, BORNE_BY_ONE = BORNE_BY.format(""), BORNE_BY.format("WHERE patient = :patient")
BORNE_BY_SOME = BORNE_BY.format("WHERE patient IN (SELECT value FROM json_each(:patients))")
# It steps through the index from one name to the next, where DISTINCT would read each of their charges.
EVERY_NAME = (
    "WITH RECURSIVE names (name) AS (SELECT MIN(patient) FROM charges UNION ALL "
    "SELECT (SELECT MIN(patient) FROM charges WHERE patient > name) FROM names WHERE name IS NOT NULL) "
    "SELECT name FROM names WHERE name IS NOT NULL UNION SELECT patient FROM inherited"
)
Owners = Mapping[str, str]  # from an image's digest to its patient's present name. Without ids that is the digest


@dataclass(frozen=True)
class Trust:
    """Whose noise a study's guarantee rests on."""

    noise: Literal["local", "shared"] = "local"
    labs: int = 1  # that add a part of the noise, this one included
    colluders: int = 0  # how many of them may side with the coordinator


@dataclass(frozen=True)
class Charge:
    """What one study costs each patient whom it uses."""

    study: str
    plan: str  # a digest, so that a study's id cannot be reused for other releases
    unit: str | None = None  # None, with no cost, for a study without differential privacy
    cost: Budget | None = None
    trust: Trust = Trust()
    curve: Curve = field(default_factory=Curve)


class Ledger:
    """The charges to each patient, in SQLite. Where `owners` are given, they are the images held now."""

    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    @contextmanager
    def _supposing(self, owners: Owners | None) -> Iterator[sqlite3.Connection]:
        """A transaction in which patients inherit their charges, and which is then rolled back.

        Only `reserve` keeps an inheritance, so a mistyped patient pattern that no study used leaves no trace.
        """
        with self._database.transaction() as sql:
            sql.execute("SAVEPOINT supposed")
            _inherit(sql, owners or {})
            yield sql
            sql.execute("ROLLBACK TO supposed")

    def check(
        self, charge: Charge, patients: Collection[str], cap: Budget, owners: Owners | None = None, times: int = 1
    ) -> None:
        """Refuses a study that does not fit so many times, without charging."""
        with self._supposing(owners) as sql:
            _check(sql, charge, patients, cap, times)

    def reserve(self, charge: Charge, patients: Collection[str], cap: Budget, owners: Owners | None = None) -> None:
        """Charges all of the patients or none. Reserving again charges only those who are new to the study."""
        cost = (charge.cost.epsilon, charge.cost.delta) if charge.cost else (None, None)
        row = (charge.study, charge.plan, datetime.now(UTC).isoformat(timespec="seconds"), charge.unit, *cost)
        with self._database.transaction() as sql:
            _inherit(sql, owners or {})
            new = _check(sql, charge, patients, cap)
            sql.execute("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?, ?, ?)", row)
            sql.execute("INSERT OR IGNORE INTO trust VALUES (?, ?, ?, ?)", (charge.study, *astuple(charge.trust)))
            sql.execute("INSERT OR IGNORE INTO curves VALUES (?, ?, ?)", (charge.study, *astuple(charge.curve)))
            sql.executemany("INSERT INTO charges VALUES (?, ?)", [(each, charge.study) for each in new])
            sql.executemany("INSERT INTO pooled VALUES (?, ?)", [(each, charge.study) for each in new if new[each]])
            sql.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", (owners or {}).items())

    def lacks_images(self) -> bool:
        """Whether it has charges but knows no image, as a ledger of format 1 does."""
        query = "SELECT EXISTS (SELECT 1 FROM charges) AND NOT EXISTS (SELECT 1 FROM images)"
        return bool(self._database.rows(query)[0][0])

    def remember(self, owners: Owners) -> None:
        """Ties images that it does not know yet to the patients who were charged, so that they can be followed."""
        with self._database.transaction() as sql:
            sql.execute(
                "INSERT OR IGNORE INTO images SELECT key, value FROM json_each(?) "
                "WHERE value IN (SELECT patient FROM charges)",
                (json.dumps(owners),),
            )

    def affording(
        self, charge: Charge, patients: Collection[str], cap: Budget, owners: Owners | None = None
    ) -> set[str]:
        """The patients who have enough left for the study."""
        with self._supposing(owners) as sql:
            accounts = _after(sql, charge, patients, cap)
        return set(patients) - {patient for patient, (_, after) in accounts.items() if after is None}

    def losing_bounds(self, charge: Charge, patients: Collection[str], owners: Owners | None = None) -> int:
        """How many of the patients have a bound from private studies, which this study would take away."""
        if charge.cost:
            return 0
        with self._supposing(owners) as sql:
            by_unit = [_accounts(sql, unit, charge.study, patients) for unit in ("patient", "image")]
        return sum(any(patient in own and own[patient].is_bounded for own in by_unit) for patient in patients)

    def accounts(self, unit: str, owners: Owners | None = None) -> dict[str, Account]:
        """Each charged patient's account. It is unbounded after a study without DP, or with another unit."""
        with self._supposing(owners) as sql:
            return _accounts(sql, unit)

    def account_of(self, patient: str, unit: str, owners: Owners | None = None) -> Account:
        """One patient's entry in `accounts`, without reading the others'."""
        with self._supposing(owners or {"": patient}) as sql:
            return _accounts(sql, unit, only=[patient]).get(patient, Account())

    def spent(self, unit: str, owners: Owners | None = None, cap: Budget = DEFAULT_CAP) -> dict[str, Budget]:
        """Each charged patient's total, in the cap's terms."""
        total = cache(lambda account: account.spent(cap))
        return {patient: total(account) for patient, account in self.accounts(unit, owners).items()}

    def charged_names(self, owners: Owners) -> dict[str, set[str]]:
        """For each patient whom a study has used, the names under which they or their images were charged."""
        names = defaultdict(set)
        with self._supposing(owners) as sql:
            for patient, name in sql.execute(f"SELECT patient, charged_as FROM {BORNE}"):
                names[patient].add(name)
        return dict(names)

    def costs(self) -> dict[str, Budget | None]:
        """What each study was charged, or None for one without differential privacy."""
        rows = self._database.rows("SELECT study, epsilon, delta FROM studies ORDER BY at")
        return {study: None if epsilon is None else Budget(epsilon, delta) for study, epsilon, delta in rows}

    def curves(self) -> dict[str, Curve]:
        """The curve of each study that has one. Ledgers before format 3 kept none."""
        return {study: Curve(mu, slack) for study, mu, slack in self._database.rows("SELECT * FROM curves")}

    def trust(self, study: str) -> Trust:
        """Whom a study trusted. Ledgers before format 3 knew only local noise."""
        rows = self._database.rows("SELECT noise, labs, colluders FROM trust WHERE study = ?", study)
        return Trust(*rows[0]) if rows else Trust()

    def patients_of(self, study: str, owners: Owners | None = None) -> set[str]:
        """The patients who bear a charge for the study."""
        with self._supposing(owners) as sql:
            return _patients_of(sql, study)

    def images_of(self, patient: str) -> set[str]:
        """The digests of the images that were last charged under this name."""
        return {digest for (digest,) in self._database.rows("SELECT digest FROM images WHERE patient = ?", patient)}

    def studies_of(self, patient: str, owners: Owners | None = None) -> list[tuple[str, str, str | None, float | None]]:
        """The studies that used a patient, each as (study, when, unit, epsilon)."""
        with self._supposing(owners or {"": patient}) as sql:  # even with no image left, an id has other spellings
            return sql.execute(
                "SELECT study, at, unit, epsilon * IIF(unit = 'patient', COUNT(*), 1) "
                f"FROM {BORNE_BY_ONE} JOIN studies USING (study) GROUP BY study ORDER BY at, studies.rowid",
                {"patient": patient},
            ).fetchall()

    def drawn(self, study: str, draw: str, kept_as: str | None = None) -> str | None:
        """Where a noised answer is kept. Offering `kept_as` claims it, unless another came first."""
        key = (study, draw)
        with self._database.transaction() as sql:
            if kept_as:
                sql.execute("INSERT OR IGNORE INTO draws VALUES (?, ?, ?)", (*key, kept_as))
            row = sql.execute("SELECT kept_as FROM draws WHERE (study, draw) = (?, ?)", key).fetchone()
        return row[0] if row else None


def _inherit(sql: sqlite3.Connection, owners: Owners) -> None:
    """Gives patients the charges under their former names.

    Those are the name that an image was last charged under, its digest, which is its name at a lab without ids,
    and any other spelling of a number.
    """
    heirs = {plain_number(name): name for name in set(owners.values())}
    names = [] if all(map(has_one_spelling, heirs)) else [name for (name,) in sql.execute(EVERY_NAME)]
    respelt = {name: heir for name in names if (heir := heirs.get(plain_number(name), name)) != name}
    moved = BORNE_BY.format("WHERE patient IN (SELECT patient FROM moves WHERE heir != patient)")
    sql.execute(
        "WITH held AS (SELECT key AS digest, value AS heir FROM json_each(?)), "
        "moves AS (SELECT heir, patient FROM held JOIN images USING (digest) UNION SELECT heir, digest FROM held "
        "UNION SELECT value, key FROM json_each(?)) "
        f"INSERT OR IGNORE INTO inherited SELECT heir, study, charged_as FROM moves JOIN {moved} USING (patient) "
        "WHERE heir != patient",
        (json.dumps(owners), json.dumps(respelt)),
    )


def _borne(only: Collection[str] | None) -> tuple[str, dict[str, str]]:
    """The charges of all patients or at least of `only`, as SQL and its values. Simulated labs share one ledger."""
    if only is None or any("\0" in patient for patient in only):  # SQLite's JSON cuts a name there, and would miss it
        return BORNE, {}
    return BORNE_BY_SOME, {"patients": json.dumps(list(only))}


def _patients_of(sql: sqlite3.Connection, study: str, only: Collection[str] | None = None) -> set[str]:
    borne, values = _borne(only)
    rows = sql.execute(f"SELECT patient FROM {borne} WHERE study = :study", values | {"study": study})
    return {patient for (patient,) in rows}


def _accounts(
    sql: sqlite3.Connection, unit: str | None, besides: str = "", only: Collection[str] | None = None
) -> dict[str, Account]:
    """Each patient's account, less those who have paid for the study `besides`: nothing later takes that from them.

    Where records have merged, the first charge that opened a pool under any name puts all later ones in it.
    """
    borne, values = _borne(only)
    rows = sql.execute(
        "SELECT b.patient, unit, epsilon, delta, mu, slack, COUNT(*), "
        "MAX(c.rowid) >= MIN(MIN(IIF(p.study IS NULL, NULL, c.rowid))) OVER (PARTITION BY b.patient) "
        f"FROM {borne} AS b JOIN studies USING (study) LEFT JOIN curves USING (study) "
        "JOIN charges AS c ON (c.patient, c.study) = (b.charged_as, b.study) "
        "LEFT JOIN pooled AS p ON (p.patient, p.study) = (c.patient, c.study) "
        f"WHERE b.patient NOT IN (SELECT patient FROM {borne} WHERE study = :besides) GROUP BY b.patient, b.study",
        values | {"besides": besides},
    )
    histories = defaultdict(list)
    for row in rows:
        histories[row[0]].append(row[1:])

    @cache  # most patients share theirs
    def total(history: tuple[Any, ...]) -> Account:
        account = Account()
        for protected, epsilon, delta, mu, slack, names, pooled in history:
            if protected is None or protected != unit:
                return Account(UNBOUNDED)
            size = names if unit == "patient" else 1
            cost, curve = Budget(epsilon, delta).for_group(size), Curve() if mu is None else Curve(mu, slack)
            account = account.pooling(cost, curve.for_group(size)) if pooled else account.setting_apart(cost)
        return account

    return {patient: total(tuple(history)) for patient, history in histories.items()}


def _after(
    sql: sqlite3.Connection, charge: Charge, patients: Collection[str], cap: Budget, times: int = 1
) -> dict[str, tuple[Account, Account | None]]:
    """Each patient's account before the study and after it, which is None if it does not fit."""
    accounts, paid = _accounts(sql, charge.unit, charge.study, patients), _patients_of(sql, charge.study, patients)
    before = {patient: accounts.get(patient, Account()) for patient in patients if patient not in paid}
    # Whether a study without DP is allowed is for the lab's policy to say.
    after = {
        each: each.after(charge.cost, charge.curve, cap, times) if charge.cost else each
        for each in set(before.values())
    }
    return {patient: (account, after[account]) for patient, account in before.items()}


def _check(
    sql: sqlite3.Connection, charge: Charge, patients: Collection[str], cap: Budget, times: int = 1
) -> dict[str, bool]:
    """Refuses a study that does not fit. Returns who has yet to pay for it, and whether from their pool."""
    if sql.execute("SELECT 1 FROM studies WHERE study = ? AND plan != ?", (charge.study, charge.plan)).fetchone():
        raise Refusal("it has already charged this study under another plan")
    accounts = _after(sql, charge, patients, cap, times)
    if cost := charge.cost:
        short = {before for before, after in accounts.values() if after is None}
        if not Account().after(cost, charge.curve, cap, times):  # even with nobody left to charge
            short.add(Account())
        if short:
            worst = min(short, key=lambda account: (account.is_bounded, astuple(account.room(cap, cost.delta))))
            raise Refusal(_shortfall(cost, charge.curve, times, worst, cap))
    return {patient: bool(cost and after and after.pool) for patient, (_, after) in accounts.items()}


def _shortfall(cost: Budget, curve: Curve, times: int, account: Account, cap: Budget) -> str:
    needs = f"the study needs {cost}" + f" in each of {times} folds" * (times > 1)
    if account.pool and curve.slack:
        needs += f", which with its sampling counts as epsilon {Curve(curve.mu).epsilon(cost.delta):.3g}"
    why = "" if account.is_bounded else ", as a study without DP or with another unit used them"
    return f"{needs}, but some patients have only {account.room(cap, cost.delta)} left{why}"
