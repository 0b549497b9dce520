"""Boosting whose rounds grow side by side, each on its own share of the inputs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import xgboost
from scipy.special import log_softmax

import fedsmear
from benchmarks.feature_labs import Table, federation_on, gates_for
from fedsmear.arrays import shapes_of
from fedsmear.configs.heads import KINDS
from fedsmear.errors import Refusal
from fedsmear.heads.forest import Forest, boosted_classes
from fedsmear.heads.xgboost_json import to_xgboost
from fedsmear.protocol.expense import expense
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.head_requests import Histograms
from tests.faults import FlakyGrid

WIDTH = 130  # which four rounds cannot share out evenly


def table(shares, rows=900):
    """Inputs that repeat each other, as a backbone's do. They are coarse, so that binning loses nothing."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), rows, p=shares)
    hidden = 2 * np.eye(4)[labels] + rng.normal(size=(rows, 4))
    features = np.round(hidden @ rng.normal(size=(4, WIDTH)) / 2 + rng.normal(size=(rows, WIDTH)) / 2).clip(-3, 3)
    return Table(features.astype(np.float32), labels, np.arange(rows), np.arange(rows) % 3 // 2, np.arange(rows) % 2)


def boost(data, folder, *words, depth=3):
    """The forest, the training and validation inputs, and the first lab's requests for histograms."""
    with federation_on(data, folder, "heads=[xgboost]", *words, grid=FlakyGrid) as federation:
        (forest,) = KINDS["xgboost"].fit(fitting := Fitting(federation, 0), [depth])
    asked = [own.request for lab, own, *_ in federation.grid.carried if lab == "lab 0" and own.step == "ask"]
    inputs = [fitting.scaler(data.part(split)[0]) for split in range(2)]
    return forest, inputs, [request for request in asked if isinstance(request, Histograms)]


@pytest.mark.parametrize("shares", [(0.8, 0.2), (0.3, 0.3, 0.4)])
def test_each_round_is_the_librarys_on_its_share_from_the_scores_of_the_rounds_before(shares, tmp_path):
    data, classes = table(shares), len(shares)
    forest, (inputs, unseen), asked = boost(data, tmp_path, "heads.rounds=6", "heads.patience=null", depth=2)
    assert [len(request.shares) for request in asked] == [4, 4, 2, 2]
    objective = {"objective": "multi:softprob", "num_class": classes} if classes > 2 else {"objective": "reg:logistic"}
    outputs, labels = boosted_classes(classes), data.part(0)[1]
    margins = np.tile(forest.base[outputs], (len(labels), 1))
    for request in asked[::2]:
        start = margins.copy()
        for share in request.shares:
            rows = xgboost.DMatrix(inputs[:, share], labels, base_margin=start, nthread=1)
            twin = xgboost.train(objective | {"max_depth": 2, "eta": 1, "nthread": 1}, rows, 1)
            margins += 0.2 * (twin.predict(rows, output_margin=True).reshape(start.shape) - start).clip(-2, 2)
    expected = log_softmax(margins if classes > 2 else margins * [0, 1], axis=1)
    assert forest.probabilities(inputs) == pytest.approx(np.exp(expected), abs=1e-4)

    booster = xgboost.Booster(model_file=bytearray(json.dumps(to_xgboost(forest, WIDTH)).encode()))
    assert booster.num_boosted_rounds() == 6
    assert booster.inplace_predict(unseen) == pytest.approx(
        forest.probabilities(unseen)[:, outputs].squeeze(), abs=1e-6
    )


def test_the_trees_do_not_depend_on_who_holds_which_row(tmp_path):
    data = table((0.5, 0.5))
    pooled, by_class = (
        boost(replace(data, labs=factor * data.labels), tmp_path / str(factor), "heads.rounds=7")[0]
        for factor in (0, 1)
    )
    assert len(pooled.roots) == 7 and len(pooled.left) > 50
    assert all(np.array_equal(part, getattr(by_class, name)) for name, part in vars(pooled).items())


@pytest.mark.parametrize(
    ("word", "width", "rounds"),
    [
        ("heads.rate=0.2", 512, 4),
        ("heads.rate=0.3", 512, 3),
        ("heads.rate=1.5", 512, 1),
        ("heads.rounds_at_once=50", 512, 5),
        ("heads.rounds=2", 512, 2),
        ("heads.rate=0.2", 64, 2),
        ("heads.bottleneck=256", 256, 1),
    ],
)
def test_how_many_rounds_grow_at_once(word, width, rounds):
    settings = fedsmear.settings(word).heads
    assert KINDS["xgboost"].rounds_at_once(settings, width) == rounds
    assert (f"{rounds} rounds grow at once" in KINDS["xgboost"].difference(settings, width)) == (rounds > 1)
    assert KINDS["adaboost"].rounds_at_once(settings, width) == 1


def test_a_lab_takes_only_the_plans_shares_and_expects_less_traffic(tmp_path):
    plan, _ = gates_for(table((0.5, 0.5), 30), tmp_path, "heads=[xgboost]")
    alone = plan.settings.heads.model_copy(update={"rounds_at_once": 1})
    by_round = plan.model_copy(update={"settings": plan.settings.model_copy(update={"heads": alone})})
    trees, first, second = vars(Forest.empty(np.zeros(2)).with_leaves(2, as_roots=True)), range(32), range(32, 64)

    def check(plan, *shares, **more):
        where = {"finished": 0, "nodes": [(0, 0), (1, 1)], "shares": [list(share) for share in shares], **more}
        Histograms(member=0, head="xgboost", shapes=shapes_of(trees), class_weights=(1, 1), **where).check(plan, trees)

    check(plan, first, second)
    for wrong in [(), (first,), (first, range(31, 63)), (first, range(32, 65)), (first, range(99, 131))]:
        with pytest.raises(Refusal, match="malformed"):
            check(plan, *wrong)
    for more in ({"columns": [[0], [0]]}, {"nodes": [(0, 0), (0, 0)]}):
        with pytest.raises(Refusal, match="malformed"):
            check(plan, first, second, **more)
    with pytest.raises(Refusal, match="malformed"):
        check(by_round, first, second)
    assert expense(plan).sent < expense(by_round).sent / 3
