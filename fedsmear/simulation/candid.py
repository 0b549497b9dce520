"""A simulated lab's failures, told as they are. Its images are the user's own, so there is nothing to keep back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab
from fedsmear.configs.schema import Settings
from fedsmear.errors import Refusal, UserError, brief
from fedsmear.faults import Damaged, DiskFull, as_fault
from fedsmear.protocol.messages import Reply
from fedsmear.server.client_manager import StudyFailed
from fedsmear.simulation.shift import handlers_of

# A reply carries only text, on Ray too, so the faults that callers tell apart are known again by their words.
FAULTS = {DiskFull: re.compile(r"Cannot write .* full \(.*"), Damaged: re.compile(r"(?<=study: ).* is damaged\b.*")}


class CandidGate(Gate):
    """A gate whose notices give the cause that a real lab would keep in its errors.log."""

    def _notice_of(self, error: Exception) -> Reply:
        notice = super()._notice_of(error)
        return notice if isinstance(error, Refusal) else notice.model_copy(update={"reason": self._cause(error)})

    def _unlogged(self, error: OSError) -> Reply:
        return Reply(outcome="failed", reason=self._cause(error))

    def _cause(self, error: Exception) -> str:
        plain = as_fault(error) or (error if isinstance(error, UserError) else None)
        text = plain or f"{type(error).__name__}: {brief(error)}. The traceback is in {self.lab.store.errors}"
        return "".join(
            character if character.isprintable() else "?" for character in brief(text, 1000)
        )  # as a reply allows


def gates_for(labs: Sequence[Lab], settings: Settings) -> list[Gate]:
    return [CandidGate(lab, handlers_of(settings, number, len(labs))) for number, lab in enumerate(labs)]


@contextmanager
def lab_faults() -> Iterator[None]:
    """Raises a lab's full disk or damaged file as this machine's own, which it is."""
    try:
        yield
    except StudyFailed as failure:
        for kind, words in FAULTS.items():
            if found := words.search(str(failure)):
                raise kind(found[0]) from failure
        raise
