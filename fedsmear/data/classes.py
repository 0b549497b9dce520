"""Class names: the user's map, and which class is the diseased one."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedsmear.data.records import Record
from fedsmear.errors import UserError, some
from fedsmear.spelling import NO, YES, fold, usual_spellings, value_key

MAX_CLASSES = 200


def map_classes(records: Sequence[Record], class_map: Mapping[str, str | None]) -> list[Record]:
    """Renames, merges and drops classes, and gives each class one spelling."""
    present = {value_key(record.label) for record in records}
    if absent := [name for name in class_map if value_key(name) not in present]:
        raise UserError(f"data.class_map names {some(absent)}, but the classes are {some(sorted(present))}.")
    targets = {value_key(old): new or "ignore" for old, new in class_map.items()}
    kept = [record for record in records if targets.get(value_key(record.label)) != "ignore"]
    if not kept:
        raise UserError("data.class_map ignores every class.")
    labels = [targets.get(value_key(record.label), record.label) for record in kept]
    usual = usual_spellings(labels)
    if (keys := set(map(value_key, usual))) <= YES | NO and len(keys) > 2:  # one answer, such as TRUE, also written 1
        usual = {label: str(int(value_key(label) in YES)) for label in usual}
    pairs = zip(kept, map(usual.__getitem__, labels), strict=True)
    return [record if record.label == label else replace(record, label=label) for record, label in pairs]


def known_spellings(labels: Collection[str], classes: Sequence[str], owner: str) -> dict[str, str]:
    """Each label as a model's or a study's classes spell it."""
    known = {value_key(name): name for name in classes}
    if strange := sorted(label for label in labels if value_key(label) not in known):
        blanks = ",".join(f"{name}:CLASS" for name in strange[:5])  # a guess could swap the sick and the well
        raise UserError(
            f"The {owner}'s classes are {some(classes)}, not {some(strange)}. "
            f"Translate with data.class_map='{{{blanks}}}', putting the right class, or ignore, for each CLASS."
        )
    return {label: known[value_key(label)] for label in labels}


def study_classes(records: Sequence[Record]) -> tuple[str, ...]:
    """The sorted classes of the records, once checked for number and for mistyped labels."""
    classes = tuple(sorted({record.label for record in records}, key=fold))
    if len(classes) < 2:
        raise UserError(f"Only one class, {classes[0]}, was found. Training needs at least two.")
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{len(classes)} classes were found ({some(classes)}). The limit is {MAX_CLASSES}.")
    _check_for_slips(records)
    return classes


def _check_for_slips(records: Sequence[Record]) -> None:
    """A mistyped label would quietly become a class of its own, and a two-class study would lose its positive."""
    counts, seen = Counter(record.label for record in records), dict[str, str]()
    for label, count in counts.most_common():
        bare = re.sub(r"[\s.,;:!?*_'\"\x00-\x1f]+(?!\d)", "", fold(label))
        twin = seen.setdefault(bare, label)
        if twin != label or (count < 3 and len(counts) > 2 and len(records) >= 50):
            example = next(record.name for record in records if record.label == label)
            doubt = f"looks like {twin}" if twin != label else f"has only {count} of {len(records):,} images"
            raise UserError(
                f"The class {label!r} ({example}) {doubt}. Correct it, or merge or ignore it in data.class_map."
            )
