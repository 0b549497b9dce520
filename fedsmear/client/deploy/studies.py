"""A lab's studies and how far they are, from its own records. Nothing is sent, and the whole log is never read."""

import statistics
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from fedsmear.client.deploy.approval import ApprovalRequest, Shown
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.release_log import DECISION, Entry, Record, ReleaseLog
from fedsmear.errors import UserError, brief
from fedsmear.files import read_versioned
from fedsmear.privacy.filter import Budget
from fedsmear.protocol.estimates import StageWork, total_seconds
from fedsmear.report import publish, wording

STATES = {
    "waiting": "Waiting for our approval",
    "unanswered": "No longer asked for",
    "refused": "Cannot run here",
    "declined": "Declined",
    "approved": "Approved, not yet begun",
    "running": "Running",
    "paused": "Paused",
    "left": "We stopped our part",
    "ended": "Ended without a model",
    "finished": "Finished",
}
NOTICES = {
    "join": "Reply to an invitation",
    "open": "Keys that open a sum",
    "shelve": "Reply to a pause",
    "remind": "Reply to a reminder",
    "close": "Reply to the study's end",
    DECISION: "Our decision, which was not sent",
}
SHORTEST_PAUSE = 600  # seconds of silence. In a long study it takes a quarter of the whole
TELLING_SHARE = 0.1  # of a study, from which its own speed says more than the estimate
RECENT = 5  # studies


@dataclass(frozen=True)
class Progress:
    """How far a study is. Plans give the most that may be asked, so it can end sooner."""

    share: float
    stage: str
    seconds_left: float

    def __str__(self) -> str:
        return f"{self.share:.0%} done ({wording.stage_name(self.stage)}), {wording.duration(self.seconds_left)} left"


@dataclass(frozen=True)
class Total:
    """All that the lab sent of one kind in a study."""

    kind: str
    messages: int
    bytes: int
    data: bool  # whether it was computed from images


@dataclass(frozen=True)
class Study:
    """One study as the lab knows it. Each part is read when it is first needed."""

    home: LabHome
    log: ReleaseLog
    id: str
    last: Entry | None  # in the log
    has_begun: bool  # it is charged, which happens with its first answer
    charge: Budget | None

    @cached_property
    def request(self) -> ApprovalRequest | None:
        """Its last request for approval."""
        return self.home.approvals.latest(self.id)

    @cached_property
    def shown(self) -> Shown | None:
        """What that request said. Studies of releases up to 0.6.0 have none."""
        return self.request.shown() if self.request else None

    @cached_property
    def decision(self) -> Record | None:
        """The decision that stands."""
        return self.log.last_decision(self.id)

    @cached_property
    def entries(self) -> list[Entry]:
        """Its part of the release log, oldest first."""
        return self.log.entries(self.id)

    @property
    def title(self) -> str:
        """The coordinator's, or else its id."""
        return (self.shown and self.shown.description.title) or f"Study {self.id}"

    @property
    def cost(self) -> str:
        """What each patient was charged, in a few words."""
        if not self.has_begun:
            return "Nothing so far"
        return f"Epsilon {self.charge.epsilon:g}" if self.charge else "No privacy bound"

    @property
    def results(self) -> Path:
        """The folder of its model and report."""
        return self.home.folder / "results" / self.id

    @cached_property
    def state(self) -> str:
        """A key of `STATES`."""
        if (self.results / "model").exists():
            return "finished"
        if self.decision and self.decision.verdict != "approved":
            return self.decision.verdict
        if self.last is None or self.last["kind"] == "close" or self.home.approvals.is_closed(self.id):
            return "ended"
        undecided = self.request and self.request.needs_a_person(self.home.settings().policy)
        if undecided and self.request and self.request.is_awaited():
            return "waiting"
        kind, outcome = self.last["kind"], self.last["outcome"]
        if self.refusal:
            return "refused"
        if not self.has_begun:
            is_asked = kind != "shelve" and (self.request or (kind, outcome) == ("join", "done"))
            return "approved" if is_asked and not undecided else "unanswered"
        silence = datetime.now(UTC) - datetime.fromisoformat(self.last["at"])
        return "paused" if kind == "shelve" or silence.total_seconds() > self._pause else "running"

    @cached_property
    def refusal(self) -> str:
        """Why the lab turned the last invitation down, if it did. The coordinator's calling off does not hide that."""
        last = self.last
        if last and last["kind"] == "shelve" and not self.has_begun:
            last = next((entry for entry in reversed(self.entries) if entry["kind"] != "shelve"), None)
        return last["reason"] if last and last["kind"] == "join" and last["outcome"] in ("refused", "failed") else ""

    @property
    def is_over(self) -> bool:
        """Whether the lab has no more part in it."""
        return self.state in ("finished", "ended", "left")

    @property
    def _pause(self) -> float:
        return max(SHORTEST_PAUSE, self.shown.seconds / 4 if self.shown else 0)

    def seconds_taken(self) -> float:
        """The time from its first question to its last, without pauses."""
        times = [datetime.fromisoformat(entry["at"]) for entry in self.entries if entry["kind"] not in NOTICES]
        gaps = ((later - earlier).total_seconds() for earlier, later in pairwise(times))
        return sum(gap for gap in gaps if 0 < gap <= self._pause)

    @cached_property
    def progress(self) -> Progress | None:
        """Of a study that has begun, and is not over."""
        if self.state not in ("running", "paused") or not (self.shown and self.shown.stages):
            return None
        answered = Counter(entry["kind"] for entry in self.entries if entry["outcome"] == "done")
        share, stage = share_done(self.shown.stages, answered)
        taken = self.seconds_taken()
        whole = taken / share if taken and share >= TELLING_SHARE else self.shown.seconds
        return Progress(share, stage, whole * (1 - share))

    def totals(self) -> list[Total]:
        """What has been sent, by kind."""
        sent = [entry for entry in self.entries if entry["kind"] != DECISION]
        sizes, with_data = Counter[str](), {entry["kind"] for entry in sent if entry["data"]}
        for entry in sent:
            sizes[entry["kind"]] += entry["bytes"]
        counts = Counter(entry["kind"] for entry in sent)
        return [Total(kind, count, sizes[kind], kind in with_data) for kind, count in counts.items()]

    def meaning(self, kind: str) -> str:
        """A kind of entry in plain words."""
        words = (NOTICES | (self.shown.meanings if self.shown else {})).get(kind, kind.replace("_", " "))
        return words[:1].upper() + words[1:]

    def scores(self) -> dict[str, Any] | None:
        """The lab's own scores.json, which has a `benefit` once the model has been compared with training alone."""
        file = self.results / "scores.json"
        return read_versioned(file, publish.FORMAT) if file.exists() else None


def share_done(stages: list[StageWork], answered: Counter[str]) -> tuple[float, str]:
    """The share of the work that these answers stand for, and the stage in hand. Earlier stages count as done."""
    stages_with = Counter(kind for stage in stages for kind in stage.messages)
    own = [{kind: most for kind, most in stage.messages.items() if stages_with[kind] == 1} for stage in stages]
    now = max((place for place, kinds in enumerate(own) if any(answered[kind] for kind in kinds)), default=0)
    part = sum(min(answered[kind], most) for kind, most in own[now].items()) / max(1, sum(own[now].values()))
    share = (total_seconds(stages[:now]) + part * stages[now].seconds) / total_seconds(stages)
    return min(share, 0.99), stages[min(now + (part == 1), len(stages) - 1)].name


def all_studies(home: LabHome) -> list[Study]:
    """Every study that the lab has heard of, the last heard of first."""
    store = home.store()
    latest, charged = store.releases.latest(), store.ledger.costs()
    return [
        Study(home, store.releases, study, latest.get(study), study in charged, charged.get(study))
        for study in {**latest, **charged}
    ]


def find_study(home: LabHome, study: str) -> Study:
    """The study with this id."""
    if found := next((each for each in all_studies(home) if each.id == study), None):
        return found
    raise UserError(f"This lab has no study {brief(study, 40)}. `fedsmear lab studies` lists them.")


def title_of(home: LabHome, study: str) -> str:
    """A study's title, which is empty if it has none."""
    request = home.approvals.latest(study)
    return shown.description.title if request and (shown := request.shown()) else ""


def pace(home: LabHome) -> float | None:
    """How many times longer than expected the lab's last finished studies took, if it has any."""
    ratios = (
        taken / total_seconds(study.shown.stages)
        for study in all_studies(home)
        if study.results.exists() and study.shown and study.shown.stages and (taken := study.seconds_taken())
    )
    return statistics.median(last) if (last := list(islice(ratios, RECENT))) else None
