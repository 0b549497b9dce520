"""The statistics behind the audit of releases: silent on true noise, and loud on each kind of false noise."""

import math

import numpy as np
import pytest

from fedsmear.audit.releases import gaussian
from fedsmear.audit.releases.composition import Mechanism, epsilon
from fedsmear.privacy.accounting import Release, epsilon_of

STEP = 2.0**-12


def alarms(draws):
    draws = np.rint(draws / STEP) * STEP
    size = gaussian.deviation(draws, STEP)
    found = {
        "size": size.high < 1,
        "part": gaussian.has_quiet_part(draws, min(1, size.low), STEP),
        "row": gaussian.has_quiet_row(draws, min(1, size.low), STEP),
        "sum": gaussian.has_quiet_sum(draws, min(1, size.low), STEP),
        "shape": size.holds(1) and not gaussian.is_normal(draws, 1, STEP),
        "lag": gaussian.is_autocorrelated(draws, size.high),
        "related": gaussian.are_related(draws, None, STEP),
    }
    return {name for name, rings in found.items() if rings}


@pytest.mark.parametrize("shape", [(500, 2), (168, 3, 2), (28, 1, 36), (8, 5000)])
def test_true_noise_raises_no_alarm(shape):
    rng = np.random.default_rng(0)
    assert not any(alarms(rng.normal(size=shape)) for _ in range(10))


@pytest.mark.parametrize(
    ("alarm", "shape", "spoil"),
    [
        ("size", (168, 3, 2), lambda noise: 0.75 * noise),
        ("part", (8, 5000), lambda noise: noise * (np.arange(5000) != 77)),
        ("part", (8, 5000), lambda noise: noise * np.where(np.arange(5000) > 4800, 0.5, 1)),
        ("row", (8, 5000), lambda noise: noise * np.where(np.arange(8) == 5, 0.8, 1)[:, None]),
        ("sum", (168, 3, 2), lambda noise: 1.5 * (noise - noise.mean(axis=2, keepdims=True))),
        ("shape", (8, 5000), lambda noise: np.sign(noise)),
        ("lag", (8, 5000), lambda noise: np.tile(noise[:, :2500], 2)),
        ("related", (8, 5000), lambda noise: 0.95 * noise + 0.4 * noise[0]),
    ],
)
def test_false_noise_raises_its_alarm(alarm, shape, spoil):
    assert alarm in alarms(spoil(np.random.default_rng(0).normal(size=shape)))


@pytest.mark.parametrize(
    ("noise", "rate", "count", "delta"),
    [(4, 1, 40, 1e-5), (300, 1, 2, 1e-5), (0.3, 1, 3, 1e-10), (0.9, 0.06, 300, 1e-5), (1.2, 0.25, 20, 1e-8)],
)
def test_the_audits_accountant_agrees_with_the_labs(noise, rate, count, delta):
    census = 10 * noise
    theirs = epsilon_of([Release("a", ("x",), count, 0, rate, noise), Release("b", ("x",), 1, 0, 1, census)], delta)
    ours = epsilon([Mechanism(1 / noise, rate, count), Mechanism(1 / census, 1, 1)], delta)
    assert ours == pytest.approx(theirs, rel=1e-3, abs=0.02 * (rate < 1)) and ours < 1.001 * theirs


def test_next_to_no_noise_has_no_bound():
    assert epsilon([Mechanism(1e9, 0.5, 1)], 1e-5) == math.inf
