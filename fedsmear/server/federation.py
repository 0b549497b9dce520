"""The coordinator's two verbs."""

import secrets
import time
from collections.abc import Iterator, Mapping

import numpy as np

from fedsmear.privacy.secure_sum import unmask
from fedsmear.progress import say
from fedsmear.protocol.fixed_point import Arrays, Layout, decode
from fedsmear.protocol.messages import AnyRequest, Ask, Close, Open, Reply, pack
from fedsmear.server.attendance import Attendance, StudyFailed, Tolerance
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.post import Post

Sums = dict[str, np.ndarray]


class Federation:
    def __init__(self, post: Post, checkpoint: Checkpoint, tolerance: Tolerance) -> None:
        self.plan = checkpoint.plan()
        self._post, self._checkpoint, self._tolerance = post, checkpoint, tolerance
        # Who was slow to approve or connect before the start is told, but is not an event of the study.
        self._attendance = Attendance(
            post, self.plan, tolerance, lambda event: (checkpoint.record if checkpoint.begun() else say)(event)
        )

    def begin(self) -> None:
        if not self._checkpoint.begun():
            self._attendance.wait_for_all()
            self._checkpoint.stage("begun", dict)

    def can_sum(self) -> bool:
        return not self.plan.secure_sums or len(self.plan.labs) >= max(2, *self._attendance.hides_among.values())

    def all_answer_alone(self) -> bool:
        return not self._attendance.absent and not any(self._attendance.hides_among.values())

    def ask_sum(self, request: AnyRequest, attached: Arrays | None = None) -> Sums:
        """The sum of the labs' answers. If one is missing the attempt is dropped, and the others are asked anew."""
        layout, failed, since = request.layout(self.plan), set[str](), None
        while True:
            earlier = self._checkpoint.cohort_of(request.question())
            cohort = self._attendance.cohort(since or time.monotonic(), failed, exactly=earlier)
            attempt = secrets.token_hex(16) if self.plan.secure_sums else None
            total = {name: np.zeros(field.shape, field.dtype) for name, field in layout.items()}
            envelopes = {}
            ask = Ask(study=self.plan.study, request=request, cohort=cohort, attempt=attempt)
            for lab, reply, answer in self._answers(ask, attached, cohort, layout):
                envelopes[lab] = reply.envelopes
                for name, part in answer.items():
                    total[name] += part
            if len(envelopes) == len(cohort):
                if attempt:
                    # From here on the sum may become known, so the question stays with this cohort for good.
                    self._checkpoint.keep_cohort(request.question(), cohort)
                    unmask(total, self._seeds(attempt, envelopes))
                return decode(total, layout)
            failed |= set(cohort) - set(envelopes)
            since = since or time.monotonic()

    def ask_each(self, request: AnyRequest, attached: Arrays | None = None) -> dict[str, Arrays | None]:
        """Each lab's own answer, or None where it was withheld or the lab is out."""
        layout = request.layout(self.plan)
        answers: dict[str, Arrays | None] = dict.fromkeys(self.plan.labs)
        # A sum, less the answers of all who give theirs, must still hide each lab that does not.
        summed = self._checkpoint.cohort_of(request.question()) or (() if self.plan.secure_sums else self.plan.labs)
        hiding = [size for lab in summed if (size := self._attendance.hides_among.get(lab, 2))]
        if len(hiding) < max(hiding, default=0):
            return answers
        ask = Ask(study=self.plan.study, request=request, cohort=None)
        for lab, _, answer in self._answers(ask, attached, self._attendance.cohort(time.monotonic()), layout):
            answers[lab] = decode(answer, layout)
        return answers

    def brief(self, request: AnyRequest, attached: Arrays) -> None:
        """Has labs keep something, and asks for nothing back. A lab that rejoins is briefed first."""
        ask = Ask(study=self.plan.study, request=request, cohort=None)
        list(self._answers(ask, attached, self._attendance.cohort(time.monotonic()), {}))
        if self._tolerance.quorum is not None:
            self._attendance.briefing.append(pack(ask, attached))

    def close(self) -> dict[str, str]:
        """Returns each lab's last receipt."""
        present = [lab for lab in self.plan.labs if lab not in self._attendance.absent]
        list(self._post.exchange(dict.fromkeys(present, pack(Close(study=self.plan.study))), self._tolerance.deadline))
        return self._post.receipts

    def _answers(
        self, ask: Ask, attached: Arrays | None, labs: tuple[str, ...], layout: Layout
    ) -> Iterator[tuple[str, Reply, Arrays]]:
        """The usable answers, as they arrive. A lab that gives none is left out."""
        for lab, reply, answer in self._post.exchange(
            dict.fromkeys(labs, pack(ask, attached)), self._tolerance.deadline
        ):
            if reply.outcome == "withheld" and ask.cohort is None:
                continue
            if reply.outcome != "done":
                self._attendance.leave_out(lab, reply.reason or "it withheld its answer")
            elif not _fits(answer, layout) or (ask.attempt and reply.envelopes.keys() != set(labs) - {lab}):
                self._attendance.leave_out(lab, "its answer has the wrong shape")
            else:
                yield lab, reply, answer

    def _seeds(self, attempt: str, envelopes: Mapping[str, Mapping[str, str]]) -> list[bytes]:
        """Any two labs can open all the seeds between them, so a lab that dies now does not spoil the sum."""
        seeds: dict[str, str] = {}
        labs, since = tuple(envelopes), time.monotonic()
        while True:
            letters = {
                lab: pack(
                    Open(
                        study=self.plan.study,
                        attempt=attempt,
                        envelopes={peer: sealed[lab] for peer, sealed in envelopes.items() if peer != lab},
                    )
                )
                for lab in labs
            }
            for lab, reply, _ in self._post.exchange(letters, self._tolerance.deadline):
                if reply.outcome != "done":
                    self._attendance.leave_out(lab, reply.reason)
                for owner, seed in reply.seeds.items():
                    if seeds.setdefault(owner, seed) != seed:
                        raise StudyFailed(f"The labs disagree about {owner}'s mask, so the sum cannot be trusted.")
            if seeds.keys() >= envelopes.keys():
                return [bytes.fromhex(seeds[lab]) for lab in envelopes]
            self._attendance.cohort(since, avoiding=labs, exactly=labs)


def _fits(answer: Arrays, layout: Layout) -> bool:
    return answer.keys() == layout.keys() and all(
        field.fits(answer[name].shape) and answer[name].dtype == field.dtype for name, field in layout.items()
    )
