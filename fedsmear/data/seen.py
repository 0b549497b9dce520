"""splits.csv, which lies beside a model and says who was in which split. It names patients, so it is private."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedsmear.data.inventory import Inventory
from fedsmear.files import write_csv
from fedsmear.spelling import value_key

FILE = "splits.csv"
COLUMNS = ("path", "label", "patient", "lab", "split", "sha256")


def write_splits(folder: Path, rows: Iterable[Sequence[object]]) -> None:
    write_csv(folder / FILE, COLUMNS, rows, mode=0o600)


def seen_by(model: Path, inventory: Inventory) -> np.ndarray:
    """For each image, whether it or its patient trained or validated the model. None did if the list is not there."""
    file, used = model.resolve().parent / FILE, list[dict[str, str]]()
    if file.exists():
        with file.open(encoding="utf-8", errors="surrogateescape", newline="") as lines:
            used = [row for row in csv.DictReader(lines) if row.get("split") in ("train", "validation")]
    # A name that a spreadsheet would run was written with a leading quote.
    patients = {value_key(row["patient"]).lstrip("'") for row in used if row.get("patient")}
    images = {row.get("sha256") or row.get("path") for row in used}  # the path only where no digest was listed
    seen = [
        digest in images or record.name in images or value_key(owner).lstrip("'") in patients
        for record, (digest, owner) in zip(inventory.records, inventory.owners_by_digest().items(), strict=True)
    ]
    return np.isin(inventory.groups, inventory.groups[seen])
