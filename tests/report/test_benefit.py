from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score

from fedsmear.report.benefit import Marks, benefit_of, lines, paired, shown

BOTH = ["A", "B"]


def drawn(rng, chances, labs="AB", patients=20, cells=6):
    """Marks of models that are right so often, on patients who differ in how hard they are."""
    owner = np.repeat(np.arange(patients * len(labs)), cells)
    labels, ease = rng.permutation(len(owner)) % 3, rng.uniform(-0.15, 0.15, owner.max() + 1)[owner]
    at = np.array(list(labs))[owner // patients]
    return [Marks(owner, at, 1.0 * (rng.random(len(owner)) < chance + ease), labels) for chance in chances]


def by_sklearn(marks, lab):
    labels, right = marks.labels[marks.labs == lab], marks.right[marks.labs == lab]
    return balanced_accuracy_score(labels, np.where(right, labels, (labels + 1) % 3))


@given(st.integers(0, 10**6))
def test_scores_are_means_over_seeds_and_labs_and_gains_are_their_differences(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = zip(*(drawn(rng, (0.8, 0.6)) for _ in range(2)), strict=True)
    expected = [np.mean([by_sklearn(marks, lab) for marks in way for lab in "AB"]) for way in (ours, theirs)]
    score, gain, loss = paired(ours, BOTH), paired(ours, BOTH, theirs), paired(theirs, BOTH, ours)
    assert score["low"] < score["value"] == pytest.approx(expected[0]) and score["value"] < score["high"]
    assert gain["value"] == pytest.approx(expected[0] - expected[1])
    assert (gain["low"], gain["high"]) == pytest.approx((-loss["high"], -loss["low"]))


def test_intervals_hold_the_truth_about_19_times_in_20():
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        ours, theirs = drawn(rng, (0.8, 0.7))
        score, gain = paired([ours], BOTH), paired([ours], BOTH, [theirs])
        held.append([score["low"] < 0.8 < score["high"], gain["low"] < 0.1 < gain["high"]])
    assert np.mean(held, axis=0) == pytest.approx([0.96, 0.96], abs=0.035)


def test_two_images_of_a_rare_class_make_no_verdict():
    labels = np.repeat([0, 1], [100, 2])
    ours = Marks(np.arange(102), np.full(102, "A"), np.ones(102), labels)
    own = benefit_of({"federated": [ours], "alone": [replace(ours, right=1.0 - labels)]}, ["A"])["labs"]["A"]
    assert "no clear difference: +50.00" in own["verdict"]
    assert own["ways"]["federated"]["balanced_accuracy"]["low"] < 0.8


def test_verdicts_and_a_mean_that_leaves_out_a_lab_without_a_model():
    alone, federated = drawn(np.random.default_rng(0), (0.4, 0.8), "ABC")
    swapped = alone.labs == "B"
    alone.right[swapped], federated.right[swapped] = federated.right[swapped], alone.right[swapped]
    alone.right[alone.labs == "C"] = np.nan
    benefit = benefit_of({"federated": [federated], "alone": [alone], "personalised": [federated]}, list("ABCD"))
    told = "\n".join(lines(benefit))
    assert "For A, federating helped" in told and "For B, federating hurt" in told and "changed nothing" in told
    assert "C has too little data" in told and "D has too little data" in told
    assert benefit["mean"]["labs"] == ["A", "B"] and "mean over labs" in shown(benefit)["chart"]
    expected = np.mean([by_sklearn(federated, lab) for lab in "AB"])
    assert benefit["mean"]["ways"]["federated"]["balanced_accuracy"]["value"] == pytest.approx(expected)
