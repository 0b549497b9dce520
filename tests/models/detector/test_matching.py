import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta
from torchvision.ops import box_iou, nms

from benchmarks.coco import coco_scores
from fedsmear.configs.detect import DetectSettings
from fedsmear.errors import UserError
from fedsmear.fusion.boxes import joined, overlaps, surviving, weighted
from fedsmear.models.detector.combination import Combination
from fedsmear.models.detector.matching import BINS, ROWS, add_matches, best_thresholds, decided_counts
from fedsmear.models.detector.roles import roles_of
from fedsmear.report.detection import BOX_TITLES, match_spread, summarise_matches
from fedsmear.report.jackknife import tally
from fedsmear.report.match_tally import count_fields
from fedsmear.slide.counting import Film, count_field
from fedsmear.slide.verdict import Count
from fedsmear.tasks.detection.requests import MatchTally
from tests.report.test_metrics import added

THIN = roles_of(["RBC", "Infected", "WBC"], DetectSettings())
BEST = Combination(method="best", thresholds=(0.5, 0.5, 0.5))


def fields(seed, count=8, cells=150):
    """Crowded labels, and guesses that are shifted, doubled, missing or of the wrong class."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        starts = rng.uniform(0, 400, (rng.integers(cells), 2))
        truth = np.column_stack([starts, starts + rng.uniform(25, 45, starts.shape), rng.integers(2, size=len(starts))])
        guess = truth[rng.integers(len(truth), size=2 * len(truth))] if len(truth) else truth
        error = rng.normal(0, 1, (len(guess), 4)) * rng.uniform(0, 6, (len(guess), 1))
        classes = np.where(rng.random(len(guess)) < 0.1, rng.integers(3, size=len(guess)), guess[:, 4])
        scores = 1 / (1 + np.exp(np.abs(error).mean(axis=1) - 2 + rng.normal(size=len(guess))))
        yield np.column_stack([guess[:, :4] + error, classes, scores]), truth


def counted(pairs):
    found, truths = [{"best": found} for found, _ in pairs], [truth for _, truth in pairs]
    return count_fields(found, truths, np.arange(len(pairs)), [BEST], THIN)


def summed(pairs, labs):
    each = [counted(pairs[lab::labs]) for lab in range(labs)]
    totals = added(tally(own, len(own["fields"])) for own in each)
    return summarise_matches(totals | added(match_spread(own, totals) for own in each), ["m"], "abc")["models"]["m"]


@pytest.mark.parametrize("seed", range(4))
def test_summed_map_is_pycocotools(seed):
    pairs = list(fields(seed))
    ours = summed(pairs, labs=3)
    theirs = coco_scores(*zip(*pairs, strict=True), classes=3)
    assert (ours["map50"]["value"], ours["map"]["value"]) == pytest.approx(theirs, abs=0.002)
    assert 0.1 < theirs[1] < theirs[0] < 0.95 and ours["map50"]["low"] < ours["map50"]["value"] < ours["map50"]["high"]
    assert ours["recall"]["value"] == summed(pairs, labs=1)["recall"]["value"]


def test_summed_squares_are_a_brute_force_jackknife():
    pairs = list(fields(0, count=10))
    whole, *rests = (summed(pairs[:out] + pairs[out + 1 :], labs=1) for out in (10, *range(10)))
    counts = counted(pairs)
    variances = match_spread(counts, tally(counts, 10))["variances"][0, 0]
    for name, ours in zip(BOX_TITLES, variances, strict=True):
        values = np.array([own[name]["value"] for own in (whole, *rests)])
        values = values / (1 + values) if name == "count_error" else values
        assert ours == pytest.approx(((values[1:] - values[0]) ** 2).sum(), rel=0.25 if "map" in name else 1e-9)
        assert whole[name]["low"] < whole[name]["value"] < whole[name]["high"]


def test_the_interval_of_ap_allows_for_the_steps_of_recall():
    totals = tally(counted(list(fields(0))), 10**6)

    def width(variance):
        scores = summarise_matches(totals | {"variances": np.full((1, 4, 5), variance)}, ["m"], "abc")["models"]["m"]
        return scores["per_class"]["a"]["map50"]["high"] - scores["per_class"]["a"]["map50"]["low"]

    rng = np.random.default_rng(0)
    for deviation in (0, 0.001, 0.005):
        recall = rng.random(10**5)
        moved = np.floor(100 * (recall + rng.normal(0, deviation, 10**5))) - np.floor(100 * recall)
        assert width(deviation**2) == pytest.approx(2 * 1.96 * moved.std() / 101, rel=0.1)


def test_a_lab_without_test_fields_adds_nothing():
    pairs = list(fields(0, count=3))
    assert summed(pairs, labs=4) == summed(pairs, labs=3)


def test_the_test_round_takes_one_model_for_each_method():
    assert MatchTally(models=(BEST,) * 5).spread(own_totals=True).question() == "test"
    with pytest.raises(ValueError, match="at most 5"):
        MatchTally(models=(BEST,) * 6)


def test_precision_recall_and_count_error_by_hand():
    truth = np.array([[0, 0, 10, 10, 0], [20, 0, 30, 10, 0], [40, 0, 50, 10, 0], [60, 0, 70, 10, 0.0]])
    found = np.array([[0, 0, 10, 11, 0, 0.9], [20, 0, 30, 10, 0, 0.4], [80, 0, 90, 10, 0, 0.8]])
    scores = summed([(found, truth), (found[:1], truth[:0])], labs=2)["per_class"]["a"]
    assert [scores[name]["value"] for name in ("precision", "recall", "count_error")] == [1 / 3, 1 / 4, 3 / 4]


def voc_counts(found, truth, difficult):
    """Hits and false calls, as the development kit's VOCevaldet counts them."""
    hits, false, taken = 0, 0, set()
    for box in found[np.argsort(-found[:, 5])]:
        figures = box_iou(torch.tensor(box[None, :4]), torch.tensor(truth[:, :4]))[0].numpy() * (truth[:, 4] == box[4])
        nearest = figures.argmax()
        if figures[nearest] >= 0.5 and difficult[nearest]:
            continue
        right = figures[nearest] >= 0.5 and nearest not in taken
        hits, false, taken = hits + right, false + (not right), taken | {nearest} if right else taken
    return hits, false


@pytest.mark.parametrize("seed", range(3))
def test_difficult_boxes_are_neither_hits_nor_misses(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([[60 * place, 0, 60 * place + 40, 40, place % 2] for place in range(40)], float)
    found = np.column_stack([truth[rng.integers(40, size=90)], rng.uniform(0.5, 1, 90)])
    found[:, :4] += rng.normal(0, 5, (90, 4))
    found[:9, 4] = 1 - found[:9, 4]
    difficult = rng.random(40) < 0.3
    marked = np.column_stack([truth[:, :4], np.where(difficult, -1 - truth[:, 4], truth[:, 4])])
    hits, false = voc_counts(found, truth, difficult)
    assert decided_counts(found, marked, 3).sum(axis=0)[:2].tolist() == [hits, hits + false]
    totals = tally(counted([(found, marked)]), 1)
    assert totals["matches"].sum(axis=(0, 1, 3))[:2].tolist() == [hits + false, hits]
    assert totals["boxes"].sum() == (~difficult).sum()


def test_the_threshold_parts_right_boxes_from_wrong_ones():
    truth = np.array([[20 * place, 0, 20 * place + 10, 10, 0.0] for place in range(10)])
    found = np.vstack([np.c_[truth, np.linspace(0.7, 0.9, 10)], np.c_[truth + np.array([0, 50, 0, 50, 0]), [0.6] * 10]])
    histogram = np.zeros((2, ROWS, BINS), int)
    add_matches(histogram, found, truth)
    chosen, unseen = best_thresholds(histogram, np.array([10, 0]))
    assert 0.6 < chosen < 0.7 and unseen == 0.25


@given(st.integers(0, 1000))
def test_thresholds_for_counting_keep_the_count_and_a_parasites_precision(seed):
    pairs, histogram = list(fields(seed, count=3)), np.zeros((3, ROWS, BINS), int)
    for found, truth in pairs:
        add_matches(histogram, found, truth)
    boxes = np.bincount(np.concatenate([truth[:, 4] for _, truth in pairs]).astype(int), minlength=3)
    counting, usual = best_thresholds(histogram, boxes, THIN), best_thresholds(histogram, boxes)
    passed = [(found[found[:, 5] >= np.take(counting, found[:, 4].astype(int))], truth) for found, truth in pairs]
    (_, red, _), (right, parasites, _), _ = sum(decided_counts(*pair, 3) for pair in passed)
    assert boxes[0] < 20 or abs(red - boxes[0]) <= 4
    assert counting[1] == usual[1] or (counting[1] < usual[1] and right >= 0.8 * parasites)


def test_both_ensembles_by_hand():
    first = np.array([[0, 0, 10, 10, 0, 0.9], [50, 50, 60, 60, 0, 0.5]])
    second = np.array([[1, 1, 11, 11, 0, 0.6], [0, 0, 10, 10, 1, 0.4]])
    assert joined(first, second).tolist() == [*first.tolist(), second[1].tolist()]
    shift = 0.25 * 0.6 / (0.75 * 0.9 + 0.25 * 0.6)
    expected = [[shift, shift, 10 + shift, 10 + shift, 0, 0.825], [50, 50, 60, 60, 0, 0.375], [0, 0, 10, 10, 1, 0.1]]
    assert weighted(first, second, 0.75) == pytest.approx(np.array(expected))


@given(st.integers(0, 1000), st.floats(0.01, 0.99))
def test_box_fusion_keeps_the_weighted_score_and_is_symmetric(seed, weight):
    first, second = (joined(found, found) for found, _ in fields(seed, count=2, cells=40))
    fused, mirrored = weighted(first, second, weight), weighted(second, first, 1 - weight)
    assert fused[:, 5].sum() == pytest.approx(weight * first[:, 5].sum() + (1 - weight) * second[:, 5].sum())
    assert np.sort(fused, axis=0) == pytest.approx(np.sort(mirrored, axis=0))


def test_a_cell_is_counted_once():
    boxes = np.array([[0, 0, 40, 40, 0, 0.9], [1, 0, 40, 40, 1, 0.6], [50, 0, 90, 40, 0, 0.9], [60, 9, 70, 19, 1, 0.7]])
    decided = BEST.decided(np.vstack([boxes, [100, 0, 140, 40, 0, 0.8]]), THIN)
    assert len(decided) == 4 and count_field(decided, THIN) == Count(called=2, against=1, images=1)


def test_parasitaemia_against_closed_forms():
    low, high = beta.ppf(0.025, 7, 194), beta.ppf(0.975, 8, 193)
    assert Film.of_fields(THIN).as_counted(Count(7, 193)) == pytest.approx((3.5, 100 * low, 100 * high), abs=1e-3)
    assert Film.of_fields(THIN).as_counted(Count(0, 100)) == pytest.approx((0, 0, 100 * (1 - 0.025**0.01)), abs=1e-3)
    thick = roles_of(["plasmodium", "white blood cells"], DetectSettings())
    odds = [8000 * share / (1 - share) for share in (0.035, low, high)]
    assert Film.of_fields(thick).as_counted(Count(7, 193)) == pytest.approx(odds, abs=1e-3)
    assert (
        Film.of_fields(thick).as_counted(Count(7, 0))
        == Film.of_fields(THIN).as_counted(Count(0, 0))
        == (None, None, None)
    )


def test_roles_can_be_named():
    roles = roles_of(["Pf", "uninfected", "ring"], DetectSettings(parasites="pf"))
    assert (roles.parasites, roles.red_cells, roles.white_cells) == ((0,), (1,), ())
    assert roles_of(["P. vivax ring", "ring stage", "non-infected", "Platelets"], DetectSettings()).parasites == (0, 1)
    assert roles_of(["merozoite", "ring", "RBC"], DetectSettings()).parasites == ()
    with pytest.raises(UserError, match="different classes"):
        roles_of(["a"], DetectSettings(parasites="b"))


@pytest.mark.parametrize("count", [0, 1, 40, 700])
@pytest.mark.parametrize("overlap", [0.3, 0.5])
def test_suppression_and_overlaps_are_torchvisions_even_with_ties_and_empty_boxes(count, overlap):
    rng = np.random.default_rng(count)
    starts = rng.integers(30, size=(count, 2))
    boxes = np.column_stack([starts, starts + rng.integers(12, size=(count, 2)), np.zeros(count), np.arange(count)])
    corners, ranks = torch.tensor(boxes[:, :4]), rng.random(count).round(1)
    assert surviving(boxes, ranks, overlap)[:, 5].tolist() == nms(corners, torch.tensor(ranks), overlap).tolist()
    table, expected = np.zeros((count, count)), box_iou(corners, corners).numpy()
    ones, others, table[ones, others] = overlaps(boxes, boxes, overlap)
    assert np.array_equal(table, np.where(expected >= overlap, expected, 0))
