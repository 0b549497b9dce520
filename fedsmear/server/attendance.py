"""Which labs take part just now: leaving one out, taking it back, and waiting for a quorum."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flwr.app import RecordDict

from fedsmear.errors import UserError
from fedsmear.progress import say
from fedsmear.protocol.messages import Join, pack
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
        for lab, reply, _ in post.exchange(dict.fromkeys(plan.labs, self._invitation), tolerance.deadline):
            if reply.outcome != "done":
                self.leave_out(lab, reply.reason)

    def leave_out(self, lab: str, reason: str) -> None:
        if self._tolerance.quorum is None:
            raise StudyFailed(f"{lab} stopped the study: {reason}.")
        if self.absent.get(lab) != reason:
            self._record(f"{lab} is left out: {reason}.")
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
        for lab, reply, _ in list(self._post.arrived(self._invited)):
            for letter in self.briefing:
                if reply.outcome == "done":
                    ((_, reply, _),) = self._post.exchange({lab: letter}, self._tolerance.deadline)
            if reply.outcome == "done":
                del self.absent[lab]
                self._record(f"{lab} takes part again.")
            else:
                self.leave_out(lab, reply.reason)
