"""Faults of the machine (a full disk, a damaged file, too little memory), each put into words in one place."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from fedsmear.errors import UserError, brief

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_MEMORY = re.compile("can't allocate memory|out of memory|not enough memory")  # torch has no type for it on a CPU
# What code raises when well-formed data has another shape than it expects.
WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class MachineFault(UserError, OSError):
    """A fault of the machine, not of the settings or images: the same work may succeed once it is mended."""


class DiskFull(MachineFault):
    """A write found no room. What was stored before it is intact."""

    resume_hint = ""  # how to go on afterwards, where there is a run to go on with

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.resume_hint}".strip()


class Damaged(MachineFault):
    """A file that fedsmear wrote is no longer as it was written."""


def disk_full(place: object, reason: str, surely: bool = True) -> DiskFull:
    """The error for a write to `place` that found no room, or may have."""
    return DiskFull(
        f"Cannot write {place or 'a file'}: the disk {'is' if surely else 'may be'} full ({reason}). Free some space."
    )


@contextmanager
def writing(place: Path | str) -> Iterator[None]:
    """Names `place` if the disk turns out to be full. The system's own error names nothing, or a draft."""
    try:
        yield
    except Exception as error:
        if (number := _error_number(error)) in NO_ROOM:
            raise disk_full(place, os.strerror(number)) from error
        raise


def as_fault(error: BaseException) -> MachineFault | None:
    """The error in a user's words, if the machine is its cause."""
    if isinstance(error, UserError):
        return error if isinstance(error, MachineFault) else None
    if (number := _error_number(error)) in NO_ROOM:
        return disk_full(getattr(error, "filename", None), os.strerror(number))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and NO_MEMORY.search(str(error))):
        return MachineFault(
            f"There is not enough memory ({brief(error, 120) or 'none is left'}). "
            "Lower train.batch_size or image.size, choose smaller backbones, or use a larger machine."
        )
    if isinstance(error, ModuleNotFoundError) and not find_spec("torch"):
        return MachineFault(
            f"This needs {str(error.name).partition('.')[0]}, and only what prediction needs is installed here. "
            f"In the clone, run: pip install {'imagecodecs' if error.name == 'imagecodecs' else '.'}"
        )
    return MachineFault(brief(error, 1000)) if isinstance(error, OSError) else None


@contextmanager
def explained() -> Iterator[None]:
    """Raises any fault of the machine as a UserError. It surrounds each command and each function of the API."""
    try:
        yield
    except Exception as error:
        if (fault := as_fault(error)) and fault is not error:
            raise fault from error
        raise


def _error_number(error: BaseException) -> int:
    if type(error).__name__ == "SafetensorError":  # it has the number only in its text
        found = re.search(r"(?:os error|code:) (\d+)", str(error))
        return int(found[1]) if found else 0
    return (error.errno or 0) if isinstance(error, OSError) else 0
