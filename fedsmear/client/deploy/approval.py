"""The studies that ask for a person's approval, as files in the lab's folder."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsmear.client.policy import Policy
from fedsmear.configs.base import Frozen
from fedsmear.configs.description import UNPRINTABLE, Description
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.protocol.estimates import Expense, StageWork, total_seconds
from fedsmear.sealed import read_if_sound

FORMAT = 1
CODE_LENGTH = 12
STUDY_ID = "[0-9a-f]{16}"
ABANDONED_AFTER = 30  # seconds. A coordinator that waits asks again every few


class Shown(Frozen):
    """What a study's page says, kept beside it so that a console need work nothing out."""

    format: int = FORMAT
    study: str
    recipient: str
    description: Description
    digest: str  # of the plan
    plan: str  # in full, as JSON
    terms: str  # as HTML
    losing_bounds: int
    images: int
    expense: Expense
    stages: list[StageWork]
    meanings: dict[str, str]  # of each kind of answer
    pace: float | None  # how many times longer than expected the lab's earlier studies took

    @property
    def seconds(self) -> float:
        """The time to expect."""
        return total_seconds(self.stages) * (self.pace or 1)


@dataclass(frozen=True)
class ApprovalRequest:
    """One study's files in a lab's approvals folder, which all share the page's name."""

    page: Path

    @property
    def code(self) -> str:
        """What a person types to approve the study."""
        return self.page.stem[:CODE_LENGTH]

    def _text(self, suffix: str) -> str:
        with suppress(FileNotFoundError):
            return self.page.with_suffix(suffix).read_text("utf-8", "replace")
        return ""

    def shown(self) -> Shown | None:
        """What its page says, unless only the page is there, as in releases up to 0.6.0."""
        return read_if_sound(Shown, self.page.with_suffix(".json"), FORMAT)

    @property
    def study(self) -> str:
        """The study's id."""
        if shown := self.shown():
            return shown.study
        found = re.search(f"<title>Study ({STUDY_ID})", self._text(".html"))
        return found[1] if found else self._text(".asked")

    def note(self, suffix: str, text: object) -> None:
        """Writes the study's file with this suffix, unless it already holds the text."""
        if self._text(suffix) != str(text) or not self.page.with_suffix(suffix).exists():
            write_atomically(self.page.with_suffix(suffix), str(text).encode(errors="replace"))

    @property
    def obstacle(self) -> str:
        """What the lab must mend before the study can run. It may quote the coordinator, so it is made one line."""
        return UNPRINTABLE.sub(" ", self._text(".obstacle"))

    @property
    def losing_bounds(self) -> int:
        """How many patients the page says would lose their bound."""
        return int(self._text(".bounds") or 0)

    def needs_a_person(self, policy: Policy) -> bool:
        """Whether approval is still lacking. Columns and giving up bounds need it even where studies need none."""
        asks = policy.approval or any(map(policy.asks_about, self._text(".columns").splitlines()))
        unapproved = asks and not self.page.with_suffix(".approved").exists()
        return unapproved or self.losing_bounds > int(self._text(".approved") or 0)

    def is_awaited(self) -> bool:
        """Whether the coordinator has lately asked for it."""
        with suppress(FileNotFoundError):
            return time.time() - self.page.with_suffix(".asked").stat().st_mtime < ABANDONED_AFTER
        return False

    def approve(self, losing_bounds: int) -> None:
        """Records the approval, and how many patients' bounds it gives up."""
        self.note(".approved", losing_bounds)

    def revoke(self) -> None:
        """Takes back its approval, if it has one."""
        self.page.with_suffix(".approved").unlink(missing_ok=True)


class Approvals:
    """The studies in a lab's folder, as the person who approves sees them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def waiting(self, policy: Policy) -> list[ApprovalRequest]:
        """The studies that a coordinator is asking for, and that need a person."""
        every = [ApprovalRequest(file.with_suffix(".html")) for file in sorted(self.folder.glob("*.asked"))]
        return [each for each in every if each.is_awaited() and each.needs_a_person(policy)]

    def find(self, code: str) -> ApprovalRequest:
        """The one study that has this code."""
        files = [*self.folder.glob("*.html"), *self.folder.glob("*.json")]  # one that cannot run has no page
        pages = [*{file.with_suffix(".html") for file in files if file.stem.startswith(code.lower())}]
        if len(code) < CODE_LENGTH or len(pages) != 1:
            raise UserError(
                f"{code} is not the code of exactly one study. `fedsmear lab status` lists those that wait."
            )
        return ApprovalRequest(pages[0])

    def latest(self, study: str) -> ApprovalRequest | None:
        """A study's last request. It has several if its plan or the lab's policy changed."""
        pointer = self.folder / f"{study}.latest"
        known = re.fullmatch(STUDY_ID, study) and pointer.exists()
        return ApprovalRequest(self.folder / f"{pointer.read_text()}.html") if known else None

    def note_latest(self, study: str, request: ApprovalRequest) -> None:
        """Makes a request the study's last."""
        if self.latest(study) != request:
            write_atomically(self.folder / f"{study}.latest", request.page.stem.encode())

    def is_closed(self, study: str) -> bool:
        """Whether the coordinator has said that a study is over."""
        return (self.folder / f"{study}.closed").exists()

    def shelve(self, study: str) -> None:
        """Takes a study off the waiting list."""
        for asked in self.folder.glob("*.asked"):
            with suppress(FileNotFoundError):  # the running lab and a person may both do it
                if asked.read_text() == study:
                    asked.unlink()
