import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy.integrate import quad
from scipy.stats import kstest, norm

from fedsmear.configs.compose import settings
from fedsmear.privacy.accounting import Release, epsilon_of, with_noise
from fedsmear.privacy.mechanism import Query, Vectors, clipped_sum, private_sum
from fedsmear.protocol.budget import releases
from fedsmear.server.planning import StudySpec, open_study
from tests.helpers import TINY


@pytest.mark.parametrize(("noise", "count"), [(0.6, 1), (4.0, 1), (12.0, 40)])
def test_epsilon_meets_the_definition_and_opacus(noise, count):
    epsilon = epsilon_of([Release("a", ("train",), count, 1, noise_multiplier=noise)], 1e-5)
    spread = noise / np.sqrt(count)
    edge = 0.5 + epsilon * spread**2
    excess, _ = quad(
        lambda x: norm.pdf(x, 1, spread) - np.exp(epsilon) * norm.pdf(x, 0, spread), edge, edge + 30 * spread
    )
    assert excess == pytest.approx(1e-5, rel=1e-4)
    accountant = PRVAccountant()
    accountant.history = [(noise, 1 - 1e-9, count)]
    assert epsilon == pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


def test_sampled_noise_is_tight_and_beats_the_looser_bound():
    wanted = (Release("a", ("train",), 5, 0.3), Release("b", ("train",), 100, 0.7, sample_rate=0.1))
    planned = with_noise(wanted, 3.0, 1e-5)
    renyi = RDPAccountant()
    renyi.history = [(release.noise_multiplier, release.sample_rate, release.count) for release in planned]
    assert 2.95 < epsilon_of(planned, 1e-5) <= 3 < renyi.get_epsilon(1e-5) < 3.5


@pytest.mark.parametrize(
    "overrides",
    [
        ["privacy.epsilon=0.05"],
        ["privacy.epsilon=50", "privacy.finetune_rounds=3"],
        [
            "privacy.epsilon=1",
            "privacy.finetune_rounds=20",
            "backbones=[test_resnet@2,test_resnet@4]",
            "fusion.target_sensitivity=0.9",
        ],
    ],
)
def test_a_plan_spends_its_budget_and_no_more(overrides):
    chosen = settings(*TINY, *overrides)
    planned = releases(open_study(chosen.study(), StudySpec(("a", "b", "c"), ("x", "y"), 0, {}, True)).plan)
    assert 0.85 * chosen.privacy.epsilon < epsilon_of(list(planned.values()), 1e-5) <= chosen.privacy.epsilon


@given(st.integers(0, 10**6), st.integers(0, 6), st.sampled_from([0, 1e-3, 1, 1e30, np.inf, np.nan]))
def test_one_more_unit_moves_a_sum_by_at_most_one(seed, units, size):
    rows = np.random.default_rng(seed).normal(size=(units + 1, 4))
    rows[-1] *= size
    moved = np.linalg.norm(clipped_sum([Vectors(rows)], 0.5, 4) - clipped_sum([Vectors(rows[:-1])], 0.5, 4))
    expected = min(1, np.linalg.norm(rows[-1]) / 0.5) if np.isfinite(size) else 0
    assert moved <= 1 and moved == pytest.approx(expected, rel=2e-3, abs=1e-12)


def test_an_empty_sample_gives_fresh_gaussian_noise_whatever_the_seeds():
    draws = []
    for _ in range(2):
        np.random.seed(0)
        torch.manual_seed(0)
        draws.append(private_sum(Query(0, lambda _: []), Release("a", (), 1, 1, noise_multiplier=2.5), 200_000))
    assert kstest(draws[0], norm(0, 2.5).cdf).pvalue > 1e-9
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.02
    assert len(np.unique(draws[0])) > 199_990


def test_units_are_sampled_independently_at_the_planned_rate():
    sizes = []
    for _ in range(400):
        private_sum(Query(1000, lambda sampled: sizes.append(len(sampled)) or []), Release("a", (), 1, 1, 0.2, 1), 1)
    assert np.mean(sizes) == pytest.approx(200, abs=5) and np.var(sizes) == pytest.approx(160, rel=0.5)
