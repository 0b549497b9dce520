"""The distributed discrete Gaussian, and each step of the proof that accounts it as a continuous one."""

import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsmear.errors import Refusal
from fedsmear.privacy import mechanism
from fedsmear.privacy.accounting import SHARED_GRID_BITS, Release, epsilon_of
from fedsmear.privacy.mechanism import Query, Vectors, private_sum, whole_steps
from fedsmear.privacy.randomness import discrete_gaussian
from fedsmear.privacy.secure_aggregation import SecAggRound, SecAggRounds

STEPS = 2**SHARED_GRID_BITS


def chances(scale, centre=0.0, reach=60):
    """Of the discrete Gaussian, at each integer from -reach to reach."""
    weights = np.exp(-((np.arange(-reach, reach + 1) - np.asarray(centre)[..., None]) ** 2) / (2 * scale**2))
    return weights / weights.sum(axis=-1, keepdims=True)


def test_the_sampler_follows_the_discrete_gaussian_and_not_a_rounded_one(monkeypatch):
    monkeypatch.setattr("fedsmear.privacy.randomness.EXACT_CHUNK", 3000)
    draws = discrete_gaussian(0.5, 10_000)
    counts = np.bincount(draws.clip(-1, 1) + 1)
    zero = chances(0.5)[60]  # 0.787, where a rounded Gaussian has 0.683
    assert stats.chisquare(counts, np.array([(1 - zero) / 2, zero, (1 - zero) / 2]) * len(draws)).pvalue > 1e-6
    assert not np.array_equal(draws[:3000], draws[3000:6000])


def test_a_sum_of_discrete_gaussians_is_a_continuous_one_rounded_at_random():
    """At scales of 2 and 1.2 steps it already holds to 1e-9. The mechanism's are at least 32."""
    summed = np.convolve(np.convolve(chances(2), chances(2), "same"), chances(2), "same")
    points, width = np.linspace(-45, 45, 9001, retstep=True)
    rounded = stats.norm.pdf(points, scale=math.sqrt(3 * 2**2 - 1.2**2)) @ chances(1.2, points) * width
    assert summed[35:86] == pytest.approx(rounded[35:86], rel=1e-9, abs=0)


@given(st.integers(1, 20_000), st.integers(0, 2**32))
def test_rounding_never_lets_one_unit_move_a_sum_by_more_than_one(size, seed):
    others = (np.random.default_rng(seed).integers(-100, 100, size) + 0.4999) / STEPS  # each about to round up
    unit = np.full(size, 1 / math.sqrt(size))
    assert np.linalg.norm(whole_steps(others + unit) - whole_steps(others)) <= STEPS


def test_a_part_is_whole_steps_of_the_clipped_sum_and_of_its_own_noise(monkeypatch):
    release = Release("a", (), 1, 1, noise_multiplier=6).shared_by(4)
    noise = private_sum(Query(0, lambda _: []), release, 5000)
    assert noise.std() == pytest.approx(3, rel=0.06) and np.array_equal(noise * STEPS, np.rint(noise * STEPS))
    monkeypatch.setattr(mechanism, "discrete_gaussian", lambda _, count: np.zeros(count, np.int64))
    rows = np.array([[30.0, 40], [0.1, 0], [np.nan, 1]])
    assert private_sum(Query(3, lambda _: [Vectors(rows)]), release, 2) == pytest.approx([0.7, 0.8], abs=1e-3)


@given(st.lists(st.tuples(st.sampled_from(["abc", "abd", "abcd"]), st.integers(0, 3), st.integers(0, 7)), max_size=8))
def test_in_whatever_order_it_is_asked_a_lab_opens_a_draw_for_one_cohort(tmp_path_factory, moves):
    file, opened = tmp_path_factory.mktemp("lab") / "attempts.sqlite", set()
    for number, (cohort, sequence, earlier) in enumerate(moves):
        rounds = SecAggRounds(file)  # as after a restart
        with suppress(Refusal):
            rounds.begin(SecAggRound("study", "draw", tuple(cohort), str(number), sequence=sequence))
        with suppress(Refusal), rounds.unmasking("study", str(earlier % (number + 2))) as attempt:
            opened.add(attempt.cohort)
    assert len(opened) <= 1


@pytest.mark.parametrize(("sample_rate", "part", "google"), [(1, 4, 1.80048), (0.25, 1.25, 1.80625)])
def test_three_honest_parts_have_the_epsilon_that_google_finds(sample_rate, part, google):
    """The figures are from dp-accounting 0.7.0's loss distribution, for ten Gaussians of 3 times the variance."""
    release = Release("a", ("train",), 10, 1, sample_rate, part, shared_among=3)
    assert google <= epsilon_of([release], 1e-5) < google + (1e-4 if sample_rate == 1 else 0.01)
