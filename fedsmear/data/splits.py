"""Splitting by whole patients, and splits.csv, which says who was in which split."""

import csv
import hashlib
import hmac
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedsmear.data.inventory import Inventory
from fedsmear.data.records import Record
from fedsmear.files import write_csv
from fedsmear.spelling import value_key
from fedsmear.splits import SPLITS, TEST

SPLITS_FILE = "splits.csv"
COLUMNS = ("path", "label", "patient", "lab", "split", "sha256")


def class_counts(groups: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Images by group and class."""
    counts = np.zeros((groups.max() + 1, classes), dtype=int)
    np.add.at(counts, (groups, labels), 1)
    return counts


def hold_out(counts: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Chooses `share` of the groups, at least one and never all, with the class mix of the whole.

    Groups are lined up by their main class, its share and their size, and one is drawn from each stretch.
    """
    total = len(counts)
    chosen = np.zeros(total, dtype=bool)
    if total < 2:
        return chosen
    line = _lined_up(counts, rng)
    edges = np.linspace(0, total, np.clip(round(share * total), 1, total - 1) + 1).round().astype(int)
    chosen[line[rng.integers(edges[:-1], edges[1:])]] = True
    return chosen


def _lined_up(counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sizes = counts.sum(axis=1)
    return np.lexsort((rng.random(len(counts)), sizes, counts.max(axis=1) / sizes, counts.argmax(axis=1)))


def deal_folds(counts: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each group's fold, from 1. Every stretch of the line gives one group to each."""
    line, fold_of = _lined_up(counts, rng), np.empty(len(counts), dtype=int)
    fold_of[line] = 1 + rng.random((len(line) // folds + 1, folds)).argsort(axis=1).ravel()[: len(line)]
    return fold_of


def split_by_hash(key: bytes, owners: np.ndarray, validation_share: float, test_share: float) -> np.ndarray:
    """0, 1 or 2 for training, validation or test, from each id alone: no patient's presence moves another."""
    return np.searchsorted([1 - test_share - validation_share, 1 - test_share], _places(key, owners))


def split_for_fold(key: bytes, owners: np.ndarray, validation_share: float, folds: int, fold: int) -> np.ndarray:
    """Each id's split by hash, with one fold as the test. `validation_share` is of the others."""
    tested = 1 + (_places(key + b" folds", owners) * folds).astype(int) == fold
    return np.where(tested, TEST, _places(key + f" fold {fold}".encode(), owners) < validation_share)


def _places(key: bytes, owners: np.ndarray) -> np.ndarray:
    names, owner = np.unique(owners, return_inverse=True)
    return np.array([int.from_bytes(hmac.digest(key, name.encode(), "sha256")[:6]) / 2**48 for name in names])[owner]


def write_splits(folder: Path, rows: Iterable[Sequence[object]]) -> None:
    """Writes splits.csv. It names patients, so only its owner can read it."""
    write_csv(folder / SPLITS_FILE, COLUMNS, rows, mode=0o600)


def _seen_list(model: Path, manifest: Path) -> Path:
    """An adapted model's list. It names patients, so it lies beside the model, under a name that survives renaming."""
    return model.resolve().parent / f"seen-{hashlib.sha256(manifest.read_bytes()).hexdigest()[:12]}.csv"


def _used(*files: Path, splits: Sequence[str] = ("train", "validation")) -> list[dict[str, str]]:
    """The rows of the images in `splits`, in those of the lists that exist."""
    used = list[dict[str, str]]()
    for file in filter(Path.exists, files):
        with file.open(encoding="utf-8", errors="surrogateescape", newline="") as lines:
            used += [row for row in csv.DictReader(lines) if row.get("split") in splits]
    return used


def splits_by_digest(folder: Path) -> dict[str, str]:
    """The split of each image in a folder's splits.csv, by the image's digest."""
    return {row.get("sha256", ""): row["split"] for row in _used(folder / SPLITS_FILE, splits=SPLITS)}


def _used_by(model: Path) -> list[dict[str, str]]:
    own = [_seen_list(model, manifest) for manifest in model.glob("manifest.json")]
    return _used(model.resolve().parent / SPLITS_FILE, *own)


def note_seen(model: Path, manifest: Path, origin: Path, fitted_to: Sequence[tuple[Record, bytes]]) -> Path | None:
    """Lists beside a new model what its `origin` has seen, and the images with their digests that it was fitted to."""
    file = _seen_list(model, manifest)
    rows = [tuple(row.get(name) or "" for name in COLUMNS) for row in (*_used(file), *_used_by(origin))]
    rows += [(each.name, each.label, each.patient or "", "", "train", digest.hex()) for each, digest in fitted_to]
    if rows:
        write_csv(file, COLUMNS, dict.fromkeys(rows), mode=0o600)
    return file if rows else None


def seen_by(model: Path, inventory: Inventory) -> np.ndarray:
    """For each image, whether it or its patient trained or validated the model. None did if the list is not there."""
    used = _used_by(model)
    # A name that a spreadsheet would run was written with a leading quote.
    patients = {value_key(row["patient"]).lstrip("'") for row in used if row.get("patient")}
    images = {row.get("sha256") or row.get("path") for row in used}  # the path only where no digest was listed
    seen = [
        digest in images or record.name in images or value_key(owner).lstrip("'") in patients
        for record, (digest, owner) in zip(inventory.records, inventory.owners_by_digest().items(), strict=True)
    ]
    return np.isin(inventory.groups, inventory.groups[seen])
