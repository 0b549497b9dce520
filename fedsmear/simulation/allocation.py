"""Which lab holds each image, and in which split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsmear.configs.schema import Settings
from fedsmear.data.inventory import Inventory
from fedsmear.data.own_split import completed, may_go_to, own_splits
from fedsmear.data.records import Record
from fedsmear.data.splits import class_counts, deal_folds, hold_out, split_by_hash, split_for_fold, write_splits
from fedsmear.errors import UserError, some
from fedsmear.seeds import stream
from fedsmear.simulation.labs import shared_records
from fedsmear.simulation.partition import Groups, partition
from fedsmear.splits import NO_SPLIT, SPLITS, TEST, TRAIN, VALIDATION

DEFAULT_LABS = 5


@dataclass(frozen=True)
class Allocation:
    """Each image's lab and split."""

    names: list[str]
    labs: np.ndarray  # for each image, an index into `names`
    splits: np.ndarray  # and one into SPLITS

    def fingerprint(self) -> str:
        """A digest, by which a resumed run knows that it was dealt the same."""
        return hashlib.sha256(np.array([self.labs, self.splits], dtype="<i8").tobytes()).hexdigest()

    def write(self, folder: Path, inventory: Inventory) -> None:
        """Writes splits.csv into `folder`."""
        places = zip(np.array(self.names)[self.labs], np.array([*SPLITS, "unused"])[self.splits], strict=True)
        rows = (
            (Path(record.name), record.label, record.patient, *place, digest.hex())
            for record, place, digest in zip(inventory.records, places, inventory.digests, strict=True)
        )
        write_splits(folder, rows)


def lab_names(settings: Settings, records: Sequence[Record]) -> list[str]:
    """The labs' names. It also finds, before any image is opened, the mistakes that names alone show."""
    if settings.partition != "site":
        labs = settings.labs or DEFAULT_LABS
        _check_enough(labs, len({record.patient or record.name for record in records}), records)
        return [f"lab {number}" for number in range(1, labs + 1)]
    site_of: dict[str, str] = {}
    for record in records:
        if record.site is None:
            raise UserError(
                f"partition=site, but {record.name} has no lab. "
                "Use LAB/CLASS/ folders, or a `lab` column in the manifest."
            )
        if record.patient and site_of.setdefault(record.patient, record.site) != record.site:
            raise UserError(
                f"Patient {record.patient} is at both {site_of[record.patient]} and {record.site}. Keep each "
                "patient at one lab or, if these are two people, add data.ids_per_lab=true."
            )
    names = sorted({str(record.site) for record in records})
    if settings.labs not in (None, len(names)):
        raise UserError(f"labs={settings.labs}, but the data has {len(names)} sites ({some(names)}). Drop labs=.")
    return names


def _check_enough(labs: int, available: int, records: Sequence[Record], which: str = "") -> None:
    if labs > available:
        unit = "patients" if records[0].patient else "images"
        raise UserError(f"{labs} labs need at least as many {unit}{which}, but there are {available}. Lower labs.")


def allocate(settings: Settings, inventory: Inventory, classes: Sequence[str]) -> Allocation:
    """Deals whole patients to labs and splits. A lasting split wins over the user's own, and that over a drawn one."""
    names, labels, group = lab_names(settings, inventory.records), inventory.labels(classes), inventory.groups
    counts = class_counts(group, labels, len(classes))
    private = settings.private
    own = None if settings.folds else own_splits(inventory.records, group)
    if private:
        inventory.check_no_shared_images()
        split_of = np.empty(len(counts), dtype=int)
        split_of[group] = _hashed_splits(settings, inventory.owners())
    else:
        split_of = np.where(_test_groups(settings, inventory, counts, own), TEST, TRAIN)
    split_of = split_of if own is None else completed(own, split_of)
    fixed = _lasting_splits(settings, inventory)
    split_of = np.where(fixed == NO_SPLIT, split_of, fixed)
    test = split_of == TEST
    if settings.partition == "site":
        lab_of = _sites(inventory, names)
    else:
        held_out = test if own is None or private else split_of != TRAIN
        _check_enough(len(names), int((~held_out).sum()), inventory.records, " outside the test split")
        stains = np.zeros((len(counts), 3))
        np.add.at(stains, group, inventory.stains)
        groups = Groups(counts, stains / counts.sum(axis=1, keepdims=True), held_out)
        lab_of = partition(settings.partition, groups, len(names), settings.alpha, stream(settings.seed, "labs"))
    if private:  # whether a split is empty depends on the data, so it cannot be an error
        return Allocation(names, lab_of[group], split_of[group])

    share = settings.data.validation_share_of_rest
    for lab in range(len(names)):
        free = np.flatnonzero(
            (lab_of == lab) & ~test & (fixed == NO_SPLIT) & (own is None or may_go_to(VALIDATION, own))
        )
        split_of[free[hold_out(counts[free], share, stream(settings.seed, "validation", lab))]] = VALIDATION

    if not (split_of == VALIDATION).any() or not test.any():
        raise UserError("There are too few patients to keep some for validation and test. Lower labs, or add data.")
    trained = {name for image in np.flatnonzero(split_of[group] == TRAIN) for name in inventory.records[image].names}
    if untrained := [name for name in classes if name not in trained]:
        raise UserError(
            f"No image of {some(untrained)} is left for training. Add more, or ignore it in data.class_map."
        )
    return Allocation(names, lab_of[group], split_of[group])


def _lasting_splits(settings: Settings, inventory: Inventory) -> np.ndarray:
    """Each group's split where labs that remember have used it before, and otherwise NO_SPLIT."""
    if not (settings.lab.stores and settings.lab.stores.is_dir()):
        return np.full(inventory.groups.max() + 1, NO_SPLIT)
    ledger, patients = shared_records(settings.lab.stores)
    return patients.fixed_splits(ledger, inventory.owners_by_digest(), inventory.groups, spare_test=False)


def _hashed_splits(settings: Settings, owners: np.ndarray) -> np.ndarray:
    """Each image's split under DP. Labs that remember keep their patients' splits, whatever the seed."""
    key, data = b"lasting labs" if settings.lab.stores else str(settings.seed).encode(), settings.data
    if settings.folds and settings.fold:
        return split_for_fold(key, owners, data.validation_share_of_rest, settings.folds, settings.fold)
    return split_by_hash(key, owners, data.validation_share, data.test_share)


def _test_groups(settings: Settings, inventory: Inventory, counts: np.ndarray, given: np.ndarray | None) -> np.ndarray:
    """Which groups are tested: from the seed and the data alone, so that every partition is scored on the same."""
    first_images = np.unique(inventory.groups, return_index=True)[1]
    sites = np.array([inventory.records[image].site or "" for image in first_images])
    if settings.folds:
        if settings.folds > len(counts):
            raise UserError(f"{settings.folds} folds need as many patients, but there are {len(counts)}. Lower folds.")
        return deal_folds(counts, settings.folds, stream(settings.seed, "folds")) == settings.fold
    test = np.zeros(len(counts), dtype=bool)
    for site in np.unique(sites):
        own = (sites == site) & (given is None or may_go_to(TEST, given))
        test[own] = hold_out(counts[own], settings.data.test_share, stream(settings.seed, "test", str(site)))
    return test


def _sites(inventory: Inventory, names: list[str]) -> np.ndarray:
    for kept, copy in inventory.copies:
        if kept.site != copy.site:
            raise UserError(f"{kept.name} and {copy.name} are the same image at two labs. Remove one of them.")
    lab_of = np.empty(inventory.groups.max() + 1, dtype=int)
    numbers = {name: number for number, name in enumerate(names)}
    lab_of[inventory.groups] = [numbers[str(record.site)] for record in inventory.records]
    return lab_of
