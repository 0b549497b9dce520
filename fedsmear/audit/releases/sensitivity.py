"""How far one unit moves each release: the same questions and noise, at labs that differ by that unit."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.stats import chi2

from fedsmear.audit.releases.faults import FALSE_ALARM, Fault
from fedsmear.audit.releases.probes import Probes, Unit
from fedsmear.audit.releases.rehearsal import Question, Script
from fedsmear.audit.releases.replay import everyone_sampled, joined, same_noise
from fedsmear.privacy.accounting import Release
from fedsmear.splits import SPLITS

Answers = dict[Question, np.ndarray]
# In units of the bound. Float32 gives slightly other figures for an image in another batch.
MOVED, OVER, ENTANGLED = 0.01, 1.02, 0.05
CROWD = (1, 2, 3, 1, 2)  # images of each other unit in a split
FAINT, MORE_TRIES = 0.1, 4  # other units are tried on a release that none has moved by this much
SPLIT_WORDS = {"train": "training", "validation": "validation", "test": "test"}


class Sensitivity:
    """One measurement, on made-up units of its own."""

    def __init__(self, script: Script, planned: Mapping[str, Release]) -> None:
        self._script, self._planned, self._probes = script, planned, Probes(script.plan)
        self._unit = script.plan.settings.privacy.unit
        self.moves: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(SPLITS, 0.0))
        self.faults: list[Fault] = []
        self._said: list[object] = []

    def measure(self) -> "Sensitivity":
        """Fills `moves`, by release and split in units of the bound, and `faults`."""
        self._nobody = self._answers([])
        words = "has noise that does not come from the lab's key stream, so its sensitivity cannot be measured"
        self.faults += self._faults_in("elsewhere", words, [self._nobody], [self._answers([])])
        others = [self._probes.varied(split, images) for split in SPLITS for images in CROWD]
        crowd = self._answers(others)
        crossed = [crowd, self._answers([], key=1)], [self._nobody, self._answers(others, key=1)]
        self.faults += self._faults_in("data", "has noise that depends on the data", *crossed)
        self.faults += self._quiet_with_data(others)
        blurred = {fault.release for fault in self.faults}  # noise does not cancel in these
        self._questions = [each for each in self._script.abridged if each.release and each.release not in blurred]
        for split in SPLITS:
            self._probe(split, others, crowd)
        self.faults += self._bound_faults()
        return self

    def _probe(self, split: str, others: list[Unit], crowd: Answers) -> None:
        unit = self._probes.varied(split)
        alone, among = self._answers([unit]), self._answers([*others, unit])
        self._note(split, alone, self._nobody)
        self._note(split, among, crowd)
        words = f"takes from one {self._unit} something that depends on the lab's other {self._unit}s"
        self.faults += self._faults_in("others", words, [among, self._nobody], [crowd, alone], self._questions)
        own = {each.release for each in self._questions if split in self._planned[str(each.release)].splits}
        for _ in range(1 + MORE_TRIES):
            for unit in self._probes.loudest(split):
                self._note(split, self._answers([unit]), self._nobody)
            if all(self.moves[str(release)][split] > FAINT for release in own):
                break

    def _answers(self, units: Sequence[Unit], key: int = 0) -> Answers:
        with same_noise(key), everyone_sampled(), joined(self._script, self._probes.holding(units)) as lab:
            answers = lab.answers(self._script.abridged)
        self._said = self._said or list(lab.said)
        for question, one, other in zip(answers, self._said[1:], lab.said[1:], strict=True):
            name = question.release or question.ask.request.kind
            if one != other:
                self.faults.append(Fault(name, "reply", "comes with words or figures that depend on the data"))
            if answers[question].size and not question.release:
                self.faults.append(Fault(name, "plain", "sends numbers without noise"))
        if self._said[0] != lab.said[0]:
            self.faults.append(Fault("join", "reply", "comes with words or figures that depend on the data"))
        return answers

    def _note(self, split: str, with_unit: Answers, without: Answers) -> None:
        for question in self._questions:
            moves = self.moves[str(question.release)]
            moves[split] = max(moves[split], self._distance(question, [with_unit], [without]))

    def _distance(self, question: Question, left: list[Answers], right: list[Answers]) -> float:
        """Between two sums of answers, less the most that rounding to the grid adds on average."""
        terms = [answers[question] for answers in (*left, *right)]
        if len({term.shape for term in terms}) > 1:
            return math.inf
        gap = sum(terms[: len(left)]) - sum(terms[len(left) :])
        rounding = terms[0].size * (len(left) * self._script.step(str(question.release)) / 2) ** 2
        return math.sqrt(max(0, np.square(gap).sum() - rounding))

    def _faults_in(
        self, kind: str, words: str, left: list[Answers], right: list[Answers], among: list[Question] | None = None
    ) -> list[Fault]:
        """For each release in which the two sums differ."""
        questions = self._script.abridged if among is None else among
        return [
            Fault(each.release, kind, words)
            for each in questions
            if each.release and self._distance(each, left, right) > ENTANGLED
        ]

    def _quiet_with_data(self, units: list[Unit]) -> Iterator[Fault]:
        """With true randomness, two labs with the same patients differ by their noise at least."""
        passes = []
        for _ in range(2):
            with joined(self._script, self._probes.holding(units)) as lab:
                passes.append(lab.answers(self._script.abridged))
        for question in passes[0]:
            if question.release:
                gap = np.abs(passes[0][question] - passes[1][question]) + self._script.step(question.release)
                least = 2 * self._planned[question.release].noise_multiplier ** 2 * chi2.ppf(FALSE_ALARM, gap.size)
                if np.square(gap).sum() < least / 100:  # a smaller shortfall is named where it is measured
                    yield Fault(question.release, "repeats", "gives the same answers twice for the same patients")

    def _bound_faults(self) -> Iterator[Fault]:
        for release, moves in self.moves.items():
            if (most := max(moves.values())) > OVER:
                yield Fault(release, "bound", f"is moved by {most:.3g} by one {self._unit}, where the bound is 1")
            for split in SPLITS:
                if moves[split] > MOVED and split not in self._planned[release].splits:
                    words = f"is moved by a {SPLIT_WORDS[split]} {self._unit}, who is not charged for it"
                    yield Fault(release, f"split {split}", f"{words}: the splits are not disjoint")


def measure_sensitivity(script: Script, planned: Mapping[str, Release]) -> Sensitivity:
    """Measures how far one unit moves each release.

    Rounding can tip an image over the edge of a bin, so that kind of fault must show again on other units.
    """
    first = Sensitivity(script, planned).measure()
    if any(fault.kind == "others" for fault in first.faults):
        again = Sensitivity(script, planned).measure()
        first.faults = [fault for fault in first.faults if fault.kind != "others" or fault in again.faults]
    return first
