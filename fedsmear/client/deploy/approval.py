"""A person approves each study, from a page that lists all it would release."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fedsmear.client.lab import LocalDataset
from fedsmear.client.policy import Policy
from fedsmear.errors import NotYet, Refusal, UserError
from fedsmear.files import write_atomically
from fedsmear.progress import say
from fedsmear.protocol.budget import releases
from fedsmear.protocol.guarantee import guarantee
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import planned_releases
from fedsmear.protocol.training import Train
from fedsmear.report.page import TEMPLATES

CODE_LENGTH = 12
ABANDONED_AFTER = 30  # seconds. A coordinator that waits asks again every few
RECHECK_AFTER = 20  # seconds between looks at the lab's class names
# The same whether or not the lab's classes fit, so that a coordinator cannot try out names.
WAITING = "it is waiting for a person to approve the study, or to mend what `fedsmear lab status` names there"


@dataclass(frozen=True)
class Application:
    """One study's files in a lab's approvals folder, which all share the page's name."""

    page: Path

    @property
    def code(self) -> str:
        return self.page.stem[:CODE_LENGTH]

    def _text(self, suffix: str) -> str:
        file = self.page.with_suffix(suffix)
        return file.read_text(errors="replace") if file.exists() else ""

    def note(self, suffix: str, text: object) -> None:
        if self._text(suffix) != str(text) or not self.page.with_suffix(suffix).exists():
            write_atomically(self.page.with_suffix(suffix), str(text).encode(errors="replace"))

    @property
    def obstacle(self) -> str:
        """What the lab must mend before the study can run."""
        return self._text(".obstacle")

    @property
    def losing_bounds(self) -> int:
        """How many patients the page says would lose their bound."""
        return int(self._text(".bounds") or 0)

    def needs_a_person(self, policy: Policy) -> bool:
        """Giving up bounds needs one even where the policy approves studies by itself."""
        unapproved = policy.approval and not self.page.with_suffix(".approved").exists()
        return unapproved or self.losing_bounds > int(self._text(".approved") or 0)

    def is_awaited(self) -> bool:
        """Whether the coordinator has lately asked for it."""
        asked = self.page.with_suffix(".asked")
        return asked.exists() and time.time() - asked.stat().st_mtime < ABANDONED_AFTER

    def approve(self, losing_bounds: int) -> None:
        self.note(".approved", losing_bounds)


class Approvals:
    """The studies in a lab's folder, as the person who approves sees them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def waiting(self, policy: Policy) -> list[Application]:
        every = [Application(file.with_suffix(".html")) for file in sorted(self.folder.glob("*.asked"))]
        return [each for each in every if each.is_awaited() and each.needs_a_person(policy)]

    def find(self, code: str) -> Application:
        pages = [page for page in self.folder.glob("*.html") if page.stem.startswith(code.lower())]
        if len(code) < CODE_LENGTH or len(pages) != 1:
            raise UserError(
                f"{code} is not the code of exactly one study. `fedsmear lab status` lists those that wait."
            )
        return Application(pages[0])


@dataclass
class _Look:
    """What the lab last found out about a study that waits."""

    page: Path
    losing_bounds: int | None = None
    classes_checked: float = -math.inf


@dataclass
class PageApprover:
    """A page is named by the digest of the plan and of what it lists, so its approval fits nothing else."""

    folder: Path
    lab: str
    policy: Policy
    recipient: str
    preview: Callable[[Plan], LocalDataset]  # blind to the plan's classes
    check_classes: Callable[[Plan], object]
    _look: _Look = field(default_factory=lambda: _Look(Path()))

    def check(self, plan: Plan, vet: Callable[[LocalDataset], int]) -> None:
        if (self.folder / f"{plan.study}.closed").exists():
            raise Refusal("this study is over")
        application = self._application(plan)
        if self._look.page != application.page:  # another study may have spent since
            self._look = _Look(application.page)
        if not application.needs_a_person(self.policy):
            return
        look = self._look
        if look.losing_bounds is None:  # so that nobody is asked to approve what cannot run
            look.losing_bounds = vet(self.preview(plan))
        if time.monotonic() - look.classes_checked > RECHECK_AFTER:
            try:
                self.check_classes(plan)
            except UserError as error:
                application.page.unlink(missing_ok=True)
                application.note(".obstacle", error)
            else:
                self._present(application, plan, max(look.losing_bounds, application.losing_bounds))
            look.classes_checked = time.monotonic()
        self._wait(application, plan)

    def confirm(self, plan: Plan, losing_bounds: int) -> None:
        application = self._application(plan)
        if not application.page.exists() or losing_bounds > application.losing_bounds:
            self._present(application, plan, losing_bounds)
        if application.needs_a_person(self.policy):
            self._wait(application, plan)

    def shelve(self, study: str) -> None:
        for asked in self.folder.glob("*.asked"):
            if asked.read_text() == study:
                asked.unlink()
        self._look = _Look(Path())

    def retire(self, plan: Plan) -> None:
        write_atomically(self.folder / f"{plan.study}.closed", b"")

    def _application(self, plan: Plan) -> Application:
        listed = [plan.digest(), self.recipient, _rows(plan, self.policy)]
        return Application(self.folder / f"{hashlib.sha256(json.dumps(listed).encode()).hexdigest()}.html")

    def _wait(self, application: Application, plan: Plan) -> None:
        application.note(".asked", plan.study)
        os.utime(application.page.with_suffix(".asked"))
        raise NotYet(WAITING)

    def _present(self, application: Application, plan: Plan, losing_bounds: int) -> None:
        shown = {"plan": plan, "guarantee": guarantee(plan), "releases": _rows(plan, self.policy), "lab": self.lab}
        text = TEMPLATES.get_template("approval.html").render(
            shown, code=application.code, recipient=self.recipient, policy=self.policy, losing_bounds=losing_bounds
        )
        if not application.page.exists():
            say(f"A new study: {application.page}")
        application.note(".html", text)
        application.note(".bounds", losing_bounds)
        application.page.with_suffix(".obstacle").unlink(missing_ok=True)


def _rows(plan: Plan, policy: Policy) -> list[dict[str, str]]:
    alone = "the coordinator, as this lab's own"
    summed = f"the coordinator, only as a sum over at least {policy.min_cohort} labs" if plan.secure_sums else alone
    rows: list[tuple[str, int, str, str]] = []
    if plan.private and policy.can_sum(plan):
        rows += [
            (own.meaning, own.count, summed, f"noise of {own.noise_multiplier:.2f}") for own in releases(plan).values()
        ]
    blurred = "blurred if labs or images have changed" if policy.blur else "none"
    for request, times in () if plan.private else planned_releases(plan).items():
        protection = f"at least {policy.floor}; {blurred}" if request is Train and policy.floor else blurred
        protection = "noise, though with no guarantee" if request.adds_noise else protection
        if request.summable and policy.can_sum(plan):
            rows.append((request.meaning(plan), times, summed, protection))
        if request.may_stand_alone and policy.answers_alone:
            rows.append((request.meaning(plan), times, alone, protection))
    return [dict(zip(("meaning", "times", "recipient", "protection"), map(str, row), strict=True)) for row in rows]
