"""The share of units that a sampled release really takes, counted at a lab whose units are all alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from fedsmear.audit.releases.faults import FALSE_ALARM, Fault
from fedsmear.audit.releases.probes import Probes, Unit
from fedsmear.audit.releases.rehearsal import Script
from fedsmear.audit.releases.replay import everyone_sampled, joined, same_noise
from fedsmear.privacy.accounting import Release

DRAWS, EXPECTED, MOST_UNITS = 12, 12, 600  # answers, the units in each sample, and those at the lab


@dataclass(frozen=True)
class Sample:
    """How many of a lab's `units` a release took in each draw."""

    release: Release
    units: int
    taken: np.ndarray  # in each draw

    @property
    def rate(self) -> float:
        """The measured sample rate."""
        return float(self.taken.mean() / self.units)

    @property
    def is_too_large(self) -> bool:
        """Whether chance cannot explain so many at the planned rate."""
        return bool(binom.sf(self.taken.sum() - 1, self.units * DRAWS, self.release.sample_rate) < FALSE_ALARM)

    def faults(self) -> Iterator[Fault]:
        """A sample that is too large, or whose size never varies."""
        name, planned = self.release.name, self.release.sample_rate
        all_equal_by_chance = (binom.pmf(range(self.units + 1), self.units, planned) ** DRAWS).sum()
        if self.is_too_large:
            words = f"takes {100 * self.rate:.3g}% of the units, where the plan samples {100 * planned:.3g}%"
            yield Fault(name, "sample", words)
        elif not np.ptp(self.taken) and all_equal_by_chance < FALSE_ALARM:
            yield Fault(name, "sample", "takes the same number of units every time, so its sample is not Poisson")


def count_sample(script: Script, release: Release) -> Sample | None:
    """Measures a release's sample. None if the units that it tried add nothing."""
    probes, question = Probes(script.plan), script.by_release[release.name][0]
    broadcasts = [each for each in script.questions[: script.questions.index(question)] if not each.release]

    def draws(units: list[Unit], times: int) -> np.ndarray:
        with joined(script, probes.holding(units)) as lab:
            lab.answers(broadcasts)
            return np.array([answer.ravel() for answer in lab.draws(question, times)])

    units = min(MOST_UNITS, math.ceil(EXPECTED / release.sample_rate))
    with same_noise(0):
        (nobody,) = draws([], 1)
        for unit in probes.loudest(release.splits[0]):
            with everyone_sampled():
                (one,) = draws(probes.alike(unit, 4), 1) - nobody  # several, so that rounding counts for little
            if one @ one > 1:
                taken = 4 * (draws(probes.alike(unit, units), DRAWS) - nobody) @ one / (one @ one)
                return Sample(release, units, np.rint(taken))
    return None
