"""A user's manifest or label file, as text."""

from pathlib import Path

from fedsmear.errors import UserError

MAX_BYTES = 200_000_000


def check_size(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"The file {file} does not exist.")
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than the {MAX_BYTES // 10**6} MB allowed for a manifest or label file.")


def read_text(file: Path) -> str:
    check_size(file)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{file} is not UTF-8 text. Save it again as UTF-8; spreadsheets say "CSV UTF-8".') from error
