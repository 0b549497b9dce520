"""Writing files so that a crash or a power cut loses nothing, and reading back the versioned ones."""

import csv
import errno
import io
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsmear.documents import parse_json
from fedsmear.errors import UserError
from fedsmear.faults import WRONG_SHAPE, writing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
DRAFTS = ".*.draft"  # of single files
OPENING = ".opening"  # the draft of a whole folder: see `folders.filling`


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A drop folder cannot be opened, and some network file systems flush no folder.
        if not (path.is_dir() and error.errno in (errno.EACCES, errno.EINVAL, errno.ENOTSUP)):
            raise


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Makes it and its parents. Each is flushed, or a power cut could take it along with the flushed files in it."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        flush(folder.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. After a crash or a full disk, `path` holds either its old content or the new."""
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    with writing(path):
        make_folder(path.parent)
        try:
            yield draft
            flush(draft)
            draft.replace(path)
            flush(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def check_unused(folder: Path, mend: str = "Name a new folder.") -> None:
    """What a killed attempt to fill the folder has left does not count."""
    ours = {OPENING, *half_moved(folder)}
    if folder.exists() and (
        not folder.is_dir() or any(path.name not in ours and not path.match(DRAFTS) for path in folder.iterdir())
    ):
        raise UserError(f"{folder} already exists and is not an empty folder. {mend}")


def half_moved(folder: Path) -> set[str]:
    """The names that had moved from the draft into `folder` when `folders.filling` stopped short of the last."""
    try:
        names, left = json.loads((folder / OPENING / "moving.json").read_bytes()), folder / OPENING / "files"
        waiting = {path.name for path in left.iterdir()}
        return {path.name for path in folder.iterdir()} & set(names) - waiting if waiting else set()
    except (OSError, *WRONG_SHAPE):
        return set()


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format` this release understands."""
    try:
        content = parse_json(path.read_bytes(), path)
        version = int(content["format"])
    except (UserError, *WRONG_SHAPE) as error:
        raise UserError(f"{path} is damaged, or was not written by fedsmear. Copy it again, or restore it.") from error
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
