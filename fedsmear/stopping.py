"""Stopping work part-way: saying how to go on with it, and calling off the threads that help."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedsmear.faults import DiskFull, explained

_ways_on = defaultdict[int | None, list[Callable[[], str]]](list)  # for each thread, the outermost first
_helper = threading.local()


@contextmanager
def resumable(how: Callable[[], str]) -> Iterator[None]:
    """Adds a sentence on how to go on to a Ctrl-C or a full disk. `how` gives none while there is nothing to resume."""
    thread = threading.current_thread()
    _ways_on[thread.ident].append(how)
    try:
        with explained():
            yield
    except KeyboardInterrupt as stop:
        stop.args = (sentence,) if (sentence := way_on(thread)) else ()
        raise
    except DiskFull as fault:
        fault.way_on = way_on(thread)
        raise
    finally:
        _ways_on[thread.ident].pop()


def way_on(thread: threading.Thread) -> str:
    """How to go on with the thread's work as a whole: with a comparison, say, rather than with one of its runs."""
    return next(filter(None, (how() for how in list(_ways_on[thread.ident]))), "")


class CalledOff(BaseException):
    """Ends a helper's work as a kill would: no `except Exception` takes it for a failure that must be recorded."""


def obey(called_off: threading.Event) -> None:
    """Makes this thread a helper, whose work ends at the next `stop_if_called_off` once the event is set."""
    _helper.called_off = called_off


def stop_if_called_off() -> None:
    if (called_off := getattr(_helper, "called_off", None)) and called_off.is_set():
        raise CalledOff
