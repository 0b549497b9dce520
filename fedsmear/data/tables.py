"""A user's manifest or label file: as text, or as the rows under a header, from separated text or a workbook."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from fedsmear.errors import UserError, some
from fedsmear.spelling import heading

HEADER_WITHIN = 50
WORKBOOKS, OTHER_WORKBOOKS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", *WORKBOOKS, *OTHER_WORKBOOKS}
MOST_COLUMNS = 1000  # of a sheet. One stray cell far to the right must not make every row that long
IsHeader = Callable[[list[str]], bool]  # given a row's headings
MAX_TEXT_BYTES = 200_000_000


@dataclass(frozen=True)
class Table:
    """A header and the rows under it, as text."""

    titles: list[str]  # as written
    header: list[str]  # as headings
    rows: list[tuple[int, list[str]]]  # each with its number in the file, and no blank or repeated header among them


def read_table(file: Path, is_header: IsHeader) -> Table | None:
    """The table in a CSV file or a workbook, or None if no header stands within the first rows."""
    if file.suffix.lower() in OTHER_WORKBOOKS:
        raise UserError(f"{file} is in a format that is not read. Save it as .xlsx or .csv.")
    if file.suffix.lower() in WORKBOOKS:
        return _read_workbook(file, is_header)
    text = read_text(file)

    def rows(separator: str, end: int | None = None) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text[:end], newline=""), delimiter=separator)

    def width(separator: str) -> int:
        table = _under_header(islice(rows(separator, 100_000), HEADER_WITHIN), is_header)
        return len(table.header) if table else 0

    try:
        # The first wins a tie, so that a list with one column may have commas in its paths.
        return _under_header(rows(max("\t,;|", key=width)), is_header)
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV ({error}). Look for an unclosed quote.") from error


def _under_header(rows: Iterable[list[str]], is_header: IsHeader) -> Table | None:
    numbered = enumerate(rows, start=1)
    for _, titles in islice(numbered, HEADER_WITHIN):
        if is_header(header := [heading(cell) for cell in titles]):
            filled = ((number, [cell.strip() for cell in row]) for number, row in numbered if "".join(row).strip())
            body = [each for each in filled if any(map(str.__ne__, map(heading, each[1]), header))]
            return Table([cell.strip() for cell in titles], header, body)
    return None


def _read_workbook(file: Path, is_header: IsHeader) -> Table | None:
    import openpyxl  # slow to load, and seldom needed

    check_size(file)
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(file, sum(part.file_size for part in archive.infolist()))
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            tables = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state too few rows
                rows = (["" if cell is None else str(cell) for cell in row[:MOST_COLUMNS]] for row in sheet.values)
                if sheet.sheet_state == "visible" and (table := _under_header(rows, is_header)):
                    width = len(table.header)  # what lies beside a sheet's table is a note, and no stray separator
                    tables[sheet.title] = replace(table, rows=[(number, row[:width]) for number, row in table.rows])
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError, EOFError) as error:
        raise UserError(f"{file} is damaged, has a password or is no workbook. Save it again as .xlsx.") from error
    if len(filled := [title for title, table in tables.items() if table.rows]) > 1:
        raise UserError(f"{file} lists images on several sheets: {some(filled)}. Keep them all on one.")
    return tables[filled[0]] if filled else next(iter(tables.values()), None)


def check_size(file: Path, size: int | None = None) -> None:
    """Raises if the file is missing or too large. `size` is that of a packed file's contents."""
    if not file.is_file():
        raise UserError(f"The file {file} does not exist.")
    if (size or file.stat().st_size) > MAX_TEXT_BYTES:
        raise UserError(f"{file} is larger than the {MAX_TEXT_BYTES // 10**6} MB allowed for a manifest or label file.")


def read_text(file: Path) -> str:
    """A file's text, from UTF-8, UTF-16 with its byte order mark, or Windows-1252: what spreadsheets save."""
    from bs4.dammit import UnicodeDammit  # slow to import, and images alone do not need it

    check_size(file)
    return UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
