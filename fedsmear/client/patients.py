"""What a lab remembers about its patients besides their budget: their split, and who withdrew."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fedsmear.database import Database
from fedsmear.privacy.ledger import Ledger, Owners
from fedsmear.spelling import plain_number
from fedsmear.splits import NO_SPLIT, TEST

FORMAT = 2
TABLES = {
    "splits": "patient TEXT PRIMARY KEY, split INTEGER NOT NULL",
    "withdrawals": "patient TEXT PRIMARY KEY, at TEXT NOT NULL",
    "withdrawn_images": "digest TEXT PRIMARY KEY, at TEXT NOT NULL",
}


class PatientRecords:
    """The lasting splits and the withdrawals, in SQLite."""

    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def splits(self) -> dict[str, int]:
        """Each patient's recorded split."""
        return dict(self._database.rows("SELECT patient, split FROM splits"))

    def keep_splits(self, splits: Mapping[str, int]) -> None:
        """Records patients' splits, in place of any earlier ones."""
        with self._database.transaction() as sql:
            sql.executemany("INSERT OR REPLACE INTO splits VALUES (?, ?)", splits.items())

    def fixed_splits(self, ledger: Ledger, owners: Owners, groups: np.ndarray, spare_test: bool) -> np.ndarray:
        """The lasting split of each group of images, or NO_SPLIT. `groups` numbers each image of `owners`.

        A split is fixed once a study has used it. Where records merge, training wins over validation, and that
        over the test. With `spare_test`, unused test patients stay so, which a cross-validation relies on.
        """
        kept, charged = self.splits(), ledger.charged_names(owners)
        fixed = {name: split for name, split in kept.items() if spare_test and charged and split == TEST}
        fixed |= {patient: min(kept.get(name, NO_SPLIT) for name in names) for patient, names in charged.items()}
        of_group = np.full(groups.max() + 1, NO_SPLIT)
        np.minimum.at(of_group, groups, [fixed.get(owner, NO_SPLIT) for owner in owners.values()])
        return of_group

    def withdraw(self, patient: str, digests: Collection[str] = ()) -> None:
        """Records a withdrawal, with the digests of the patient's images, which stay out under any later name."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._database.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO withdrawals VALUES (?, ?)", (patient, now))
            sql.executemany(
                "INSERT OR IGNORE INTO withdrawn_images SELECT ?, at FROM withdrawals WHERE patient = ?",
                [(digest, patient) for digest in digests],
            )

    def withdrawn(self, owners: Owners | None = None) -> dict[str, str]:
        """When each patient withdrew. Whoever in `owners` holds a withdrawn image, or respells an id, is among them."""
        with self._database.transaction() as sql:
            images = dict(sql.execute("SELECT digest, at FROM withdrawn_images"))
            named = dict(sql.execute("SELECT patient, at FROM withdrawals"))
        numbers = {plain_number(patient): at for patient, at in named.items()}
        pairs = (owners or {}).items()
        return {
            owner: at for digest, owner in pairs if (at := images.get(digest) or numbers.get(plain_number(owner)))
        } | named
