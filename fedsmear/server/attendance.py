"""Which labs take part just now: leaving one out, taking it back, and waiting for a quorum."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flwr.app import RecordDict

from fedsmear.errors import UserError
from fedsmear.progress import say
from fedsmear.protocol.messages import Join, Reply, pack
from fedsmear.protocol.plan import Plan
from fedsmear.server.post import Post


class StudyFailed(UserError):
    """The labs could not, or would not, do their part."""


@dataclass(frozen=True)
class Tolerance:
    """By default none: in a simulation, a lab that fails is a fault to mend."""

    quorum: int | None = None
    deadline: float = math.inf  # seconds for one reply
    patience: float = 0  # seconds to wait for a quorum
    retry: float = 2  # seconds between invitations to a lab that is out


class Attendance:
    def __init__(self, post: Post, plan: Plan, tolerance: Tolerance, record: Callable[[str], None] = say) -> None:
        self._post, self._plan, self._tolerance, self._record = post, plan, tolerance, record
        self.absent: dict[str, str] = {}  # with the reason
        self.briefing: list[RecordDict] = []  # what a lab that comes back must catch up on
        self._invited: dict[str, str] = {}
        self._invite_at: dict[str, float] = {}
        self._invitation = pack(Join(plan=plan))
        self.hides_among: dict[str, int] = {}
        self._refusing: set[str] = set()
        for lab, reply, _ in post.exchange(dict.fromkeys(plan.labs, self._invitation), tolerance.deadline):
            self._note(lab, reply)

    def wait_for_all(self) -> None:
        """Before a study begins. It waits for approvals and connections, but a lab that disagrees ends it."""
        since = time.monotonic()
        while self.absent:
            if self._refusing or time.monotonic() - since > self._tolerance.patience:
                reasons = "".join(f"\n  {lab}: {reason}" for lab, reason in sorted(self.absent.items()))
                raise StudyFailed(f"The study cannot begin. Mend this and resume, or choose other labs=[...].{reasons}")
            time.sleep(0.1)
            self._take_back()

    def _note(self, lab: str, reply: Reply) -> None:
        """Takes in a lab's answer to the invitation."""
        if reply.outcome == "done":
            self.hides_among[lab] = reply.hides_among
            if self.absent.pop(lab, None):
                self._record(f"{lab} takes part.")
        else:
            self.leave_out(lab, reply.reason)
            if reply.outcome == "refused":
                self._refusing.add(lab)

    def leave_out(self, lab: str, reason: str) -> None:
        if self._tolerance.quorum is None:
            raise StudyFailed(f"{lab} stopped the study: {reason}.")
        if self.absent.get(lab) != reason:
            self._record(f"{lab} is out: {reason}.")
        self.absent[lab] = reason
        self._invite_at[lab] = time.monotonic() + self._tolerance.retry

    def cohort(self, since: float, avoiding: Collection[str] = (), exactly: Collection[str] = ()) -> tuple[str, ...]:
        """Waits, counting from `since`, for a quorum or for `exactly` these labs.

        Labs in `avoiding` have just failed this question, and are asked again only if there is no other way.
        """
        quorum, told = self._tolerance.quorum or len(self._plan.labs), False
        while True:
            self._take_back()
            present = [lab for lab in self._plan.labs if lab not in self.absent]
            if exactly:
                choices = [[lab for lab in present if lab in exactly]]
            else:
                choices = [[lab for lab in present if lab not in avoiding], present]
            out_of_time = time.monotonic() - since > self._tolerance.patience
            for choice in choices[:1] if out_of_time else choices:
                if len(choice) >= (len(exactly) or quorum) and not (out_of_time and set(choice) & set(avoiding)):
                    return tuple(choice)
            needed = f"all of {', '.join(exactly)}, who began this sum" if exactly else f"{quorum} labs"
            if out_of_time:
                reasons = "; ".join(f"{lab}: {reason}" for lab, reason in self.absent.items())
                raise StudyFailed(f"The study needs {needed}, and waited in vain. {reasons or 'They kept failing'}.")
            if not told:
                self._record(f"Waiting, because the study needs {needed}.")
                told = True
            time.sleep(min(0.1, self._tolerance.retry))

    def _take_back(self) -> None:
        due = [lab for lab in self.absent if time.monotonic() >= self._invite_at[lab]]
        if due:
            self._invited = {key: lab for key, lab in self._invited.items() if lab not in due}
            self._invited |= self._post.send(dict.fromkeys(due, self._invitation), self._tolerance.deadline)
            self._invite_at |= dict.fromkeys(due, time.monotonic() + self._tolerance.deadline)
        for lab, joined, _ in list(self._post.arrived(self._invited)):
            caught_up = (
                reply
                for letter in (self.briefing if joined.outcome == "done" else ())
                for _, reply, _ in self._post.exchange({lab: letter}, self._tolerance.deadline)
            )
            self._note(lab, next((reply for reply in caught_up if reply.outcome != "done"), joined))
