"""Ctrl-C for a process that is only this command: it ends in under two seconds, whatever it was doing.

Work unwinds as usual if it can. Where it cannot, the process just ends, which all that is stored is made to survive.
"""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

from fedsmear.stopping import resume_hint

INTERRUPTED = 130
GRACE_SECONDS = 1


class Interruption:
    """Whether the command was stopped, which is said once."""

    def __init__(self) -> None:
        self.happened, self.resume_hint, self._unsaid = False, "", threading.Lock()

    def announce(self, how_to_go_on: str) -> int:
        """Says that the command was stopped, unless that was said already, and returns the exit status."""
        if self._unsaid.acquire(blocking=False):
            print("\n" * sys.stderr.isatty() + f"fedsmear: stopped. {how_to_go_on}".strip(), file=sys.stderr)
        return INTERRUPTED

    def watch(self) -> None:
        """Takes over the process's Ctrl-C, unless whoever started it has set that aside."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        heard, tell = os.pipe()
        os.set_blocking(tell, False)
        signal.set_wakeup_fd(tell)  # written at once, while a handler waits for a long call into torch to return
        signal.signal(signal.SIGINT, self._on_signal)
        sys.unraisablehook = self._on_unraisable
        atexit.register(lambda: self.happened and self._leave())  # it runs last, and spares unloading torch
        threading.Thread(target=self._enforce, args=(heard,), daemon=True).start()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        again, self.happened = self.happened, True
        self.resume_hint = resume_hint(threading.main_thread())
        # An exception in the midst of an import can abort a library's C++, and no import needs tidying up.
        if again or any("importlib._bootstrap" in each.f_code.co_filename for each, _ in walk_stack(frame)):
            self._leave()
        raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        if not self.happened:
            sys.__unraisablehook__(unraisable)

    def _enforce(self, heard: int) -> None:
        while signal.SIGINT not in os.read(heard, 64):
            pass
        time.sleep(GRACE_SECONDS)
        self._leave()

    def _leave(self) -> NoReturn:
        with suppress(Exception):
            self.announce(resume_hint(threading.main_thread()))
            sys.stdout.flush()
        os._exit(INTERRUPTED)
