"""A short study with the run's plan, on labs without patients, and the letters that its coordinator sent."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.audit.bench import Bench
from fedsmear.audit.releases.probes import MOST_IMAGES, Probes
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab
from fedsmear.configs.base import Frozen
from fedsmear.protocol.messages import INSTRUCTION, Ask, Packet
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Noised
from fedsmear.server.federation import Federation
from fedsmear.server.study import run_study
from fedsmear.splits import SPLITS

SMALL_ROUNDS, NETWORK_ROUNDS = 64, 3  # at most, of a head or trees, and of a whole network
LONGEST_CLIP = 0.05  # a longer one might never bind
PLENTY = 1e9  # validation units
Section = TypeVar("Section", bound=Frozen)


@dataclass(frozen=True, eq=False)
class Question:
    ask: Ask
    attached: Arrays

    @property
    def release(self) -> str | None:
        """None for a question that should return nothing."""
        return self.ask.request.release if isinstance(self.ask.request, Noised) else None


@dataclass(frozen=True)
class Script:
    """What the coordinator asked its first lab, in order. Asking it again holds all earlier outputs fixed."""

    bench: Bench
    plan: Plan
    questions: list[Question]

    @cached_property
    def by_release(self) -> dict[str, list[Question]]:
        grouped = defaultdict(list)
        for question in self.questions:
            if question.release:
                grouped[question.release].append(question)
        return dict(grouped)

    @cached_property
    def abridged(self) -> list[Question]:
        """Without the middle rounds of each release and member."""
        rounds = defaultdict(list)
        for question in self.questions:
            rounds[question.release, getattr(question.ask.request, "member", None)].append(question)
        ends = {each for own in rounds.values() for each in (own[0], own[-1])}
        return [question for question in self.questions if question in ends or not question.release]

    def step(self, release: str) -> float:
        """Of the fixed-point grid to which its answers are rounded."""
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
    """`labs` is the run's number. The rehearsal has at most one more than a secure sum needs."""
    bench = _shortened(bench)
    initial = bench.initial(min(labs, bench.settings.lab.min_cohort + 1))
    nobody = Probes(initial.plan).holding([])
    with bench.gates(initial, [nobody] * len(initial.plan.labs)) as (gates, folder):
        first = _RecordingGate(gates[0].lab)
        with bench.coordinator([first, *gates[1:]], folder, _LargeFederation) as federation:
            run_study(federation)
    return Script(bench, initial.plan, first.questions)


def _shortened(bench: Bench) -> Bench:
    """With fewer rounds, and nothing random in what one unit adds."""
    privacy, detect = bench.settings.privacy, bench.settings.detect
    if bench.settings.task == "detect":
        detect = _capped(detect, private_rounds=NETWORK_ROUNDS, private_crops=2)
    else:  # steps of pure noise would wreck the network
        privacy = _capped(privacy, finetune_rounds=NETWORK_ROUNDS, finetune_lr=1e-6)
        privacy = _capped(privacy, head_rounds=SMALL_ROUNDS, tree_rounds=SMALL_ROUNDS)
        privacy = privacy.model_copy(update={"images_a_patient": MOST_IMAGES})
    return bench.changed("augment=false", privacy=_capped(privacy, clip=LONGEST_CLIP), detect=detect)


def _capped(settings: Section, **most: float) -> Section:
    return settings.model_copy(update={name: min(getattr(settings, name), cap) for name, cap in most.items()})
