import re

import numpy as np
import pytest
from scipy.stats import binomtest

from fedsmear.report.charts import as_shares, svg
from fedsmear.report.metrics import BALANCED, own_sums, summarise
from fedsmear.report.noised import summarise_noised
from fedsmear.report.page import TEMPLATES
from fedsmear.report.publish import upgraded
from fedsmear.report.tally import count_images
from fedsmear.report.task_report import REPORTS
from fedsmear.report.wording import HEADLINE, best_guess, figure, meaning_of, mostly_noise, score_lines, worst_lab


def labs_with(*accuracies):
    return {
        f"lab {number}": {"images": 10, "models": {"fused": {"balanced_accuracy": {"value": value}}}}
        for number, value in enumerate(accuracies, 1)
    }


def test_no_lab_is_called_the_worst_where_all_tie():
    assert worst_lab(labs_with(0.9, 0.8, 0.9)) == "The worst lab is lab 2, with a balanced accuracy of 80.0%."
    assert worst_lab(labs_with(1, 1)) == "There is no worst lab: each has a balanced accuracy of 100.0%."


def test_a_lab_with_one_class_is_named_and_not_ranked():
    told = worst_lab(labs_with(None, 0.5, 0.9))
    assert "worst lab is lab 2, with a balanced accuracy of 50.0%" in told and "leaves out lab 1" in told
    assert "not known" in worst_lab(labs_with(None, None))


def scored(infected, found, healthy=300, positive=0):
    """A model that clears every healthy image."""
    images = np.arange(infected + healthy)
    probabilities = np.where((images < found)[:, None], [0.9, 0.1], [0.1, 0.9])[:, None]
    counts = count_images(probabilities, [None], (images >= infected).astype(int), images % 12, positive)
    return summarise(own_sums(counts, positive), ["fused"], ["infected", "healthy"], positive)


def page_of(summary):
    facts = {"classes": ["infected", "healthy"], "positive": "infected", "privacy": {"statement": ""}}
    facts["report"] = REPORTS["classify"]
    page = TEMPLATES.get_template("scores.html").render(facts, groups={"A": summary}, about="", with_patients=True)
    return page, re.search(r'class="lead">(.*?)</p>', page, re.S)[1]


def test_a_model_that_never_says_infected_is_headed_by_its_miss():
    summary = scored(infected=3, found=0)
    assert "balanced accuracy of 50.0% (sensitivity 0.0%, specificity 100.0%)" in page_of(summary)[1]
    assert score_lines(summary["models"]["fused"], HEADLINE)[0].split()[:3] == ["Balanced", "accuracy", "50.0%"]


def test_a_test_without_positives_is_not_perfect():
    summary = scored(infected=0, found=0)
    page, lead = page_of(summary)
    assert "sensitivity cannot be measured" in page and "100" not in lead
    lines = score_lines(summary["models"]["fused"], HEADLINE)
    assert [line.split()[0] for line in lines if "100" in line] == ["Specificity"]
    assert scored(infected=0, found=0, positive=None)["models"]["fused"]["sensitivity"]["value"] is None


def test_three_found_of_three_is_no_certainty():
    low = scored(infected=3, found=3)["models"]["fused"][BALANCED]["low"]
    assert low == pytest.approx((1 + binomtest(3, 3).proportion_ci(method="wilson").low) / 2, abs=1e-3)


def test_results_of_earlier_releases_get_a_headline():
    tables = (np.array([[[90.0, 10], [0, 900]]]), np.ones((1, 1, 2, 16)))
    for summary in (scored(10, 9), summarise_noised(tables, (np.array(20.0),) * 2, ["fused"], 0)):
        del summary["models"]["fused"][BALANCED]
        score = upgraded({"overall": summary})["overall"]["models"]["fused"][BALANCED]
        assert score["value"] == pytest.approx(0.95)
    assert mostly_noise(score)


def test_rounding_keeps_a_few_apart_from_none_and_most_from_all():
    shown = [figure(value) for value in (0, 0.0004, 0.001, 0.9682, 0.9996, 1)]
    assert shown == ["0.0%", "<0.1%", "0.1%", "96.8%", ">99.9%", "100.0%"]
    assert [figure(value, "mcc") for value in (-1e-5, 0.9999, 1)] == ["0.000", ">0.999", "1.000"]


@pytest.mark.parametrize("shares", [(1, 1), (0, 0), (0, 1), (0.9991, 0.9993)])
def test_an_axis_of_shares_ends_at_all_and_none(shares):
    def draw(axes, _):
        axes[0].plot(shares, label="line")
        as_shares(axes[0].yaxis)

    labels = [float(text) for text in re.findall(r">([^<>]+)%</text>", svg(1, draw, None))]
    assert len(set(labels)) == len(labels) > 1 and min(labels) >= 0 and max(labels) <= 100


def test_epsilon_is_told_as_the_odds_of_a_guess():
    assert best_guess(np.log(3), 0) == pytest.approx(0.75)  # randomised response with two coins
    assert "at most 99.97%" in meaning_of(8, 1e-5, "patient")
    assert "promises little" in meaning_of(50, 1e-5, "patient")
