"""A split that the user brings, as a column or as folders."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedsmear.data.records import Record
from fedsmear.errors import UserError
from fedsmear.spelling import fold
from fedsmear.splits import NO_SPLIT, SPLITS, TEST, TRAIN, VALIDATION

WORDS = ("train|training", "val|valid|validation|validate|eval|evaluation", "test|testing|holdout|heldout")
# These mean a split only as the whole of a name.
SHORT_WORDS = ("trainval|trn|tr|development", "dev|va|tune|tuning", "tst|te")
ANEW = "or split anew with data.own_split=false"


@lru_cache(4096)
def _split_named_alone(text: str) -> int | None:
    letters = re.sub(r"[\W\d_]", "", fold(text))
    patterns = (
        f"({own}|{short})(set|data|dataset|split|images|imgs)?" for own, short in zip(WORDS, SHORT_WORDS, strict=True)
    )
    return next((split for split, pattern in enumerate(patterns) if re.fullmatch(pattern, letters)), None)


@lru_cache(4096)
def split_named(text: str) -> int | None:
    """The split that a cell or a folder names, as in `Training`, `val2017`, `test_set` or `cell_images_train`."""
    if (alone := _split_named_alone(text)) is not None:
        return alone
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", text)]
    named = [split for split, own in enumerate(WORDS) if set(own.split("|")) & set(words)]
    return named[0] if len(named) == 1 else None


def split_folder(folders: Sequence[str]) -> int | None:
    """Which of an image's folders names its split: the innermost that says nothing else, or else that can."""
    levels = (
        level
        for named in (_split_named_alone, split_named)
        for level in reversed(range(len(folders)))
        if named(folders[level]) is not None
    )
    return next(levels, None)


def without_split(folders: tuple[str, ...]) -> tuple[str, ...]:
    """An image's folders, less the one that names its split."""
    level = split_folder(folders)
    return folders if level is None else folders[:level] + folders[level + 1 :]


@lru_cache(4096)
def _folder_split(folder: str) -> int | None:
    folders = folder.split("/")
    return None if (level := split_folder(folders)) is None else split_named(folders[level])


def is_a_split(splits: Iterable[int | None]) -> bool:
    """Whether there is a training part and another. One folder called `train` is only a folder."""
    named = set(splits) - {None}
    return TRAIN in named and len(named) > 1


def are_split(names: Iterable[str]) -> bool:
    """Whether the folders in these paths make a split."""
    return is_a_split(_folder_split(name.rpartition("/")[0]) for name in names)


def with_own_split(records: list[Record]) -> list[Record]:
    """The records with their split from a column, else from folders, else with none."""
    if is_a_split(record.split for record in records):
        return records
    if are_split(record.name for record in records):
        return [replace(record, split=_folder_split(record.name.rpartition("/")[0])) for record in records]
    return [record if record.split is None else replace(record, split=None) for record in records]


def own_splits(records: Sequence[Record], groups: np.ndarray) -> np.ndarray | None:
    """The split of each group of images that must stay together, if the user brought one. Some may be NO_SPLIT."""
    first: dict[int, Record] = {}
    for record, group in zip(records, groups.tolist(), strict=True):
        if record.split is not None and (other := first.setdefault(group, record)).split != record.split:
            who = f"Patient {record.patient}" if record.patient else "One image, as its augmented copies,"
            who = who if other.patient == record.patient else f"{who}, who shares an image with {other.patient},"
            raise UserError(
                f"{who} is in both {SPLITS[other.split or 0]} ({other.name}) and {SPLITS[record.split]} "
                f"({record.name}), which would make the scores too high. Keep each on one side, {ANEW}."
            )
    if not first:
        return None
    splits = np.full(groups.max() + 1, NO_SPLIT)
    splits[list(first)] = [record.split for record in first.values()]
    return splits


def may_go_to(split: int, own: np.ndarray) -> np.ndarray:
    """The groups from which a part may be drawn: those with none and, if the user gave no such part, training's."""
    return (own == NO_SPLIT) | ((own == TRAIN) & (split not in own))


def completed(own: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The user's split, with the `drawn` one wherever that says nothing."""
    allowed = np.choose(drawn, [may_go_to(split, own) for split in (TRAIN, VALIDATION, TEST)])
    return np.where(allowed, drawn, own)
