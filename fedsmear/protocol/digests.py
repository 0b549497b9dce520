"""The digest of a request's arrays, which labs in one process need work out only once."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

# By a header and the identities of its arrays' bytes. An entry holds those bytes, so no others can take their place.
Known = dict[tuple[object, ...], tuple[str, object]]
_SHARED = ContextVar[tuple[Known, threading.Lock] | None]("digests", default=None)


@contextmanager
def shared_digests() -> Iterator[None]:
    """Contexts that are copied in here share their digests. A real lab never has one."""
    token = _SHARED.set(({}, threading.Lock()))
    try:
        yield
    finally:
        _SHARED.reset(token)


def digest(header: bytes, arrays: Sequence[np.ndarray]) -> str:
    """The SHA-256 of a header and of the arrays' bytes."""
    sources = [_immutable_source(array) for array in arrays]
    if not (shared := _SHARED.get()) or None in sources:
        return _sha256(header, arrays)
    (known, lock), key = shared, (header, *map(id, sources))
    with lock:
        if key not in known:
            known[key] = _sha256(header, arrays), sources
        return known[key][0]


def _sha256(header: bytes, arrays: Sequence[np.ndarray]) -> str:
    total = hashlib.sha256(header)
    for array in arrays:
        total.update(np.ascontiguousarray(array).reshape(-1).view("u1").data)
    return total.hexdigest()


def _immutable_source(array: np.ndarray) -> bytes | None:
    """The `bytes` of which the array is a whole view, in order, if it is one."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, bytes) and array.flags.c_contiguous and array.nbytes == len(base) else None
