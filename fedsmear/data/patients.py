"""Who each image belongs to."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fedsmear.data.records import Record, usual_spellings
from fedsmear.errors import UserError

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
    if ids_per_lab:
        ids = [f"{record.site}/{patient}" for record, patient in zip(records, ids, strict=True)]
    usual = usual_spellings(ids)
    return [replace(record, patient=usual[patient]) for record, patient in zip(records, ids, strict=True)]


def _extract(pattern: str, record: Record) -> str:
    match = re.search(pattern, record.name if "/" in pattern else record.path.name)
    patient = match and next(filter(None, match.groups()), match[0])
    if not patient:
        raise UserError(
            f"No patient id in {record.name} (pattern {pattern}). Rename the file, set data.patient_pattern, "
            "or split by image with data.patient_pattern=none."
        )
    return patient
