"""A real lab's images for a study: read afresh, under the study's class names, in splits that last."""

import numpy as np

from fedsmear.client.lab import Holdings
from fedsmear.client.store import Store
from fedsmear.configs.schema import DataSettings
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.data.records import Record, fold
from fedsmear.data.sources import list_for, spelt_as, ungrouped
from fedsmear.data.splits import class_counts, hold_out, split_by_hash, split_for_fold
from fedsmear.errors import Refusal, UserError
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.seeds import stream

FEWEST_TO_STRATIFY = 5


def study_records(data: DataSettings, store: Store, plan: Plan) -> list[Record]:
    withdrawn = store.patients.withdrawn()
    records = list_for(data, plan.detects, known=plan.classes).records
    records = [record for record in records if fold(record.patient or "") not in withdrawn]
    try:
        return spelt_as(records, plan.classes, "study")
    except UserError as error:
        raise Refusal("its class names differ from the study's, and need a class_map in its policy") from error


def load_holdings(data: DataSettings, store: Store, secret: bytes, plan: Plan) -> Holdings:
    records = study_records(data, store, plan)
    if not records:
        raise UserError("Every patient has withdrawn.")
    store.cache.mkdir(exist_ok=True)
    cache = PixelCache(plan.settings.image.size, store.cache)
    inventory = take_inventory(ungrouped(records) if plan.private else records, plan.settings.image, cache.append)
    if plan.private:
        inventory.check_no_shared_images()
    images = ImageSet.of(inventory, cache, plan.classes)
    splits = fold_splits(_lasting_splits(images, data, store, secret, plan), images, data, secret, plan)
    return Holdings({name: images.subset(splits == index) for index, name in enumerate(SPLITS)}, inventory.has_patients)


def fold_splits(lasting: np.ndarray, images: ImageSet, data: DataSettings, secret: bytes, plan: Plan) -> np.ndarray:
    """In a cross-validation the lasting test patients stay unseen, and in no fold."""
    if not (plan.settings.folds and plan.settings.fold):
        return lasting
    first_owners = images.owners[np.unique(images.patients, return_index=True)[1]]
    of_group = split_for_fold(
        secret, first_owners, data.validation_share_of_rest, plan.settings.folds, plan.settings.fold
    )
    return np.where(lasting == SPLITS.index("test"), -1, of_group[images.patients])


def _lasting_splits(images: ImageSet, data: DataSettings, store: Store, secret: bytes, plan: Plan) -> np.ndarray:
    """Once a study has used a patient, their split is fixed, so growing data never moves them into the test."""
    used = store.ledger.spent("patient")
    # A cross-validation uses no test patient, but relies on their staying so. Under DP the hash sees to that.
    spared = SPLITS.index("test") if used and not plan.private else None
    fixed = {name: split for name, split in store.patients.splits().items() if name in used or split == spared}
    splits = np.array([fixed.get(owner, -1) for owner in images.owners])
    of_group = np.full(images.patients.max() + 1, -1)
    np.maximum.at(of_group, images.patients, splits)

    new = np.flatnonzero(of_group < 0)
    if plan.private or len(new) < FEWEST_TO_STRATIFY:
        first_owners = images.owners[np.unique(images.patients, return_index=True)[1]]
        of_group[new] = split_by_hash(secret, first_owners[new], data.validation_share, data.test_share)
    else:
        counts, rng = class_counts(images.patients, images.labels, len(plan.classes)), stream(secret, "splits")
        test = hold_out(counts[new], data.test_share, rng)
        validation = hold_out(counts[new[~test]], data.validation_share_of_rest, rng)
        of_group[new[test]], of_group[new[~test]] = SPLITS.index("test"), validation * SPLITS.index("validation")
    splits = np.where(splits < 0, of_group[images.patients], splits)
    store.patients.keep_splits(dict(zip(images.owners.tolist(), splits.tolist(), strict=True)))
    return splits
