"""A real lab's images for a study: read afresh, under the study's class names, corrected, in splits that last."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsmear.client.corrections import Corrections, Decision
from fedsmear.client.lab import LocalDataset
from fedsmear.client.store import Store
from fedsmear.configs.data import DataSettings
from fedsmear.configs.images import ImageSettings
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory, read_owners, take_inventory
from fedsmear.data.own_split import completed, own_splits
from fedsmear.data.records import Record
from fedsmear.data.sources import list_either, list_for, spelt_as, ungrouped
from fedsmear.data.splits import class_counts, hold_out, split_by_hash, split_for_fold
from fedsmear.errors import UserError
from fedsmear.files import make_folder
from fedsmear.protocol.plan import Plan
from fedsmear.seeds import stream
from fedsmear.spelling import fold
from fedsmear.splits import NO_SPLIT, SPLITS, TEST, TRAIN, VALIDATION

FEWEST_TO_STRATIFY = 5
THUMBNAILS = ImageSettings(size=16, colour="plain")


def study_records(data: DataSettings, plan: Plan) -> list[Record]:
    """The lab's images, with the study's names for their classes."""
    return spelt_as(
        list_for(data, plan.settings.rules.labels, known=plan.classes, wanted=tuple(plan.group_by)).records,
        plan.classes,
        "study",
    )


def load_dataset(data: DataSettings, store: Store, secret: bytes, plan: Plan) -> LocalDataset:
    """The images of an approved study. Their splits are written down, and so are the corrections that it uses."""
    if not (store.study(plan.study).plan() or plan.study in store.ledger.costs()):  # it has not begun
        _pin_corrections(store.corrections, plan)
    make_folder(store.cache)
    cache = PixelCache(plan.settings.image.size, store.cache)
    records = _consenting(study_records(data, plan), store, plan.private)
    inventory = take_inventory(records, plan.settings.image, cache.append)
    lasting = _lasting_splits(inventory, data, store, secret, plan.private)
    store.patients.keep_splits(dict(zip(inventory.owners().tolist(), lasting.tolist(), strict=True)))
    # Only now, so that no correction bears on anyone's split.
    images, usable = corrected_images(inventory, cache, plan.classes, data, store.corrections.of_study(plan.study))
    return _dealt(images, np.where(usable, fold_splits(lasting, images, data, secret, plan), NO_SPLIT), inventory)


def _pin_corrections(corrections: Corrections, plan: Plan) -> None:
    """A fold takes those of the last fold before it with the same settings, so a cross-validation has one truth."""
    if not (number := plan.settings.fold):
        corrections.pin(plan.study)
        return
    series = hashlib.sha256(plan.settings.model_dump_json(exclude={"fold"}).encode()).hexdigest()
    for name in (plan.study, f"{series} {number}"):
        corrections.pin(name, like=f"{series} {number - 1}")


def reload_dataset(
    data: DataSettings, store: Store, plan: Plan, splits: Mapping[str, str], cache: PixelCache
) -> LocalDataset:
    """The images of a finished study that may still be used, in the `splits` that it gave them, with today's labels."""
    records = _consenting(study_records(data, plan), store, plan.private)
    inventory = take_inventory(records, plan.settings.image, cache.append)
    images, usable = corrected_images(inventory, cache, plan.classes, data, store.corrections.in_force())
    numbers = [SPLITS.index(splits[digest]) if digest in splits else NO_SPLIT for digest in images.digests]
    return _dealt(images, np.where(usable, numbers, NO_SPLIT), inventory)


def corrected_images(
    inventory: Inventory,
    cache: PixelCache,
    classes: Sequence[str],
    data: DataSettings,
    corrections: Mapping[str, Decision],
) -> tuple[ImageSet, np.ndarray]:
    """The images with corrected labels, and which are usable: not those corrected to what is none of `classes`."""
    images = ImageSet.of(inventory, cache, classes)
    labels, usable = images.labels.copy(), np.ones(len(images), bool)
    for row, (digest, record) in enumerate(zip(images.digests.tolist(), inventory.records, strict=True)):
        if digest in corrections and not record.marks:
            if label := corrections[digest].label_among(classes, data.class_map):
                labels[row] = classes.index(label)
            else:
                usable[row] = False
    return replace(images, labels=labels), usable


def preview_dataset(data: DataSettings, store: Store, secret: bytes, plan: Plan | None = None) -> LocalDataset:
    """Who would be in which split, without pixels. It ignores a plan's classes and folds, which could probe the lab."""
    private = bool(plan and plan.private)
    inventory = take_inventory(_consenting(list_either(data).records, store, private), THUMBNAILS)
    classes = sorted({name for record in inventory.records for name in record.names})
    images = ImageSet.of(inventory, PixelCache(THUMBNAILS.size), classes)
    lasting = _lasting_splits(inventory, data, store, secret, private)
    spared = bool(plan and plan.settings.folds) & (lasting == TEST)
    return _dealt(images, np.where(spared, NO_SPLIT, lasting), inventory)


def tie_images_to_patients(data: DataSettings, store: Store) -> None:
    """Brings records of format 1, which know patients by id alone, to where they can follow the images."""
    if store.ledger.lacks_images():
        records = list_either(data).records
        store.ledger.remember(dict(read_owners(records)))
        _consenting(records, store, private=False)


def withdrawn_owners(names: Sequence[tuple[str, str]], store: Store) -> dict[str, str]:
    """Who has withdrawn, given each file's digest and owner. Their new images are recorded as withdrawn too."""
    if not (named := store.patients.withdrawn()):
        return {}
    by_owner = defaultdict(list)
    for digest, owner in names:
        by_owner[owner].append(digest)
    for patient in named.keys() & by_owner.keys():
        store.patients.withdraw(patient, by_owner[patient])
    # An image that also lies under its withdrawn patient's name is a copy, and no sign of a new name.
    return store.patients.withdrawn(dict(sorted(names, key=lambda pair: pair[1] in named)))


def _consenting(records: Sequence[Record], store: Store, private: bool) -> list[Record]:
    """The records without those who withdrew, under this name or an earlier one."""
    if store.patients.withdrawn():
        names = read_owners(records)
        gone = withdrawn_owners(names, store)
        records = [record for record, (_, owner) in zip(records, names, strict=True) if owner not in gone]
    if not records:
        raise UserError("Every patient has withdrawn.")
    return ungrouped(records) if private else list(records)


def _dealt(images: ImageSet, splits: np.ndarray, inventory: Inventory) -> LocalDataset:
    return LocalDataset(
        {name: images.subset(splits == index) for index, name in enumerate(SPLITS)}, inventory.has_patients
    )


def fold_splits(lasting: np.ndarray, images: ImageSet, data: DataSettings, secret: bytes, plan: Plan) -> np.ndarray:
    """Each image's split in this study. In a cross-validation the lasting test patients stay unseen, and in no fold."""
    if not (plan.settings.folds and plan.settings.fold):
        return lasting
    first_owners = images.owners[np.unique(images.patients, return_index=True)[1]]
    of_group = split_for_fold(
        secret, first_owners, data.validation_share_of_rest, plan.settings.folds, plan.settings.fold
    )
    return np.where(lasting == TEST, -1, of_group[images.patients])


def _lasting_splits(inventory: Inventory, data: DataSettings, store: Store, secret: bytes, private: bool) -> np.ndarray:
    """Each image's split. Once a study has used a patient it is fixed, so growing data moves nobody into the test."""
    if private:
        inventory.check_no_shared_images()
    groups, owners = inventory.groups, inventory.owners_by_digest()
    store.ledger.remember(owners)
    # Under DP the hash sees to it that unused test patients stay so.
    of_group = store.patients.fixed_splits(store.ledger, owners, groups, spare_test=not private)
    free, own = of_group == NO_SPLIT, own_splits(inventory.records, groups)
    new = np.flatnonzero(free if own is None else free & np.isin(own, (TRAIN, NO_SPLIT)))
    if private or len(new) < FEWEST_TO_STRATIFY:
        first_owners = inventory.owners()[np.unique(groups, return_index=True)[1]]
        of_group[new] = split_by_hash(secret, first_owners[new], data.validation_share, data.test_share)
    else:
        classes, labels = np.unique([fold(record.label) for record in inventory.records], return_inverse=True)
        counts, rng = class_counts(groups, labels, len(classes)), stream(secret, "splits")
        test = hold_out(counts[new], data.test_share, rng)
        validation = hold_out(counts[new[~test]], data.validation_share_of_rest, rng)
        of_group[new[test]], of_group[new[~test]] = TEST, validation * VALIDATION
    # The lab's own split is only for those who have none yet.
    if own is not None:
        of_group = np.where(free, completed(own, np.where(of_group == NO_SPLIT, TRAIN, of_group)), of_group)
    return of_group[groups]
