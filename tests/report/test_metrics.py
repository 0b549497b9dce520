import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedsmear.report.jackknife import tally
from fedsmear.report.metrics import accuracy_gain, spread, summarise
from fedsmear.report.tally import count_images
from fedsmear.report.wording import gain_verdict
from tests.helpers import noisy_models


def added(parts):
    parts = list(parts)
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def summed_over_labs(probabilities, labels, patients, positive, rival=None):
    labs = [np.flatnonzero(patients % 3 == lab) for lab in range(4)]  # the fourth is empty
    thresholds = [None] * probabilities.shape[1]
    each = [count_images(probabilities[own], thresholds, labels[own], patients[own], positive) for own in labs]
    totals = added(tally(own, len(own["confusion"])) for own in each)
    return totals | added(spread(own, totals, positive, rival) for own in each)


@given(st.integers(0, 10**6), st.sampled_from([(2, 0), (2, 1), (4, None)]))
def test_summed_scores_agree_with_scikit_learn(seed, problem):
    classes, positive = problem
    probabilities, labels = noisy_models(seed, 400, 1, classes)
    sums = summed_over_labs(probabilities, labels, np.arange(400) // 10, positive)
    ours = summarise(sums, ["m"], list("abcd"[:classes]), positive)["models"]["m"]
    scores = probabilities[:, 0]
    decided = scores.argmax(axis=1)
    scored = range(classes) if positive is None else [positive]

    def averaged(metric, values):
        return np.mean([metric(labels == index, values(index)) for index in scored])

    exact = {
        "accuracy": metrics.accuracy_score(labels, decided),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, decided),
        "precision": averaged(metrics.precision_score, decided.__eq__),
        "sensitivity": averaged(metrics.recall_score, decided.__eq__),
        "specificity": averaged(lambda truth, called: metrics.recall_score(~truth, ~called), decided.__eq__),
        "f1": averaged(metrics.f1_score, decided.__eq__),
        "kappa": metrics.cohen_kappa_score(labels, decided),
        "mcc": metrics.matthews_corrcoef(labels, decided),
    }
    assert {name: ours[name]["value"] for name in exact} == pytest.approx(exact)
    assert ours["confusion"] == metrics.confusion_matrix(labels, decided).tolist()
    assert ours["roc_auc"]["value"] == pytest.approx(averaged(metrics.roc_auc_score, scores.T.__getitem__), abs=5e-4)
    assert ours["pr_auc"]["value"] == pytest.approx(
        averaged(metrics.average_precision_score, scores.T.__getitem__), abs=3e-3
    )
    gap = (decided == labels) - scores.max(axis=1)
    bins = np.ceil(scores.max(axis=1) * 15)
    assert ours["calibration_error"]["value"] == pytest.approx(sum(abs(gap[bins == b].sum()) for b in range(16)) / 400)


def test_intervals_count_patients_not_images():
    # Each patient is wholly right or wholly wrong, so 200 patients are a binomial sample of 200.
    patients = np.arange(200).repeat(25)
    probabilities = np.where((patients < 160)[:, None], [0.9, 0.1], [0.1, 0.9])[:, None]
    sums = summed_over_labs(probabilities, np.zeros(5000, int), patients, 0)
    scores = summarise(sums, ["m"], "ab", 0)["models"]["m"]
    half_width = 1.96 * np.sqrt(0.8 * 0.2 / 200)
    assert (scores["accuracy"]["low"], scores["accuracy"]["high"]) == pytest.approx(
        (0.8 - half_width, 0.8 + half_width), abs=0.012
    )
    assert scores["specificity"]["value"] is None and scores["roc_auc"]["value"] is None


def test_two_patients_get_no_interval():
    probabilities, labels = noisy_models(0, 100, 1)
    sums = summed_over_labs(probabilities, labels, np.arange(100) % 2, 1)
    assert summarise(sums, ["m"], "ab", 1)["models"]["m"]["accuracy"]["low"] is None


@pytest.mark.parametrize(("spoilt", "verdict"), [(1, "within noise"), (150, "Fusion helped")])
def test_verdict_on_the_gain(spoilt, verdict):
    probabilities, labels = noisy_models(0, 1000, 1)
    worse = probabilities.copy()
    worse[:spoilt] = worse[:spoilt, :, ::-1]
    sums = summed_over_labs(np.hstack([worse, probabilities]), labels, np.arange(1000) % 50, 1, rival=0)
    assert verdict in gain_verdict({"over": "b"} | accuracy_gain(sums, 0))
