"""A manifest: a table with a row for each image."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedsmear.configs.data import DataSettings
from fedsmear.configs.detect import PIXEL_SIZES
from fedsmear.data.own_split import is_a_split, split_named
from fedsmear.data.records import Record
from fedsmear.data.tables import HEADER_WITHIN, Table, read_table
from fedsmear.errors import UserError, brief, some
from fedsmear.spelling import NO, YES, bare, fold, heading, tidy, value_key
from fedsmear.splits import TEST, TRAIN

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "diagnosis"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "lab": ("lab", "labid", "site", "hospital"),
}
NUMBERED = "(id|identifier|uid|uuid|no|nr|num|number|code|key|ref)"
PERSON = "(patient|subject|participant|donor|person|individual|volunteer)"
SURELY_AN_ID = re.compile(
    f"{PERSON}{NUMBERED}?|(pt|pat|subj){NUMBERED}|(patient)?(mrn|medicalrecord){NUMBERED}?|nhsn.*"
)
# A slide or a case belongs to one patient, but a patient may have several.
MAYBE_AN_ID = re.compile(
    rf".*({PERSON}|pa[cz]ient|mrn|proband|pseudonym|initials).*|.*({NUMBERED}|name)|pt|pat"
    r"|(case|slide|sample|specimen|accession|subj|film|wsi|child|record|animal|mouse)(s|idx|index|label)?"
)
NO_ID = re.compile(
    r".*(age|sex|gender|weight|height|status|type|group|date|grid|valid|personnel)"
    rf"|(class|label|category|species|site|lab|hospital|stain|scanner|microscope|camera|field|cell|image|file)({NUMBERED}|name)"
)
SPLIT_TITLES, LOOSE_SPLIT_TITLES = ("split", "datasplit"), ("set", "subset", "partition")
SPLIT_FLAG = re.compile("is(train|training|val|valid|validation|test)")
SCALE_TITLE = re.compile("mpp|(microns?|micromet(re|er)s?|[μu]m)(per)?(pixel|px)|pixelsize(in)?(microns?|[μu]m)")
MOST_SPLIT_SPELLINGS = 20
LONGEST_VALUE = 200  # characters. In an array, one long note would make every image's value as long
MISSING = re.compile(r"|na|nan|#?n/a|<na>|null|#\S+[!?]")  # as tables write an empty cell, or a formula's error
MISSING_ID = re.compile(rf"{MISSING.pattern}|none|unknown|-|\?")
TOTAL = re.compile("(?i)(grand )?totals?:?")
REMARK = re.compile(r"(?i)|`+|\(.*\)|(grand )?(totals?|sum):?")
ROUNDED = re.compile(r"\d([.,]\d+)?e\+[1-9]\d")  # a long number, whose last digits a spreadsheet has dropped


@dataclass(frozen=True)
class Manifest:
    """A manifest's records, and any doubt about which column holds the patient."""

    records: list[Record]
    doubt: str | None  # a question about a column that may hold patient ids, to be put if none are found otherwise
    table: Table  # with a row for each record

    def filled(self, column: int) -> Iterator[tuple[int, int, str]]:
        """Each value in a column, after its record's place and its row's number."""
        for place, (number, row) in enumerate(self.table.rows):
            if column < len(row) and not MISSING_ID.fullmatch(fold(row[column])):
                yield place, number, row[column]

    def scales(self, file: Path) -> dict[Path, float]:
        """The microns per pixel of each image that it states them for. It was read from `file`."""
        return {
            self.records[place].path: microns_in(cell, f"{file}, row {number}")
            for column, title in enumerate(self.table.titles)
            if SCALE_TITLE.fullmatch(bare(title))
            for place, number, cell in self.filled(column)
        }


def microns_in(text: str, where: str) -> float:
    """The microns per pixel that `text` states."""
    with suppress(ValueError):
        if PIXEL_SIZES[0] <= (value := float(text.replace(",", "."))) <= PIXEL_SIZES[1]:
            return value
    raise UserError(
        f"{where}: microns per pixel must be from {PIXEL_SIZES[0]} to {PIXEL_SIZES[1]}, not {brief(text, 40)}."
    )


def read_manifest(
    file: Path, root: Path, data: DataSettings, labelled: bool | None = True, wanted: Collection[str] = ()
) -> Manifest:
    """Reads a manifest whose paths are relative to `root`. With `labelled=None`, any image may lack a label.

    The columns `wanted` are read if they are there, and change nothing else: a study must not learn whether they are.
    """
    required = ("path", "label") if labelled else ("path",)
    table = read_table(file, lambda header: all(set(HEADINGS[column]) & set(header) for column in required))
    if table is None:
        titles = " and ".join(f"`{column}`" for column in required)
        raise UserError(f"{file} has no header with {titles} in its first {HEADER_WITHIN} rows.")
    table = _without_remarks(table)
    if not table.rows:
        raise UserError(f"{file} has a header but lists no image.")
    columns = _locate(file, table, data, labelled is not False)
    groups = {name: _named(file, table, "data.group_by", name) for name in data.group_by}
    kept = groups | {name: table.header.index(heading(name)) for name in wanted if heading(name) in table.header}
    no_label = {name: index for name, index in columns.items() if name != "label"}

    def columns_of(row: list[str]) -> dict[str, int]:
        blank = not labelled and MISSING.fullmatch(fold("".join(row[columns.get("label", len(row)) :][:1])))
        return no_label if blank else columns

    records = [
        _record(f"{file}, row {number}", row, table.header, columns_of(row), kept, root) for number, row in table.rows
    ]
    undecided = "patient" not in columns and data.patient_column is None
    doubt = _doubt(file, table, {*columns.values(), *groups.values()}) if undecided else None
    return Manifest(records, doubt, table)


def _without_remarks(table: Table) -> Table:
    """A row of units or of totals names no image and gives no label, so nothing is lost with it."""
    places = [index for index, own in enumerate(table.header) if own in (*HEADINGS["path"], *HEADINGS["label"])]

    def is_remark(row: list[str]) -> bool:
        cells = [row[index] for index in places if index < len(row)]
        return all(REMARK.fullmatch(cell) for cell in cells) or bool(TOTAL.fullmatch(row[0]) and 0 in places)

    return replace(table, rows=[(number, row) for number, row in table.rows if not is_remark(row)])


def _values(table: Table, column: int) -> list[str]:
    return [row[column] for _, row in table.rows if column < len(row) and row[column]]


def _named(file: Path, table: Table, setting: str, name: str) -> int:
    if heading(name) not in table.header:
        raise UserError(f"{setting} names {name}, but {file} has the columns {some(table.titles, 10)}.")
    return table.header.index(heading(name))


def _locate(file: Path, table: Table, data: DataSettings, labelled: bool) -> dict[str, int]:
    header, found = table.header, {}
    for column, headings in HEADINGS.items():
        accepted = headings[:1] if headings[0] in header else headings
        found[column] = [index for index, own in enumerate(header) if own in accepted]
    if data.patient_pattern == "none":
        found["patient"] = []
    elif data.patient_column not in (None, "none"):
        found["patient"] = [_named(file, table, "data.patient_column", str(data.patient_column))]
    elif data.patient_column is None and not found["patient"]:  # not if it only says yes or no, or is blacked out
        named = (index for index, own in enumerate(header) if SURELY_AN_ID.fullmatch(own))
        found["patient"] = [index for index in named if len(set(_values(table, index))) > 2]
    if data.own_split:
        taken = {index for own in found.values() for index in own}
        others = [index for index in range(len(header)) if index not in taken]
        named_so = [index for index in others if header[index] in SPLIT_TITLES]
        found["split"] = [index for index in named_so or others if _holds_splits(table, index)]
    if not labelled:
        found["label"] = []
    for column, own in found.items():
        if len(own) > 1:
            titles = " and ".join(table.titles[index] for index in own)
            raise UserError(
                f"{file} has {len(own)} columns that could be `{column}`: {titles}. Name just one so"
                + ", or choose with data.patient_column" * (column == "patient")
                + "."
            )
    return {column: own[0] for column, own in found.items() if own}


def _holds_splits(table: Table, column: int) -> bool:
    """Whether a column is meant as the split. One that is, but is not understood, must be reported."""
    title, values = table.header[column], {row[column] if column < len(row) else "" for _, row in table.rows}
    if not 1 < len(values) <= MOST_SPLIT_SPELLINGS:
        return False
    named = set(map(split_named, values))
    loosely = title in LOOSE_SPLIT_TITLES and (named != {None} or set(map(value_key, values)) <= {"0", "1", "2"})
    return title in SPLIT_TITLES or loosely or bool(SPLIT_FLAG.fullmatch(title)) or is_a_split(named)


def _split_in(title: str, cell: str) -> int | None:
    """The split that a cell names. A column such as `is_test` says yes or no."""
    if not (flag := SPLIT_FLAG.fullmatch(title)):
        return split_named(cell)
    yes = split_named(flag[1])
    return yes if value_key(cell) in YES else (TEST if yes == TRAIN else TRAIN) if value_key(cell) in NO else None


def _doubt(file: Path, table: Table, read: set[int]) -> str | None:
    """Passing over a column of ids would quietly put one patient in several splits. Unique values could not."""
    for index, own in enumerate(table.header):
        if index not in read and MAYBE_AN_ID.fullmatch(own) and not NO_ID.fullmatch(own):
            values = _values(table, index)
            if 2 < len(set(map(value_key, values))) < len(values) or (values and re.match(PERSON, own)):
                title = table.titles[index]
                return (
                    f"{file}: does the column `{title}` say which patient an image is from? If so, name it `patient` "
                    f"or add data.patient_column='{title}'. If not, add data.patient_column=none."
                )
    return None


def _record(
    where: str, row: list[str], header: list[str], columns: dict[str, int], groups: dict[str, int], root: Path
) -> Record:
    if any(row[(width := len(header)) :]):
        raise UserError(f"{where} has more cells than the header. Put quotes around text with a separator in it.")
    row = row + [""] * (width - len(row))
    cells = {column: row[index] for column, index in columns.items()}
    for column in ("path", "label", "patient"):
        if column in cells and (MISSING_ID if column == "patient" else MISSING).fullmatch(fold(cells[column])):
            raise UserError(f"{where} has no {column}. Fill it in, or remove the row.")
    if ROUNDED.fullmatch(value_key(cells.get("patient", ""))):
        raise UserError(f"{where}: a spreadsheet has rounded the id to {cells['patient']}. Export the ids as text.")
    split = _split_in(header[columns["split"]], cells["split"]) if "split" in cells else None
    if "split" in cells and split is None:
        raise UserError(
            f"{where}: the split `{cells['split']}` is not train, val or test. "
            "Correct it, or split anew with data.own_split=false."
        )
    name = cells["path"].replace("\\", "/")
    if not (root / name).is_file():
        raise UserError(f"{where}: there is no file {root / name}.")
    return Record(
        path=root / name,
        name=name,
        label=cells.get("label", ""),
        patient=cells.get("patient"),
        site=None if MISSING.fullmatch(fold(cells.get("lab", ""))) else cells["lab"],
        columns={column: tidy(row[index])[:LONGEST_VALUE] or "(blank)" for column, index in groups.items()},
        split=split,
    )
