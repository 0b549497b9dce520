"""The running coordinator's work on its queue: one study at a time, each in a process of its own."""

import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from fedsmear.progress import say
from fedsmear.server.deploy.notices import Messenger
from fedsmear.server.deploy.register import Register, Study
from fedsmear.transport.superlink import serve as superlink
from fedsmear.transport.superlink.control_socket import link_status
from fedsmear.transport.superlink.home import CoordinatorHome

TURN = (sys.executable, "-P", "-m", "fedsmear.server.deploy.turn")
MOST_CRASHES = 3  # in a row. Fewer may be a restart's doing
PAUSE_SECONDS = 1.0


class Queue:
    """Gives the oldest queued study its turn. `command` is run with the home and the study's number."""

    def __init__(self, register: Register, command: Sequence[str] = TURN) -> None:
        self._register, self._command, self._crashes = register, command, Counter[int]()

    def next_study(self) -> Study | None:
        """The study whose turn it is. There is none while one runs, from a terminal too."""
        if any(self._register.is_held(study.id) for study in self._register.studies()):
            return None
        return self._register.next_in_line()

    def give_turn(self, study: Study) -> None:
        """Runs a study's process until it ends, or until the study is cancelled."""
        register, log = self._register, self._register.folder_of(study.id) / "log.txt"
        command = [*self._command, str(register.home.folder), str(study.id)]
        with (
            log.open("ab") as output,
            # In a session of its own, Ctrl-C does not reach it. It ends with us, when its input closes.
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            ) as own,
        ):
            while own.poll() is None:
                if register.get(study.id).state == "cancelled":
                    own.kill()
                    return
                with suppress(subprocess.TimeoutExpired):
                    own.wait(PAUSE_SECONDS / 2)
        self._crashes[study.id] = self._crashes[study.id] + 1 if own.returncode else 0
        if self._crashes[study.id] >= MOST_CRASHES:
            del self._crashes[study.id]
            how = "was killed, perhaps for lack of memory" if own.returncode < 0 else "met an error"
            reason = f"Its process {how}, {MOST_CRASHES} times in a row. See {log}."
            register.change(study.id, ("queued",), state="failed", reason=reason, to_reach=study.labs)

    def work(self) -> None:
        """Gives one turn, if the coordinator is free and a study is due."""
        if (study := self.next_study()) and not link_status(self._register.home)["busy"]:
            say(f"Study {study.id} has its turn.")
            self.give_turn(study)
            say(f"Study {study.id} has had its turn: {self._register.get(study.id).state}.")


def serve(home: CoordinatorHome) -> None:
    """`fedsmear coordinator start`: listens for labs and works through the queue, until stopped."""

    def begin() -> None:
        for work in (Queue(Register(home)).work, Messenger(Register(home)).work):
            threading.Thread(target=_repeat, args=(work,), daemon=True).start()

    superlink.serve(home, begin)


def _repeat(work: Callable[[], None]) -> None:
    said = ""
    while True:
        try:
            work()
        except Exception as error:  # a full disk, say, must not end the queue for good
            if repr(error) != said:
                say(f"The queue is held up, and will try again: {error}")
            said = repr(error)
        time.sleep(PAUSE_SECONDS)
