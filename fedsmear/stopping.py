"""Stopping work part-way: saying how to go on with it, and cancelling worker threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedsmear.faults import DiskFull, explained

_hints = defaultdict[int | None, list[Callable[[], str]]](list)  # for each thread, the outermost first
_worker = threading.local()


@contextmanager
def resumable(how: Callable[[], str]) -> Iterator[None]:
    """Adds a sentence on how to go on to a Ctrl-C or a full disk. `how` gives none while there is nothing to resume."""
    thread = threading.current_thread()
    _hints[thread.ident].append(how)
    try:
        with explained():
            yield
    except KeyboardInterrupt as stop:
        stop.args = (sentence,) if (sentence := resume_hint(thread)) else ()
        raise
    except DiskFull as fault:
        fault.resume_hint = resume_hint(thread)
        raise
    finally:
        _hints[thread.ident].pop()


def resume_hint(thread: threading.Thread) -> str:
    """How to go on with the thread's work as a whole: with a comparison, say, rather than with one of its runs."""
    return next(filter(None, (how() for how in list(_hints[thread.ident]))), "")


class Cancelled(BaseException):
    """Ends a worker's work as a kill would: no `except Exception` takes it for a failure that must be recorded."""


def cancel_on(cancelled: threading.Event) -> None:
    """Makes this thread's work end at the next `stop_if_cancelled` once the event is set."""
    _worker.cancelled = cancelled


def stop_if_cancelled() -> None:
    """Raises `Cancelled` if this thread's event is set."""
    if (cancelled := getattr(_worker, "cancelled", None)) and cancelled.is_set():
        raise Cancelled
