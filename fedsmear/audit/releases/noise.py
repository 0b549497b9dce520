"""The size, spread and independence of noise. A lab without patients answers with nothing else."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from fedsmear.audit.releases import gaussian
from fedsmear.audit.releases.faults import Fault
from fedsmear.audit.releases.probes import Probes
from fedsmear.audit.releases.rehearsal import Script
from fedsmear.audit.releases.replay import joined

NUMBERS = 1000  # of each release, at an effort of 1. They show noise that is a fifth too small
FEWEST_NUMBERS, FEWEST_DRAWS = 400, 8
COMPARED = 4096  # leading coordinates, on which answers are compared with each other
# How each later pass through the script differs from the first.
PASSES = ("in two runs with the same seed", "in two studies with the same seed", "at two labs")


@dataclass(frozen=True)
class Noise:
    """A release's answers of one shape, from labs without patients."""

    release: str
    passes: np.ndarray  # (pass, question, *shape)
    repeats: np.ndarray  # (draw, *shape), of one question
    step: float

    @property
    def draws(self) -> np.ndarray:
        """Every distinct answer (draws, *shape). Copies are a fault of their own, and would pass for others."""
        answers = (answer for own in (*self.passes, self.repeats) for answer in own)
        return np.array(list({hash(answer.tobytes()): answer for answer in answers}.values()))

    @cached_property
    def size(self) -> gaussian.Deviation:
        """The measured standard deviation."""
        return gaussian.deviation(self.draws, self.step)

    @property
    def leading(self) -> np.ndarray:
        """The first coordinates of each answer: (pass, question, coordinate)."""
        return self.passes.reshape(*self.passes.shape[:2], -1)[..., :COMPARED]


def collect_noise(script: Script) -> list[Noise]:
    """Asks labs without patients the script's questions, in several passes."""
    nobody, passes = Probes(script.plan).holding([]), []
    places = [(0, None), (0, None), (0, secrets.token_hex(8)), (1, None)]
    for number, study in places[: 3 + (len(script.plan.labs) > 1)]:
        with joined(script, nobody, number, study) as lab:
            passes.append({each: lab.answer(each).astype(np.float32) for each in script.questions})
    alike = defaultdict(list)  # members' answers may differ in shape
    for question, answer in passes[0].items():
        alike[question.release, answer.shape].append(question)
    firsts = {questions[0]: questions for questions in alike.values()}
    found, wanted = [], max(FEWEST_NUMBERS, NUMBERS * script.bench.effort)
    with joined(script, nobody) as lab:
        for question in script.questions:
            if not question.release:
                lab.answer(question)
            elif question in firsts:
                own = np.array([[answers.pop(each) for each in firsts[question]] for answers in passes])
                missing = max(FEWEST_DRAWS, math.ceil(wanted / own[0, 0].size)) - own.shape[0] * own.shape[1]
                repeats = np.array(lab.draws(question, max(2, missing + missing % 2)), np.float32)
                found.append(Noise(question.release, own, repeats, script.step(question.release)))
    return found


def size_faults(noise: Noise, planned: float) -> Iterator[Fault]:
    """Faults in the amount, evenness and shape of noise whose standard deviation should be `planned`."""
    size, draws = noise.size, noise.draws
    if not size.value:
        yield Fault(noise.release, "size", "has no noise")
        return
    if size.high < planned:
        yield Fault(noise.release, "size", f"has too little noise: {size.value:.3g}, where the plan has {planned:.3g}")
    least = min(planned, size.low)  # so that a fault in the whole is not also blamed on its parts
    if gaussian.has_quiet_part(draws, least, noise.step):
        yield Fault(noise.release, "parts", "has too little noise, or none, on some of its numbers")
    elif gaussian.has_quiet_row(noise.passes.swapaxes(0, 1), least, noise.step):
        yield Fault(noise.release, "parts", "has too little noise, or none, in some rounds or for some members")
    elif gaussian.has_quiet_row(noise.passes, least, noise.step):
        yield Fault(noise.release, "parts", "has too little noise, or none, at some labs or in some studies")
    elif gaussian.has_quiet_sum(draws, least, noise.step):
        yield Fault(noise.release, "parts", "has noise that cancels when its numbers are added up")
    elif size.holds(planned) and not gaussian.is_normal(draws, planned, noise.step):
        yield Fault(noise.release, "shape", "has noise that is not Gaussian")


def independence_faults(noises: list[Noise]) -> Iterator[Fault]:
    """Faults of noise that is related within an answer, between answers or between releases."""
    for noise in noises:
        if gaussian.is_autocorrelated(noise.draws, noise.size.high):
            yield Fault(noise.release, "repeats", "has related noise on different numbers of one answer")
        elif where := _repeated(noise):
            yield Fault(noise.release, "repeats", f"has the same or related noise {where}")
    for one, other in combinations(noises, 2):
        width = min(one.leading.shape[2], other.leading.shape[2])
        first, second = (each.leading[..., :width].swapaxes(0, 1) for each in (one, other))
        if gaussian.are_related(first, second, max(one.step, other.step)):
            partner = "another member" if one.release == other.release else f"the release `{one.release}`"
            yield Fault(other.release, "shared", f"shares its noise with {partner}")


def _repeated(noise: Noise) -> str | None:
    leading, repeats = noise.leading, noise.repeats.reshape(len(noise.repeats), -1)[:, :COMPARED]
    cases: dict[str, tuple[np.ndarray, np.ndarray | None]] = {
        "in different rounds or for different members": (leading.swapaxes(0, 1), None)
    }
    cases |= {where: (leading[:1], own[None]) for where, own in zip(PASSES, leading[1:], strict=False)}
    cases["each time that a lab meets the question"] = (repeats[None, ::2], repeats[None, 1::2])
    return ", and ".join(where for where, pair in cases.items() if gaussian.are_related(*pair, noise.step)) or None
