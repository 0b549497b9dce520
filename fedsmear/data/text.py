"""A user's manifest or label file, as text."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedsmear.errors import UserError

MAX_BYTES = 200_000_000


def check_size(file: Path, size: int | None = None) -> None:
    """`size` is that of a packed file's contents."""
    if not file.is_file():
        raise UserError(f"The file {file} does not exist.")
    if (size or file.stat().st_size) > MAX_BYTES:
        raise UserError(f"{file} is larger than the {MAX_BYTES // 10**6} MB allowed for a manifest or label file.")


def read_text(file: Path) -> str:
    """UTF-8, UTF-16 with its byte order mark, or Windows-1252: what spreadsheets save."""
    check_size(file)
    return UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
