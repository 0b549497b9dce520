"""A CSV manifest, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fedsmear.data.records import Record, fold, tidy
from fedsmear.data.text import read_text
from fedsmear.errors import UserError, some

HEADER_WITHIN = 50
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "diagnosis"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "lab": ("lab", "labid", "site", "hospital"),
}


def read_manifest(file: Path, root: Path, group_by: Sequence[str] = (), labelled: bool = True) -> list[Record]:
    text = read_text(file)
    try:
        separator, header_row, header = _find_header(file, text, ("path", "label") if labelled else ("path",))
        columns = _locate(file, header, group_by)
        if not labelled:
            columns.pop("label", None)
        rows = enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=separator), start=1)
        records = [
            _record(f"{file}, row {number}", row, len(header), columns, root, group_by)
            for number, row in islice(rows, header_row, None)
            if any(cell.strip() for cell in row) and [_heading(cell) for cell in row] != header
        ]
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV ({error}). Look for an unclosed quote.") from error
    if not records:
        raise UserError(f"{file} has a header but lists no image.")
    return records


def _heading(cell: str) -> str:
    return re.sub(r"[\s_.-]", "", fold(cell))


def _find_header(file: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=separator)
        for number, row in enumerate(islice(rows, HEADER_WITHIN), start=1):
            header = [_heading(cell) for cell in row]
            if all(set(HEADINGS[column]) & set(header) for column in required):
                return separator, number, header
    wanted = " and ".join(f"`{column}`" for column in required)
    raise UserError(f"{file} has no header with {wanted} in its first {HEADER_WITHIN} rows.")


def _locate(file: Path, header: list[str], group_by: Sequence[str]) -> dict[str, int]:
    columns = {}
    for column, headings in ({name: (_heading(name),) for name in group_by} | HEADINGS).items():
        accepted = headings[:1] if headings[0] in header else headings
        found = [index for index, heading in enumerate(header) if heading in accepted]
        if len(found) > 1:
            raise UserError(f"{file} has {len(found)} columns that could be `{column}`. Name just one so.")
        if found:
            columns[column] = found[0]
        elif column in group_by:
            raise UserError(f"data.group_by names {column}, but {file} has the columns {some(header, 10)}.")
    # Passing over a column of ids would quietly put one patient in several splits.
    unread = [heading for heading in header if heading.startswith(("patient", "subject"))]
    if "patient" not in columns and unread and not set(unread) <= {_heading(name) for name in group_by}:
        raise UserError(f"{file}: if the column `{unread[0]}` holds patient ids, name it `patient`; if not, rename it.")
    return columns


def _record(
    where: str, row: list[str], width: int, columns: dict[str, int], root: Path, group_by: Sequence[str]
) -> Record:
    if any(cell.strip() for cell in row[width:]):
        raise UserError(f"{where} has more cells than the header. Put quotes around text with a separator in it.")
    cells = {column: row[index].strip() if index < len(row) else "" for column, index in columns.items()}
    for column in ("path", "label", "patient"):
        if cells.get(column) == "":
            raise UserError(f"{where} has no {column}. Fill it in, or remove the row.")
    name = cells["path"].replace("\\", "/")
    if not (root / name).is_file():
        raise UserError(f"{where}: there is no file {root / name}.")
    return Record(
        path=root / name,
        name=name,
        label=cells.get("label", ""),
        patient=cells.get("patient"),
        site=cells.get("lab") or None,
        columns={column: tidy(cells[column]) or "(blank)" for column in group_by},
    )
