"""Federated heads against their pooled twins, on the same features, across five labs with label skew.

usage: heads.py CELLS FIELDS OUT [frozen|tuned|speed]... [HEAD]...
"""

import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from common import Targets, simulate
from feature_labs import Table, federation_on
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import fedsmear
from fedsmear.configs.heads import KINDS, HeadSettings, all_kinds
from fedsmear.data.cache import PixelCache
from fedsmear.heads.forest import boosted_classes
from fedsmear.machine import usable_cores
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.pretrained import starting_network
from fedsmear.simulation.allocation import allocate
from fedsmear.simulation.dataset import FederatedDataset, index_dataset
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.coordinator.heads.stage import search

SKEW = ("labs=5", "partition=label")
PARTS = ["frozen", "tuned", "speed"]
OURS = HeadSettings()
MARGINS = {"xgboost": 0.3, "svm": 2, "knn": 2}  # points; 1 for the others
MOST_TRAFFIC = {2: (67, 35), 4: (134, 136), 6: (200, 364)}  # sums and MB by depth: a third of release 0.7.0's


def tables(cache: Path, words: tuple[str, ...], run: Path | None = None, folds: int = 0) -> list[Table]:
    """The features of a run's backbone, or of the pretrained one, with one split or each of several folds."""
    if not cache.exists():
        settings = fedsmear.settings(*words)
        found = index_dataset(settings)
        with closing(PixelCache(settings.image.size)) as pixels:
            dataset, classes = FederatedDataset(settings, found, pixels), found.spec.classes
            if run:
                network = Bundle.load(run / "model", choose_device("cpu")).model.backbones[0].network
            else:
                network = starting_network(settings.backbones[0], settings, len(classes))
            features = dataset.images.map(network.embed, network.features)
        each = [settings.model_copy(update={"folds": folds, "fold": fold + 1}) for fold in range(folds)] or [settings]
        places = [allocate(one, dataset.inventory, classes) for one in each]
        places = np.array([[place.splits, place.labs] for place in places])
        np.savez(
            cache, features=features, labels=dataset.images.labels, patients=dataset.images.patients, places=places
        )
    with np.load(cache) as kept:
        return [Table(kept["features"], kept["labels"], kept["patients"], *place) for place in kept["places"]]


def pooled_xgboost(depth: float, **changes: Any) -> xgboost.XGBClassifier:
    same = {"n_estimators": OURS.rounds, "learning_rate": OURS.rate, "early_stopping_rounds": OURS.patience}
    return xgboost.XGBClassifier(max_depth=int(depth), max_bin=OURS.bins, n_jobs=usable_cores(), **same | changes)


def twin(kind: str, value: float, rounds: int, training: tuple, validation: tuple) -> Any:
    """With the setting that federated validation chose. True kNN chooses its own k."""
    tree = {"max_depth": int(value), "min_samples_leaf": OURS.min_leaf, "random_state": 0}
    if kind == "xgboost":
        return pooled_xgboost(value).fit(*training, eval_set=[validation], verbose=False)
    if kind == "knn":
        each = [KNeighborsClassifier(k, weights="distance").fit(*training) for k in (1, 3, 7, 15, 31)]
        return max(each, key=lambda model: model.score(*validation))
    return {
        "decision_tree": DecisionTreeClassifier(**tree),
        "random_forest": RandomForestClassifier(OURS.forest_size, **tree),
        "gradient_boosting": GradientBoostingClassifier(n_estimators=rounds, learning_rate=OURS.rate, **tree),
        "adaboost": AdaBoostClassifier(DecisionTreeClassifier(**tree), n_estimators=OURS.rounds),
        "logistic_regression": LogisticRegression(C=value, max_iter=1000),
        "mlp": MLPClassifier(activation="tanh", solver="lbfgs", alpha=1 / value, random_state=0),
        "naive_bayes": GaussianNB(var_smoothing=value),
        "svm": SVC(C=value),
    }[kind].fit(*training)


def flower_bagging(table: Table, depth: float) -> np.ndarray:
    """Flower's FedXgbBagging: each lab adds one round to the shared model. Its best round on validation is kept."""
    from flwr.serverapp.strategy.strategy_utils import aggregate_bagging

    classes = table.labels.max() + 1
    options = {"max_depth": int(depth), "eta": OURS.rate, "max_bin": OURS.bins, "nthread": usable_cores()}
    options |= (
        {"objective": "multi:softprob", "num_class": classes} if classes > 2 else {"objective": "binary:logistic"}
    )
    own = [(table.labs == lab) & (table.splits == 0) for lab in np.unique(table.labs)]
    labs = [xgboost.DMatrix(table.features[rows], table.labels[rows]) for rows in own]
    shared, rounds = b"", []
    for _ in range(OURS.rounds // len(labs)):
        start = xgboost.Booster(model_file=bytearray(shared)) if shared else None
        for lab in labs:
            local = xgboost.train(options | {"base_score": 0.5}, lab, 1, xgb_model=start)
            shared = aggregate_bagging(shared, bytes(local[local.num_boosted_rounds() - 1 :].save_raw("json")))
        scores = xgboost.Booster(model_file=bytearray(shared)).inplace_predict(table.features)
        rounds.append((scores.argmax(axis=1) if classes > 2 else scores > 0.5) == table.labels)
    return max(rounds, key=lambda right: right[table.splits == 1].mean())[table.splits == 2]


def compare(targets: Targets, kinds: list[str], out: Path, name: str, folds: list[Table]) -> None:
    right, traffic = defaultdict(list), {}
    for table in folds:
        with tempfile.TemporaryDirectory(dir=out) as folder, federation_on(table, Path(folder)) as federation:
            fitting = Fitting(federation, 0)
            training, validation, (unseen, truth) = (
                (fitting.scaler(features), labels) for features, labels in map(table.part, range(3))
            )
            for kind in kinds:
                before = federation.traffic.copy()
                model, (best, *_) = search(fitting, kind)
                traffic[kind] = federation.traffic - before
                rounds = len(getattr(model, "roots", ())) // len(boosted_classes(len(fitting.images)))
                right[kind, "ours"] += list(model.probabilities(unseen).argmax(axis=1) == truth)
                right[kind, "twin"] += list(
                    twin(kind, best["value"], rounds, training, validation).predict(unseen) == truth
                )
                if kind == "xgboost":
                    right["bagging"] += list(flower_bagging(table, best["value"]))
    accuracy = {key: 100 * np.mean(each) for key, each in right.items()}
    for kind in kinds:
        ours, theirs = accuracy[kind, "ours"], accuracy[kind, "twin"]
        cost = f"{traffic[kind]['sums']} sums, {traffic[kind]['sent'] / 1e6:.1f} MB a lab"
        targets.at_most(
            f"{name}, {kind}: {ours:.2f}% against {theirs:.2f}%, {cost}; points behind",
            theirs - ours,
            MARGINS.get(kind, 1),
        )
    if "xgboost" in kinds:
        lead = accuracy["xgboost", "ours"] - accuracy["bagging"]
        targets.at_least(f"{name}, Flower's bagging {accuracy['bagging']:.2f}%; points ahead", lead, 0.01)


def speed(targets: Targets, table: Table, out: Path) -> None:
    """100 rounds at each depth, from raw features to the last tree. The other images test both models."""
    table = replace(table, splits=np.full(len(table.labels), 2))
    table.splits[np.random.default_rng(0).permutation(len(table.labels))[:15_000]] = 0
    training, (unseen, truth) = table.part(0), table.part(2)

    def through_gates(depth: int, *words: str) -> tuple[float, Counter[str], float]:
        with (
            tempfile.TemporaryDirectory(dir=out) as folder,
            federation_on(table, Path(folder), "heads.patience=null", *words) as federation,
        ):
            started = time.perf_counter()
            (forest,) = KINDS["xgboost"].fit(fitting := Fitting(federation, 0), [depth])
            seconds = time.perf_counter() - started
        assert len(forest.roots) == OURS.rounds
        right = forest.probabilities(fitting.scaler(unseen)).argmax(axis=1) == truth
        return seconds, federation.traffic, 100 * right.mean()

    print(f"{len(training[0]):,} x {unseen.shape[1]} features, {usable_cores()} cores")
    for depth, (most_sums, most_mb) in MOST_TRAFFIC.items():
        started = time.perf_counter()
        model = pooled_xgboost(depth, early_stopping_rounds=None).fit(*training)
        pooled, theirs = time.perf_counter() - started, 100 * model.score(unseen, truth)
        seconds, traffic, ours = through_gates(depth)
        targets.at_most(f"depth {depth}: {seconds:.1f} s against {pooled:.1f} s; times as long", seconds / pooled, 4)
        targets.at_most(f"depth {depth}: sums", traffic["sums"], most_sums)
        targets.at_most(f"depth {depth}: MB from a lab", traffic["sent"] / 1e6, most_mb)
        behind = f"depth {depth}: {ours:.2f}% against {theirs:.2f}%; points behind"
        targets.at_most(behind, theirs - ours, MARGINS["xgboost"])
        print(f"       depth {depth}, masked: {through_gates(depth, 'privacy.secure_sums=true')[0]:.1f} s", flush=True)


def main(cells: Path, fields: Path, out: Path, words: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if unknown := set(words) - {*PARTS, *KINDS}:
        sys.exit(f"{unknown.pop()} is neither a part nor a head.\n\n{__doc__}")
    parts, kinds = ([name for name in names if name in words] or names for names in (PARTS, all_kinds()))
    targets, on_cells = Targets(), (f"data.root={cells}", "backbones=[resnet18@8]", "strategy=fedavg", *SKEW)
    check = partial(compare, targets, kinds, out)
    if "frozen" in parts:
        on_fields = (f"data.root={fields}", "backbones=[resnet18@8]", "image.size=112", "image.colour=plain", *SKEW)
        check("fields, frozen", tables(out / "fields-frozen.npz", on_fields, folds=3))
        check("cells, frozen", tables(out / "cells-frozen.npz", on_cells))
    if "tuned" in parts:
        simulate(out / "no-dp", *on_cells)
        check("cells, fine-tuned", tables(out / "cells-tuned.npz", on_cells, out / "no-dp"))
        on_fields = ("preset=leukemia", f"data.root={fields}", *SKEW, "seed=0")
        simulate(out / "leukemia-0", *on_fields)
        check("fields, fine-tuned", tables(out / "fields-tuned.npz", on_fields, out / "leukemia-0"))
        check("fields, fine-tuned, 3 folds", tables(out / "fields-tuned-folds.npz", on_fields, out / "leukemia-0", 3))
    if "speed" in parts:
        speed(targets, tables(out / "cells-wide.npz", (*on_cells, "backbones=[resnet18@16]"))[0], out)
    targets.exit()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:4]), sys.argv[4:])
