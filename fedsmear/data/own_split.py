"""A split that the user brings, as a column or as folders."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedsmear.data.records import Record
from fedsmear.data.tables import heading
from fedsmear.errors import UserError

TRAIN, VALIDATION, TEST = range(3)
NAMES = ("train", "validation", "test")
SPELLINGS = ("train|training|trainval|trn|tr", "val|valid|validation|validate|dev", "test|testing|tst|holdout|heldout")
PATTERNS = [re.compile(rf"\d*(?:{own})(?:set|data|dataset|split|images|imgs|\d{{4}})?") for own in SPELLINGS]
ANEW = "or split anew with data.own_split=false"


@lru_cache(4096)
def split_named(text: str) -> int | None:
    """The split that a cell or a folder names, as in `Training`, `val2017` or `test_set`."""
    return next((split for split, pattern in enumerate(PATTERNS) if pattern.fullmatch(heading(text))), None)


def split_folder(folders: Sequence[str]) -> int | None:
    """Which of an image's folders names its split: the innermost that can."""
    return next((level for level in reversed(range(len(folders))) if split_named(folders[level]) is not None), None)


def _folder_split(name: str) -> int | None:
    folders = name.split("/")[:-1]
    return None if (level := split_folder(folders)) is None else split_named(folders[level])


def are_split(names: Iterable[str]) -> bool:
    """Whether the folders in these paths name several splits. One folder called `train` is only a folder."""
    return len({_folder_split(name) for name in names} - {None}) > 1


def with_own_split(records: list[Record]) -> list[Record]:
    """The records with their split from a column, else from folders, else with none."""
    if records[0].split is None and are_split(record.name for record in records):
        records = [replace(record, split=_folder_split(record.name)) for record in records]
    if len({record.split for record in records}) > 1:
        return records
    return records if records[0].split is None else [replace(record, split=None) for record in records]


def own_splits(records: Sequence[Record], groups: np.ndarray) -> np.ndarray | None:
    """The split of each group of images that must stay together, if the user brought one."""
    if all(record.split is None for record in records):
        return None
    first: dict[int, Record] = {}
    for record, group in zip(records, groups.tolist(), strict=True):
        if record.split is None:
            raise UserError(f"{record.name} lies in no train, val or test folder. Move it into one, {ANEW}.")
        if (other := first.setdefault(group, record)).split != record.split:
            who = f"Patient {record.patient}" if record.patient else "One image, as its augmented copies,"
            who = who if other.patient == record.patient else f"{who}, who shares an image with {other.patient},"
            raise UserError(
                f"{who} is in both {NAMES[other.split or 0]} ({other.name}) and {NAMES[record.split]} ({record.name}), "
                f"which would make the scores too high. Keep each on one side, {ANEW}."
            )
    splits = np.array([first[group].split for group in range(len(first))])
    if TRAIN not in splits:
        raise UserError(f"The data's own split has no training images. Add them, {ANEW}.")
    return splits


def completed(own: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The user's split. A part that it lacks is taken from its training part, where the `drawn` split has it."""
    return np.where((own == TRAIN) & ~np.isin(drawn, own), drawn, own)
