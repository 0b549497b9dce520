import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import beta
from sklearn.metrics import roc_auc_score, roc_curve

from fedsmear.audit.statistics import bound_from, judge, least_epsilon


@given(st.integers(30, 2000), st.floats(0.8, 1))
def test_without_delta_the_bound_is_the_log_odds_of_clopper_and_pearsons(guesses, share):
    right = round(share * guesses)
    assert least_epsilon(guesses, guesses, right, 0) == pytest.approx(logit(beta.ppf(0.05, right, guesses - right + 1)))


@pytest.mark.parametrize(("canaries", "delta", "epsilon"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)])
def test_75_right_guesses_of_100(canaries, delta, epsilon):
    assert least_epsilon(canaries, 100, 75, delta) == pytest.approx(epsilon, abs=1e-3)


def test_randomised_response_is_bounded_tightly_and_seldom_too_high():
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        included = rng.random(1000) < 0.5
        told = included == (rng.random(1000) < expit(2))
        found.append(bound_from(told + 0.1 * rng.random(1000), included, 0)["epsilon"])
    assert np.median(found) > 1.7 and np.mean(np.array(found) > 2) <= 0.1


def test_an_attack_is_judged_as_scikit_learn_would():
    rng = np.random.default_rng(0)
    member = np.arange(2000) < 900
    scores = (rng.normal(size=2000) + member).round(2)
    ours, (false, true, _) = judge(scores, member, np.arange(2000)), roc_curve(member, scores, drop_intermediate=False)
    assert ours["auc"]["value"] == pytest.approx(roc_auc_score(member, scores))
    assert ours["found_at"]["0.01"]["value"] == pytest.approx(true[false <= 0.01].max())
    assert ours["found_at"]["0.001"] is None and ours["auc"]["low"] < 0.76 < ours["auc"]["high"]


def test_images_of_one_patient_do_not_narrow_the_interval():
    patients = np.arange(40).repeat(50)
    scores = np.random.default_rng(0).normal(size=40)[patients]
    assert judge(scores, patients < 20, patients)["error"] > 5 * judge(scores, patients < 20, np.arange(2000))["error"]
