"""The running lab's side of an approval: it writes the page that lists all a study would release, and waits."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedsmear.client.deploy.approval import (
    ApprovalRequest,
    Approvals,
    Shown,
)
from fedsmear.client.lab import LocalDataset, Splits
from fedsmear.client.policy import Policy
from fedsmear.errors import NotYet, Refusal, UserError
from fedsmear.files import write_atomically
from fedsmear.privacy.filter import MOST_COUNTED, Account
from fedsmear.progress import say
from fedsmear.protocol.budget import price, releases, trust
from fedsmear.protocol.expense import expense, work
from fedsmear.protocol.forecast import needed_size
from fedsmear.protocol.guarantee import guarantee
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import planned_broadcasts, planned_releases
from fedsmear.protocol.training import Train
from fedsmear.report.page import TEMPLATES

REMINDED_FOR = 3600  # seconds. A reminder may have to wait for a long round of another study
RECHECK_AFTER = 20  # seconds between looks at the lab's class names
# The same whether or not the lab's classes fit, so that a coordinator cannot try out names.
WAITING = "it is waiting for a person to approve the study, or to mend what `fedsmear lab status` names there"


@dataclass
class _Findings:
    """What the lab last found out about a study that waits."""

    page: Path
    losing_bounds: int | None = None
    classes_checked: float = -math.inf
    images: dict[str, int] = field(default_factory=dict)  # by split


@dataclass
class PageApprover:
    """Approves a study once a person has approved its page.

    A page is named by the digest of the plan and of what it lists, so its approval fits nothing else.
    """

    folder: Path
    lab: str
    policy: Policy
    recipient: str
    preview: Callable[[Plan], LocalDataset]  # blind to the plan's classes
    check_classes: Callable[[Plan], object]
    pace: Callable[[], float | None] = lambda: None
    _findings: _Findings = field(default_factory=lambda: _Findings(Path()))

    def check(self, plan: Plan, vet: Callable[[LocalDataset], int]) -> None:
        """Raises `NotYet` until the plan is approved, and meanwhile writes its page or what the lab must mend."""
        if Approvals(self.folder).is_closed(plan.study):
            raise Refusal("this study is over")
        request = self._request(plan)
        if plan.group_by:
            request.note(".columns", "\n".join(plan.group_by))
        if self._findings.page != request.page:  # another study may have spent since
            self._findings = _Findings(request.page)
        if not request.needs_a_person(self.policy):
            return
        findings = self._findings
        if findings.losing_bounds is None:  # so that nobody is asked to approve what cannot run
            dataset = self.preview(plan)
            findings.losing_bounds, findings.images = vet(dataset), _sizes(dataset.splits)
        if time.monotonic() - findings.classes_checked > RECHECK_AFTER:
            losing_bounds = max(findings.losing_bounds, request.losing_bounds)
            try:
                self.check_classes(plan)
            except UserError as error:
                request.page.unlink(missing_ok=True)
                request.note(".obstacle", error)
                self._describe(request, plan, losing_bounds)
            else:
                self._present(request, plan, losing_bounds)
            findings.classes_checked = time.monotonic()
        self._wait(request, plan)

    def confirm(self, plan: Plan, losing_bounds: int, splits: Splits) -> None:
        """Asks for approval again if more patients would lose their bound than the page said."""
        request = self._request(plan)
        self._findings.images = self._findings.images or _sizes(splits)
        written = request.page.exists() and request.shown()
        if not written or losing_bounds > request.losing_bounds:
            self._present(request, plan, max(losing_bounds, request.losing_bounds))
        Approvals(self.folder).note_latest(plan.study, request)
        if request.needs_a_person(self.policy):
            self._wait(request, plan)

    def shelve(self, study: str) -> None:
        """Takes a study off the waiting list."""
        Approvals(self.folder).shelve(study)
        self._findings = _Findings(Path())

    def remind(self, study: str) -> None:
        """Raises `NotYet` while the study still needs a person, and keeps it on the waiting list."""
        if (request := Approvals(self.folder).latest(study)) and request.needs_a_person(self.policy):
            request.note(".asked", study)
            with suppress(FileNotFoundError):  # a person has just declined it
                os.utime(request.page.with_suffix(".asked"), (time.time(), time.time() + REMINDED_FOR))
            raise NotYet(WAITING)

    def retire(self, plan: Plan) -> None:
        """Marks a study as over, so that its approval cannot be used again."""
        write_atomically(self.folder / f"{plan.study}.closed", b"")

    def _request(self, plan: Plan) -> ApprovalRequest:
        listed: list[object] = [plan.digest(), self.recipient, _rows(plan, self.policy)]
        if plan.group_by:  # the page also says which columns are barred, and what guards the others
            listed += [[self.policy.bars(column) for column in plan.group_by], str(self.policy.floor)]
        return ApprovalRequest(self.folder / f"{hashlib.sha256(json.dumps(listed).encode()).hexdigest()}.html")

    def _wait(self, request: ApprovalRequest, plan: Plan) -> None:
        request.note(".asked", plan.study)
        with suppress(FileNotFoundError):  # a person has just declined it
            os.utime(request.page.with_suffix(".asked"))
        raise NotYet(WAITING)

    def _describe(self, request: ApprovalRequest, plan: Plan, losing_bounds: int) -> dict[str, object]:
        """Keeps what the page says, and returns the values for its template."""
        images = self._findings.images
        values = {
            "plan": plan,
            "guarantee": guarantee(plan),
            "releases": _rows(plan, self.policy),
            "risks": [each.risk for each in planned_releases(plan) if each.risk],
            "fitting": Account().count_fitting(*price(plan), self.policy.cap) if plan.private else None,
            "needed_size": needed_size(plan) if plan.private else "",
            "most_counted": MOST_COUNTED,
            "recipient": self.recipient,
            "policy": self.policy,
            "losing_bounds": losing_bounds,
        }
        shown = Shown(
            study=plan.study,
            recipient=self.recipient,
            description=plan.description,
            digest=plan.digest(),
            plan=plan.model_dump_json(indent=1),
            terms=TEMPLATES.get_template("approval_terms.html").render(values, sectioned=True),
            losing_bounds=losing_bounds,
            images=sum(images.values()),
            expense=expense(plan),
            stages=work(plan, images),
            meanings=_meanings(plan),
            pace=self.pace(),
        )
        request.note(".json", shown.model_dump_json())
        Approvals(self.folder).note_latest(plan.study, request)
        return values | {"shown": shown, "description": plan.description.given()}

    def _present(self, request: ApprovalRequest, plan: Plan, losing_bounds: int) -> None:
        values = self._describe(request, plan, losing_bounds)
        text = TEMPLATES.get_template("approval.html").render(values, lab=self.lab, code=request.code, sectioned=False)
        if not request.page.exists():
            say(f"A new study: {request.page}")
        request.note(".html", text)
        request.note(".bounds", losing_bounds)
        request.page.with_suffix(".obstacle").unlink(missing_ok=True)


def _meanings(plan: Plan) -> dict[str, str]:
    kinds = dict.fromkeys(planned_broadcasts(plan), "a notice that the lab has worked something out and kept it")
    kinds |= {kind: kind.meaning(plan) for kind in planned_releases(plan)}
    return {kind.model_fields["kind"].default: words for kind, words in kinds.items()}


def _sizes(splits: Splits) -> dict[str, int]:
    return {name: len(images) for name, images in splits.items()}


def _rows(plan: Plan, policy: Policy) -> list[dict[str, str]]:
    """The page's table: what is released, how often, to whom, and how it is protected."""
    alone = "the coordinator, as this lab's own"
    fewest = max(policy.min_cohort, trust(plan).labs)
    summed = f"the coordinator, only as a sum over at least {fewest} labs" if plan.secure_sums else alone
    rows: list[tuple[str, int, str, str]] = []
    if plan.private and policy.can_sum(plan):
        for own in releases(plan).values():
            added = f", of which this lab adds {own.noise_multiplier:.2f}" if own.shared_among else ""
            rows.append((own.meaning, own.count, summed, f"noise of {own.trusted_noise:.2f}{added}"))
    blurred = "blurred if labs or images have changed" if policy.blur else "none"
    for request, times in () if plan.private else planned_releases(plan).items():
        protection = f"at least {policy.floor}; {blurred}" if request is Train and policy.floor else blurred
        protection = "noise, though with no guarantee" if request.adds_noise else request.protection or protection
        if request.summable and policy.can_sum(plan):
            rows.append((request.meaning(plan), times, request.recipient or summed, protection))
        if request.may_stand_alone and policy.answers_alone:
            rows.append((request.meaning(plan), times, alone, protection))
    return [dict(zip(("meaning", "times", "recipient", "protection"), map(str, row), strict=True)) for row in rows]
