"""From data settings to records with a class and a patient, without opening an image."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedsmear.configs.data import DataSettings
from fedsmear.data.classes import map_classes
from fedsmear.data.folders import find_files, label_by_folder
from fedsmear.data.manifest import read_manifest
from fedsmear.data.npz import read_arrays
from fedsmear.data.own_split import with_own_split
from fedsmear.data.records import Record
from fedsmear.errors import UserError, some
from fedsmear.spelling import usual_spellings

SYNTHETIC_MARKER = "SYNTHETIC.txt"
NIH_NAME = r"^(C\d+).*_cell_\d+"
C_NMC_NAME = r"^UID_(H?\d+)_\d+_\d+"


@dataclass(frozen=True)
class Listing:
    """What a data folder or manifest holds: its records, and the files that are not used."""

    root: Path
    records: list[Record]
    other_files: list[Path]
    joined_ids: list[list[str]]  # the spellings of each patient who had several

    @property
    def synthetic(self) -> bool:
        """Whether fedsmear drew these images."""
        return (self.root / SYNTHETIC_MARKER).exists()


def list_images(
    data: DataSettings, by_site: bool = False, known_classes: Collection[str] = (), wanted: Collection[str] = ()
) -> Listing:
    """The images with a class each, from class folders, a manifest or an .npz file."""
    source = data.root or data.manifest
    if source is None:
        raise UserError("Say where the images are: data.root=FOLDER, or data.manifest=FILE.csv.")
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    root = source if source.is_dir() else source.parent
    class_map = data.class_map or {}
    other_files, doubt = list[Path](), None
    packed = source.suffix.lower() == ".npz" and source.is_file()
    if data.manifest or (source.is_file() and not packed):
        manifest = read_manifest(data.manifest or source, root, data, wanted=wanted)
        records, doubt = manifest.records, manifest.doubt
    elif data.group_by or data.patient_column not in (None, "none"):
        setting = "group_by" if data.group_by else "patient_column"
        raise UserError(f"data.{setting} names a manifest column. Give the manifest as data.manifest=FILE.csv.")
    elif packed:
        records = read_arrays(source)
    else:
        images, other_files = find_files(root)
        other_files = [path for path in other_files if path.name != SYNTHETIC_MARKER]
        known = [*known_classes, *class_map, *filter(None, [data.positive])]
        records = label_by_folder(root, images, data.class_level, known, by_site, data.own_split)
    return finish_listing(data, root, map_classes(records, class_map), other_files, doubt)


def finish_listing(
    data: DataSettings, root: Path, records: list[Record], other_files: list[Path], doubt: str | None = None
) -> Listing:
    """Gives the records their patients and own split, and sorts them.

    `doubt` is the manifest's question about a column that may hold ids.
    """
    records, joined = join_spellings(identify_patients(_one_spelling(records), data.patient_pattern, data.ids_per_lab))
    if doubt and records[0].patient is None and data.patient_pattern != "none":
        raise UserError(doubt)
    records = with_own_split(records) if data.own_split else records
    # Sorted, so that the order of a manifest's rows changes nothing.
    return Listing(root, sorted(records, key=lambda record: record.name), other_files, joined)


def _one_spelling(records: list[Record]) -> list[Record]:
    sites = usual_spellings(record.site for record in records if record.site)
    values = usual_spellings(value for record in records for value in record.columns.values())
    return [
        replace(
            record,
            site=record.site and sites[record.site],
            columns={column: values[value] for column, value in record.columns.items()},
        )
        if record.site or record.columns
        else record
        for record in records
    ]


KNOWN_NAMES = f"(?i){NIH_NAME}|{C_NMC_NAME}"


def identify_patients(records: Sequence[Record], pattern: str | None, ids_per_lab: bool) -> list[Record]:
    """The records with ids from the manifest, else `pattern`, else a known naming scheme. `none` gives no ids."""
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
    respelt = {spelling for spelling in usual if usual[spelling] != spelling}
    joined = [replace(each, patient=usual[each.patient]) if each.patient in respelt else each for each in records]
    return joined, [own for own in spellings.values() if len(own) > 1]


def describe_joined(joined: Sequence[Sequence[str]]) -> str:
    """A sentence on the ids that `join_spellings` joined."""
    shown = some([" = ".join(own) for own in joined], 3)
    return f"Ids that differ only in spelling were joined, for {len(joined):,} patients: {shown}."


def patient_in(pattern: str, record: Record) -> str | None:
    """The id that `pattern` finds in a file's name, or in its path if the pattern has a slash."""
    match = re.search(pattern, record.name if "/" in pattern else record.path.name)
    return next(filter(None, match.groups()), match[0]) if match else None


def _extract(pattern: str, record: Record) -> str:
    if not (patient := patient_in(pattern, record)):
        raise UserError(
            f"No patient id in {record.name} (pattern {pattern}). Rename the file, set data.patient_pattern, "
            "or split by image with data.patient_pattern=none."
        )
    return patient
