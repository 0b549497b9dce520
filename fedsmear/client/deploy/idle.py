"""A running lab's spare time, in which it works out whether its studies helped it."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from fedsmear.client.deploy.home import LabHome
from fedsmear.client.results import waiting_comparisons

QUIET_SECONDS = 10
QUIET_SECONDS_IN_A_STUDY = 600  # which may only be waiting for a slower lab


class IdleWork:
    """Runs `fedsmear lab compare` for each study that waits for it, while the coordinator is silent.

    It runs in a process of its own, at the lowest priority, which is killed when a message comes. So no reply waits
    for it or shows its failure. It writes nothing before its last moment, and simply starts again.
    """

    def __init__(self, home: LabHome) -> None:
        self._home, self._store, self._quiet_since = home, home.store(), time.monotonic()
        self._running: tuple[subprocess.Popen[bytes], Path] | None = None

    def go_on(self, in_a_study: bool) -> None:
        """Notes a comparison's end, or starts the next if the lab has been quiet for long enough."""
        quiet = time.monotonic() - self._quiet_since
        with suppress(OSError):  # a full disk must not stop the lab
            if self._running and self._running[0].poll() is not None:
                self._running[1].unlink(missing_ok=True)  # one that failed is in errors.log, and is not tried again
                self._running = None
            elif not self._running and quiet >= (QUIET_SECONDS_IN_A_STUDY if in_a_study else QUIET_SECONDS):
                for study, reminder in list(waiting_comparisons(self._store).items())[:1]:
                    self._start(study, reminder)

    def _start(self, study: str, reminder: Path) -> None:
        command = [sys.executable, "-P", "-m", "fedsmear", "lab", "compare", study, "--home", str(self._home.folder)]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        self._running = process, reminder
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)

    def stop(self) -> None:
        """Ends the comparison in hand, which then waits for the next quiet spell."""
        self._quiet_since = time.monotonic()
        if self._running:
            self._running[0].kill()
            threading.Thread(target=self._running[0].wait).start()  # not here, where it would delay the reply
            self._running = None
