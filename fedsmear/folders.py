"""Filling a new folder all at once, so that a kill part-way leaves nothing that must be deleted by hand."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedsmear.errors import UserError
from fedsmear.faults import WRONG_SHAPE, DiskFull, writing
from fedsmear.files import DRAFTS, flush, make_folder, write_atomically

FOLDER_DRAFT = ".opening"  # the draft of a whole folder: see `filling`


@contextmanager
def locked(lock: Path, folder: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system lets go however this one ends."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another process is working on {folder}. Wait for it, or stop it.") from error
    with held:
        yield


@contextmanager
def filling(folder: Path, last: str = "", private: bool = False) -> Iterator[Path]:
    """Yields an empty draft, whose files then move into the unused `folder`. The one that marks it whole is `last`."""
    check_unused(folder)
    staging, new = folder / FOLDER_DRAFT, not folder.exists()
    draft = staging / "files"
    with writing(folder):
        make_folder(staging)
        if private:
            folder.chmod(0o700)
        with locked(staging / ".lock", folder):
            try:
                check_unused(folder)  # another process may have filled it meanwhile
                _undo(folder, draft)
                make_folder(draft)
                yield draft
                _move_in(draft, folder, last)
            except DiskFull as fault:
                raise DiskFull(str(fault).replace(str(draft), str(folder))) from fault
            finally:
                _undo(folder, draft)
                shutil.rmtree(staging, ignore_errors=True)
                if new:
                    with suppress(OSError):
                        folder.rmdir()  # only if it is empty


def _move_in(draft: Path, folder: Path, last: str) -> None:
    names = sorted((file.name for file in draft.iterdir()), key=lambda name: name == last)
    write_atomically(draft.with_name("moving.json"), json.dumps(names).encode())
    for name in names:
        if name == last:
            flush(folder)  # else a power cut could keep the mark and lose the rest
        (draft / name).rename(folder / name)
    flush(folder)
    flush(draft)


def _undo(folder: Path, draft: Path) -> None:
    """Removes what an unfinished `filling` left, in an order that can itself be killed at any point."""
    for path in (*(folder / name for name in half_moved(folder)), draft.with_name("moving.json"), draft):
        remove(path)
    for path in folder.glob(DRAFTS):
        remove(path)


def remove(path: Path) -> None:
    """Deletes a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_unused(folder: Path, mend: str = "Name a new folder.") -> None:
    """Raises unless the folder is missing or empty. What a killed `filling` has left does not count."""
    ours = {FOLDER_DRAFT, *half_moved(folder)}
    if folder.exists() and (
        not folder.is_dir() or any(path.name not in ours and not path.match(DRAFTS) for path in folder.iterdir())
    ):
        raise UserError(f"{folder} already exists and is not an empty folder. {mend}")


def half_moved(folder: Path) -> set[str]:
    """The names that had moved from the draft into `folder` when `filling` stopped short of the last."""
    try:
        names, left = json.loads((folder / FOLDER_DRAFT / "moving.json").read_bytes()), folder / FOLDER_DRAFT / "files"
        waiting = {path.name for path in left.iterdir()}
        return {path.name for path in folder.iterdir()} & set(names) - waiting if waiting else set()
    except (OSError, *WRONG_SHAPE):
        return set()
