"""A short study with the run's plan, on labs without patients, and the requests that its coordinator sent."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.audit.bench import Bench
from fedsmear.audit.releases.probes import Probes
from fedsmear.audit.task_audits import TASK_AUDITS, capped
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab
from fedsmear.protocol.messages import INSTRUCTION, Ask, Packet
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Noised
from fedsmear.server.federation import Federation
from fedsmear.server.study import run_study
from fedsmear.splits import SPLITS

LONGEST_CLIP = 0.05  # a longer one might never bind
PLENTY = 1e9  # validation units


@dataclass(frozen=True, eq=False)
class Question:
    """One request, with the arrays that came with it."""

    ask: Ask
    attached: Arrays

    @property
    def release(self) -> str | None:
        """The name of the noised release that it asks for, or None if it should return nothing."""
        return self.ask.request.release if isinstance(self.ask.request, Noised) else None


@dataclass(frozen=True)
class Script:
    """What the coordinator asked its first lab, in order. Asking it again holds all earlier outputs fixed."""

    bench: Bench
    plan: Plan
    questions: list[Question]

    @cached_property
    def by_release(self) -> dict[str, list[Question]]:
        """The noised questions, by their release."""
        grouped = defaultdict(list)
        for question in self.questions:
            if question.release:
                grouped[question.release].append(question)
        return dict(grouped)

    @cached_property
    def abridged(self) -> list[Question]:
        """The questions without the middle rounds of each release and member."""
        rounds = defaultdict(list)
        for question in self.questions:
            rounds[question.release, getattr(question.ask.request, "member", None)].append(question)
        ends = {each for own in rounds.values() for each in (own[0], own[-1])}
        return [question for question in self.questions if question in ends or not question.release]

    def step(self, release: str) -> float:
        """The step of the fixed-point grid to which a release's answers are rounded."""
        layout = self.by_release[release][0].ask.request.layout(self.plan)
        return min(2.0**-field.fraction_bits for field in layout.values())


class _RecordingGate(Gate):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.questions: list[Question] = []

    def handle(self, packet: Packet) -> Packet:
        text, attached = packet
        if isinstance(instruction := INSTRUCTION.validate_json(text), Ask):
            self.questions.append(Question(instruction, attached))
        return super().handle(packet)


class _LargeFederation(Federation):
    """Its census shows enough validation units for the coordinator to ask all that the plan allows."""

    def aggregate(self, request: Any, *more: Any, **options: Any) -> dict[str, np.ndarray]:
        answer = super().aggregate(request, *more, **options)
        if getattr(request, "release", None) == "census":
            answer["sums"][SPLITS.index("validation")] += PLENTY
        return answer


def rehearse(bench: Bench, labs: int) -> Script:
    """Records a shortened study of a run with `labs` labs, on at most one more than secure aggregation needs."""
    sections = TASK_AUDITS[bench.settings.task].shortened(bench.settings)
    sections["privacy"] = capped(sections["privacy"], clip=LONGEST_CLIP)
    bench = bench.changed("augment=false", f"drift={bench.settings.drift}", **sections)
    initial = bench.initial(min(labs, bench.settings.lab.min_cohort + 1))
    nobody = Probes(initial.plan).holding([])
    with bench.gates(initial, [nobody] * len(initial.plan.labs)) as (gates, folder):
        first = _RecordingGate(gates[0].lab)
        with bench.coordinator([first, *gates[1:]], folder, _LargeFederation) as federation:
            run_study(federation)
    return Script(bench, initial.plan, first.questions)
