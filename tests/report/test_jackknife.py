import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from sklearn import metrics

from benchmarks.coverage import classifier, coverage, true_scores
from fedsmear.fusion.histograms import bin_of
from fedsmear.report.jackknife import SPREAD_BINS, estimate, released, tally
from fedsmear.report.metrics import SPREAD, own_sums, spread, summarise
from fedsmear.report.tally import FINE_BINS, count_images
from tests.helpers import noisy_models
from tests.report.test_metrics import summed_over_labs


def by_scikit_learn(scores, labels, positive):
    """In the order of TITLES."""
    decided, binned = scores.argmax(axis=1), bin_of(scores, SPREAD_BINS).T
    scored = range(scores.shape[1]) if positive is None else [positive]
    by_class = [
        [
            metrics.recall_score(labels == index, decided == index),
            metrics.recall_score(labels != index, decided != index),
            metrics.precision_score(labels == index, decided == index),
            metrics.f1_score(labels == index, decided == index),
            metrics.roc_auc_score(labels == index, binned[index]),
            metrics.average_precision_score(labels == index, binned[index]),
        ]
        for index in scored
    ]
    gaps = np.bincount((scores.max(axis=1) * 15).astype(int), (decided == labels) - scores.max(axis=1))
    agreement = metrics.cohen_kappa_score(labels, decided), metrics.matthews_corrcoef(labels, decided)
    return [np.mean(decided == labels), *np.mean(by_class, axis=0), *agreement, np.abs(gaps).sum() / len(labels)]


@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (3, None)])
def test_summed_squares_are_a_brute_force_jackknife(classes, positive):
    probabilities, labels = noisy_models(1, 300, 2, classes)
    patients = np.append(np.random.default_rng(0).geometric(0.4, 290), 100 + np.arange(10))  # ten have one image
    kept = [patients >= 0, *(patients != patient for patient in np.unique(patients))]
    scores = np.array([[by_scikit_learn(probabilities[own, m], labels[own], positive) for m in (0, 1)] for own in kept])
    influences, sums = scores[1:] - scores[0], summed_over_labs(probabilities, labels, patients, positive, rival=0)
    assert sums["variances"] == pytest.approx((influences**2).sum(axis=0))
    assert sums["gain_variance"] == pytest.approx(((influences[:, 1, 0] - influences[:, 0, 0]) ** 2).sum())


def test_fifty_thousand_single_images_have_the_binomial_variance():
    probabilities, labels = noisy_models(0, 50_000, 1)
    sums = own_sums(count_images(probabilities, [None], labels, np.arange(50_000), 1, FINE_BINS), 1)
    right = np.mean(probabilities[:, 0].argmax(axis=1) == labels)
    assert sums["variances"][0, 0] == pytest.approx(right * (1 - right) * 50_000 / 49_999**2)
    ours = summarise(sums, ["m"], "ab", 1)["models"]["m"]["roc_auc"]["value"]
    assert ours == pytest.approx(metrics.roc_auc_score(labels, probabilities[:, 0, 1]), abs=1e-5)


def test_intervals_against_closed_forms():
    reach = stats.t.ppf(0.975, 7) * 0.1 * np.array([-1, 1])

    def ends(*arguments, **options):
        return list(estimate(*arguments, **options).values())[1:]

    odds = 9 * np.exp(reach / 0.09)
    assert ends(0.9, 0.01, 8) == pytest.approx(odds / (1 + odds))
    assert ends(0.9, 0.01, 8, lowest=-1) == pytest.approx(np.tanh(np.arctanh(0.9) + reach / (1 - 0.81)))
    assert ends(0.9, 0.01, 8, linear=True) == pytest.approx([0.9 + reach[0], 1])
    assert ends(1.0, 0, 8) == [1, 1]
    assert ends(0.9, 0.01, 2) == ends(0.9, np.nan, 8) == ends(0.9, -1, 8) == [None, None]


def test_intervals_cover_the_truth_with_few_uneven_patients():
    found = coverage(classifier, true_scores(classifier, 3000), patients=12, studies=300)
    assert all(0.89 < share < 0.99 for share in found.values()), found


@pytest.mark.filterwarnings("error")
@given(st.data())
def test_made_up_totals_get_bounded_answers_of_few_digits(data):
    probabilities, labels = noisy_models(0, 60, 1)
    counts = count_images(probabilities, [None], labels, np.arange(60) % 6, 1)
    numbers = st.floats() | st.floats(0, 40)
    totals = {name: data.draw(arrays(float, own.shape, elements=numbers)) for name, own in tally(counts, 6).items()}
    variances = released(lambda totals: spread(counts, totals, 1), counts, totals)["variances"]
    assert variances.shape == (1, SPREAD) and ((variances >= 0) & (variances <= 1)).all()
    assert not (np.frexp(variances)[0] * 64 % 1).any()
