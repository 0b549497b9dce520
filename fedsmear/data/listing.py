"""From data settings to labelled records, without opening an image."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fedsmear.configs.schema import DataSettings
from fedsmear.data.arrays import read_arrays
from fedsmear.data.classes import map_classes
from fedsmear.data.folders import find_files, label_by_folder
from fedsmear.data.manifest import read_manifest
from fedsmear.data.own_split import with_own_split
from fedsmear.data.patients import identify_patients, join_spellings
from fedsmear.data.records import Record
from fedsmear.errors import UserError
from fedsmear.spelling import usual_spellings

SYNTHETIC_MARKER = "SYNTHETIC.txt"


@dataclass(frozen=True)
class Listing:
    root: Path
    records: list[Record]
    other_files: list[Path]
    joined_ids: list[list[str]]  # the spellings of each patient who had several

    @property
    def synthetic(self) -> bool:
        return (self.root / SYNTHETIC_MARKER).exists()


def list_images(data: DataSettings, by_site: bool = False, known_classes: Collection[str] = ()) -> Listing:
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
        manifest = read_manifest(data.manifest or source, root, data)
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
    """`doubt` is the manifest's question about a column that may hold ids."""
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
        for record in records
    ]
