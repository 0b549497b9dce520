"""The study's stage for heads: every kind on every backbone, each with the best setting of its grid."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from fedsmear.configs.heads import KINDS
from fedsmear.heads.fitted import Fitted, Model
from fedsmear.heads.summaries import Prototypes
from fedsmear.progress import progress_bar
from fedsmear.protocol.heads import HeadLosses
from fedsmear.protocol.requests import Extract, shapes_of
from fedsmear.server.balance import EVEN, Balance
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.heads import descent, summaries, trees
from fedsmear.server.heads.fitting import Fitting, check_class_sizes
from fedsmear.server.heads.noised import NoisedFitting

MOST_IMPORTANT = 15
FITTERS: dict[str, Callable[[Fitting, Any, list[float]], Iterator[Model]]] = {
    "xgboost": trees.gradient_trees,
    "decision_tree": trees.voting_trees,
    "random_forest": trees.voting_trees,
    "gradient_boosting": trees.gradient_trees,
    "adaboost": trees.adaboost,
    "logistic_regression": descent.descend,
    "mlp": descent.descend,
    "naive_bayes": summaries.naive_bayes,
    "svm": descent.descend,
    "knn": summaries.nearest_prototypes,
}


def check_census(federation: Federation, census: dict[str, Any]) -> None:
    """Before any training. The heads check again, since a lab may have dropped out by then."""
    if federation.plan.settings.heads.kinds and federation.plan.task == "train":
        check_class_sizes(census["overall"]["train"]["images"])


def fit_heads(
    federation: Federation, checkpoint: Checkpoint, held: Collection[str] = (), balance: Balance = EVEN
) -> dict[str, Any]:
    plan, results = federation.plan, {}
    kinds = plan.settings.heads.kinds
    if not kinds:
        return {}
    with progress_bar("Heads", len(kinds) * len(plan.backbones), "heads") as bar:
        for member, backbone in enumerate(plan.backbones):
            fitting: Fitting | NoisedFitting | None = None
            for kind in kinds:
                bar.set_postfix_str(f"{kind} on {backbone.name}")
                stage = f"head-{member}-{kind}"
                if fitting is None and not checkpoint.has(stage):
                    federation.broadcast(Extract(member=member), checkpoint.state(member).best)
                    fitting = (
                        NoisedFitting.begin(federation, member)
                        if plan.private
                        else Fitting(federation, member, held, balance)
                    )
                results[f"{backbone.name}/{kind}"] = checkpoint.stage(stage, partial(_fit, fitting, kind, checkpoint))
                bar.update()
    return results


def _fit(fitting: Any, kind: str, checkpoint: Checkpoint) -> dict[str, Any]:
    plan, before = fitting.federation.plan, fitting.federation.traffic.copy()
    model, grid = (fitting.fit(kind), []) if plan.private else search(fitting, kind)
    fitted = Fitted(kind, fitting.scaler, model)
    checkpoint.keep_head(fitting.member, kind, fitted.arrays())
    shares = fitted.importance()
    ranked = (
        [] if shares is None else [(int(index), float(shares[index])) for index in np.argsort(-shares) if shares[index]]
    )
    return {
        "backbone": plan.backbones[fitting.member].name,
        "kind": kind,
        "title": KINDS[kind].title,
        "differs": KINDS[kind].private if plan.private else KINDS[kind].differs,
        "never_calls": [
            name
            for index, name in enumerate(plan.classes)
            if isinstance(model, Prototypes) and not model.votes[:, index].any()
        ],
        "inputs": fitting.scaler.width,
        "parameters": model.parameters,
        "searched": KINDS[kind].searched,
        "grid": grid,
        "importance": ranked[:MOST_IMPORTANT],
        "traffic": {name: count - before[name] for name, count in fitting.federation.traffic.items()},
    }


def search(fitting: Fitting, kind: str) -> tuple[Model, list[dict[str, Any]]]:
    """The model with the lowest validation loss once calibrated, and the figures of all, best first."""
    values, tried = fitting.settings.grid_of(kind), []
    if fitting.balance.scarce:  # the simplest, since validation cannot tell which finds the rare class
        values = values[:1]
    for value, model in zip(values, FITTERS[kind](fitting, kind, values), strict=True):
        arrays = vars(model)
        sums = fitting.federation.aggregate(
            HeadLosses(member=fitting.member, head=kind, shapes=shapes_of(arrays), prior=fitting.balance.prior), arrays
        )
        images = max(float(sums["images"]), 1)
        tried.append(
            (model, {"value": value, "loss": sums["losses"].min() / images, "accuracy": sums["right"] / images})
        )
    tried.sort(key=lambda each: each[1]["loss"])
    return tried[0][0], [figures for _, figures in tried]
