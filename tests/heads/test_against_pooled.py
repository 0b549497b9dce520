"""Each head, fitted through the gates, against its pooled twin."""

import json
from dataclasses import replace

import numpy as np
import pytest
import xgboost
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight

from benchmarks.feature_labs import Table, federation_on
from fedsmear.heads.forest import Forest, boosted_classes
from fedsmear.heads.xgboost_json import from_xgboost, to_xgboost
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.coordinator.heads.stage import search
from tests.faults import FlakyGrid


def table(classes, rows=1500, coarse=False):
    """Coarse features have fewer values than there are bins, so binning loses nothing."""
    features, labels = make_classification(
        rows,
        12,
        n_informative=6,
        n_classes=classes,
        n_clusters_per_class=1,
        weights=[0.2] * (classes - 1),
        random_state=classes,
    )
    features = (np.round(features.clip(-3, 3)) if coarse else features).astype(np.float32)
    splits = np.array([0, 0, 0, 1, 2])[np.arange(rows) % 5]
    return Table(features, labels, np.arange(rows) // 2, splits, (labels + (np.arange(rows) % 7 == 0)) % 3)


def fitted(data, folder, kind, *words):
    with federation_on(data, folder, *words) as federation:
        fitting = Fitting(federation, 0)
        return search(fitting, kind)[0], [
            (fitting.scaler(data.part(split)[0]), data.part(split)[1]) for split in range(3)
        ]


@pytest.mark.parametrize(("classes", "balance"), [(2, False), (2, True), (4, False)])
def test_xgboost_grows_the_trees_that_the_library_does(classes, balance, tmp_path):
    words = (
        "heads.grid.xgboost=3",
        "heads.rounds=6",
        "heads.patience=null",
        "heads.bins=256",
        f"train.balance={balance}",
    )
    forest, ((inputs, labels), _, (unseen, _)) = fitted(table(classes, coarse=True), tmp_path, "xgboost", *words)
    twin = xgboost.XGBClassifier(n_estimators=6, max_depth=3, learning_rate=0.2, n_jobs=1)
    twin.fit(inputs, labels, sample_weight=compute_sample_weight("balanced", labels) if balance else None)
    assert forest.probabilities(inputs) == pytest.approx(twin.predict_proba(inputs), abs=1e-4)

    saved = to_xgboost(forest, inputs.shape[1])
    booster = xgboost.Booster(model_file=bytearray(json.dumps(saved).encode()))
    theirs, ours = booster.predict(xgboost.DMatrix(unseen)), forest.probabilities(unseen)
    assert theirs == pytest.approx(ours[:, 1] if classes == 2 else ours, abs=1e-6)
    assert from_xgboost(saved).probabilities(unseen) == pytest.approx(ours, abs=1e-6)
    gains = twin.get_booster().get_score(importance_type="total_gain")
    assert booster.get_score(importance_type="total_gain") == pytest.approx(gains, rel=1e-2)


@pytest.mark.parametrize("words", [(), ("heads.bottleneck=5",)])
def test_the_trees_do_not_depend_on_who_holds_which_row(words, tmp_path):
    data, words = table(3, 600), ("heads.rounds=4", "heads.grid.xgboost=3", *words)
    pooled = fitted(replace(data, labs=0 * data.labs), tmp_path / "one", "xgboost", *words)[0]
    by_class = fitted(
        replace(data, labs=data.labels), tmp_path / "skewed", "xgboost", *words, "privacy.secure_sums=true"
    )
    assert len(pooled.left) > 60
    for name, part in vars(pooled).items():
        assert np.array_equal(part, getattr(by_class[0], name))


def test_boosting_keeps_the_round_with_the_lowest_validation_loss(tmp_path):
    words = ("heads.grid.xgboost=5", "heads.rate=1", "heads.patience=3", "heads.bins=256")
    data = table(2, coarse=True)
    forest, (training, validation, _) = fitted(data, tmp_path, "xgboost", *words)
    twin = xgboost.XGBClassifier(max_depth=5, learning_rate=1, early_stopping_rounds=3, n_jobs=1)
    twin.fit(*training, eval_set=[validation], verbose=False)
    assert len(forest.roots) == twin.best_iteration + 1 < 30


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("kind", "value", "twin"),
    [
        ("decision_tree", 3, DecisionTreeClassifier(max_depth=3, min_samples_leaf=5, random_state=0)),
        ("adaboost", 1, AdaBoostClassifier(DecisionTreeClassifier(max_depth=1, min_samples_leaf=5), n_estimators=8)),
        (
            "gradient_boosting",
            2,
            GradientBoostingClassifier(n_estimators=8, max_depth=2, learning_rate=0.2, min_samples_leaf=5),
        ),
        ("logistic_regression", 0.1, LogisticRegression(C=0.1, tol=1e-8)),
        ("naive_bayes", 1e-9, GaussianNB()),
    ],
)
def test_exact_heads_decide_as_scikit_learn_does(kind, value, twin, classes, tmp_path):
    words = (f"heads.grid.{kind}={value}", "heads.rounds=8", "heads.patience=null", "heads.bins=256")
    model, ((inputs, labels), *_) = fitted(table(classes, coarse=True), tmp_path, kind, *words)
    if kind == "logistic_regression" and classes == 2:
        twin = LogisticRegression(C=0.2, tol=1e-8)  # ours has a row of weights for each class, which halves the penalty
    ours, theirs = model.probabilities(inputs), twin.fit(inputs, labels).predict_proba(inputs)
    assert (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean() > 0.995
    if kind == "naive_bayes":
        theirs = softmax(twin.predict_log_proba(inputs) / np.sqrt(inputs.shape[1]), axis=1)
    if kind != "adaboost":
        assert ours == pytest.approx(theirs, abs=5e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "value", "twin"),
    [
        ("random_forest", 8, RandomForestClassifier(30, max_depth=8, min_samples_leaf=5, random_state=0)),
        ("mlp", 1, MLPClassifier(activation="tanh", solver="lbfgs", alpha=1, random_state=0)),
        ("svm", 10, SVC(C=10)),
        ("knn", 3, KNeighborsClassifier(15)),
    ],
)
def test_approximate_heads_mostly_decide_as_their_twins_do(kind, value, twin, tmp_path):
    words = (f"heads.grid.{kind}={value}", "heads.forest_size=30", "heads.steps=40")
    model, (training, _, (unseen, _)) = fitted(table(3), tmp_path, kind, *words)
    agreeing = (model.probabilities(unseen).argmax(axis=1) == twin.fit(*training).predict(unseen)).mean()
    assert agreeing > (0.8 if kind == "knn" else 0.92)  # prototypes are coarse in so few dimensions


def test_inputs_are_standardised_and_projected_as_pooled_ones_would_be(tmp_path):
    data = table(2)
    standard = StandardScaler().fit_transform(data.part(0)[0])
    assert fitted(data, tmp_path / "all", "naive_bayes")[1][0][0] == pytest.approx(standard, abs=1e-4)
    projected, theirs = (
        fitted(data, tmp_path / "few", "naive_bayes", "heads.bottleneck=3")[1][0][0],
        PCA(3).fit_transform(standard),
    )
    assert np.abs(projected) == pytest.approx(np.abs(theirs) / np.sqrt(theirs.var(axis=0).mean()), abs=0.01)


def test_no_prototype_is_summed_over_few_patients(tmp_path):
    data = table(3, 900)
    patients = np.where(data.labels == 0, np.arange(900) % 4, 4 + np.arange(900) // 10)  # class 0 has only four
    data = replace(data, patients=patients, labs=patients % 3)
    with federation_on(data, tmp_path, grid=FlakyGrid) as federation:
        model = search(Fitting(federation, 0), "knn")[0]
    sums = [
        arrays
        for _, instruction, _, arrays in federation.grid.carried
        if instruction.step == "ask" and instruction.request.kind == "cell_sums"
    ]
    assert len(sums) == 3 and sum(arrays["patients"] for arrays in sums).min() >= 5
    assert len(model.centres) > 20 and not model.votes[:, 0].any()


@pytest.mark.parametrize("base", [[0.3, -1], [0.3, -1, 2]])
@pytest.mark.parametrize("rounds", [0, 1])
def test_the_base_score_is_neutral_and_a_stored_list_is_still_read(base, rounds):
    forest = Forest.empty(np.array(base)).with_leaves(rounds * len(boosted_classes(len(base))), as_roots=True)
    saved, rows = to_xgboost(forest, 1), np.zeros((1, 1), np.float32)
    facts, expected = saved["learner"]["learner_model_param"], softmax(base)
    assert facts["base_score"] in ("0", "0.5")  # XGBoost before 3.1 misreads lists and long numbers
    theirs = xgboost.Booster(model_file=bytearray(json.dumps(saved).encode())).inplace_predict(rows)
    assert theirs.ravel()[-1] == pytest.approx(expected[-1], abs=1e-6)
    assert from_xgboost(saved).probabilities(rows)[0] == pytest.approx(expected, abs=1e-6)
    facts["base_score"] = str(base if len(base) > 2 else [float(expected[1])])
    saved["learner"]["gradient_booster"]["model"]["trees"] = []
    assert from_xgboost(saved).probabilities(rows)[0] == pytest.approx(expected, abs=1e-6)
