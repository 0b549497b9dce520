import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from fedsmear.heads.correction import MOST_IMAGES, UNLABELLED, Declined, fit_corrections, sample

WIDTH = 24


class Lab:
    """Gaussian classes, all moved from where the model learnt them, towards the last class."""

    def __init__(self, seed, classes, shift):
        self.rng, self.names = np.random.default_rng(seed), list("abcdef"[:classes])
        self.means = 3.5 * np.linalg.qr(self.rng.normal(size=(WIDTH, classes)))[0].T
        self.shift = shift * self.means[-1] + self.rng.normal(size=WIDTH) / 4

    def draw(self, counts):
        labels = np.repeat(np.arange(len(counts)), counts)
        features = self.means[labels] + self.shift + self.rng.normal(size=(len(labels), WIDTH))
        return features, log_softmax(features @ self.means.T / 4, axis=1), labels

    def fit(self, features, logits, labels=None):
        labels = np.full(len(features), UNLABELLED) if labels is None else labels
        return fit_corrections([features[:, None]], [logits], np.ones(1), labels, self.names)[0]

    def accuracies(self, correction):
        features, logits, labels = self.draw([300] * len(self.names))
        corrected = logits + features @ correction[:, :-1].T + correction[:, -1]
        return [(each.argmax(1) == labels).mean() for each in (logits, corrected)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("counts", "labelled"), [([60] * 4, False), ([110, 50, 20, 20], False), ([5] * 4, True)])
def test_a_shifted_lab_gains(seed, counts, labelled):
    lab = Lab(seed, 4, shift=0.7)
    features, logits, labels = lab.draw(counts)
    before, after = lab.accuracies(lab.fit(features, logits, labels if labelled else None))
    assert after > max(before + 0.05, 0.9)  # the best possible is 0.98


@pytest.mark.parametrize("seed", range(5))
def test_a_lab_that_does_not_differ_loses_nothing_much(seed):
    lab = Lab(seed, 3, shift=0)
    before, after = lab.accuracies(lab.fit(*lab.draw([60, 60, 60])[:2]))
    assert after > before - 0.01


@given(st.integers(0, 999), st.sampled_from([(300, 0), (290, 10), (300, 0, 0, 0)]), st.floats(0, 1))
def test_one_class_is_declined_however_the_model_divides_it(seed, counts, shift):
    lab = Lab(seed, len(counts), shift)
    with pytest.raises(Declined):
        lab.fit(*lab.draw(counts)[:2])


@pytest.mark.parametrize(
    ("counts", "labelled"), [((12, 12), False), ((40, 2), True), ((40, 40, 2, 0), True), ((4, 4, 4, 0), True)]
)
def test_too_few_are_declined(counts, labelled):
    lab = Lab(0, len(counts), 0)
    features, logits, labels = lab.draw(counts)
    with pytest.raises(Declined, match="3 labelled images"):
        lab.fit(features, logits, labels if labelled else None)


def test_an_image_alone_in_its_class_leaves_no_trace():
    lab = Lab(0, 4, 0)
    features, logits, labels = lab.draw([20, 20, 20, 1])
    correction = lab.fit(features, logits, labels)
    features[-1] = lab.rng.normal(size=WIDTH)
    assert correction[:3].all() and np.array_equal(correction, lab.fit(features, logits, labels))


def test_what_changes_between_views_of_an_image_gets_little_weight():
    lab = Lab(0, 3, 0)
    features, logits, labels = lab.draw([4, 4, 4])
    views = np.repeat(features[:, None], 4, axis=1)
    views[..., 0] += lab.rng.normal(size=(12, 4))
    with_views, without = (
        fit_corrections([each], [logits], np.ones(1), labels, lab.names)[0] for each in (views, views.mean(1)[:, None])
    )
    assert np.linalg.norm(with_views[:, 0]) < np.linalg.norm(without[:, 0]) / 10
    assert np.linalg.norm(with_views[:, 1:-1]) > np.linalg.norm(without[:, 1:-1]) / 2


def test_identical_features_give_a_finite_correction():
    labels = np.repeat([0, 1], 5)
    (correction,) = fit_corrections([np.ones((10, 2, 4))], [np.log(np.full((10, 2), 0.5))], np.ones(1), labels, "ab")
    assert correction == pytest.approx(0)


def test_a_sample_keeps_the_rare_class():
    labels = np.repeat([UNLABELLED, 0, 1], [5000, 5000, 7])
    assert np.unique(labels[sample(labels, 2)], return_counts=True)[1].tolist() == [MOST_IMAGES, MOST_IMAGES // 2, 7]
