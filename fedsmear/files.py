"""Writing files so that a crash loses nothing, and reading back the versioned ones."""

import csv
import io
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsmear.errors import UserError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. After a crash or a full disk, `path` holds either its old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def check_unused(folder: Path, mend: str = "Name a new folder.") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. {mend}")


def private_folder(folder: Path) -> None:
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format` this release understands."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by fedsmear.") from error
    check_format(path, version, newest)
    return dict(content)


def check_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(f"{path} has format {version}; this release reads up to {newest}. Upgrade fedsmear.")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], mode: int = 0o666) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([_as_text(cell) for cell in row] for row in rows)
    write_atomically(path, text.getvalue().encode(errors="surrogateescape"), mode)


def _as_text(cell: object) -> object:
    """Stops a spreadsheet from running a user's name as a formula."""
    if isinstance(cell, Path):
        return f"./{cell}" if str(cell).startswith(FORMULA_STARTS) else str(cell)
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS):
        return f"'{cell}"
    return cell
