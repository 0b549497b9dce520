"""Who each image belongs to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fedsmear.data.records import Record
from fedsmear.errors import UserError, some
from fedsmear.spelling import usual_spellings

NIH_NAME = r"^(C\d+).*_cell_\d+"
C_NMC_NAME = r"^UID_(H?\d+)_\d+_\d+"
KNOWN_NAMES = f"(?i){NIH_NAME}|{C_NMC_NAME}"


def identify_patients(records: Sequence[Record], pattern: str | None, ids_per_lab: bool) -> list[Record]:
    """Ids come from the manifest, else `pattern`, else a known naming scheme. `none` switches them off."""
    if pattern == "none":
        return [replace(record, patient=None) for record in records]
    ids = [record.patient for record in records if record.patient]
    if not ids:
        if not pattern and not any(re.search(KNOWN_NAMES, record.path.name) for record in records):
            return list(records)
        ids = [_extract(pattern or KNOWN_NAMES, record) for record in records]
    if len(ids) < len(records):
        raise UserError("Only some of the images have a patient. List them all in one manifest.")
    if ids_per_lab:
        ids = [f"{record.site}/{patient}" for record, patient in zip(records, ids, strict=True)]
    return [replace(record, patient=patient) for record, patient in zip(records, ids, strict=True)]


def join_spellings(records: Sequence[Record]) -> tuple[list[Record], list[list[str]]]:
    """Gives each patient one spelling. Also returns, for each who had several, what those were."""
    usual = usual_spellings(record.patient for record in records if record.patient)
    spellings = defaultdict(list)
    for spelling in sorted(usual):
        spellings[usual[spelling]].append(spelling)
    joined = [replace(record, patient=record.patient and usual[record.patient]) for record in records]
    return joined, [own for own in spellings.values() if len(own) > 1]


def describe_joined(joined: Sequence[Sequence[str]]) -> str:
    shown = some([" = ".join(own) for own in joined], 3)
    return f"Ids that differ only in spelling were joined, for {len(joined):,} patients: {shown}."


def _extract(pattern: str, record: Record) -> str:
    match = re.search(pattern, record.name if "/" in pattern else record.path.name)
    patient = match and next(filter(None, match.groups()), match[0])
    if not patient:
        raise UserError(
            f"No patient id in {record.name} (pattern {pattern}). Rename the file, set data.patient_pattern, "
            "or split by image with data.patient_pattern=none."
        )
    return patient
