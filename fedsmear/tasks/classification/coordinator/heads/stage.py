"""The study's stage for heads: every kind on every backbone, each with the best setting of its grid."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fedsmear.arrays import shapes_of
from fedsmear.configs.heads import KINDS
from fedsmear.heads.fitted import Fitted, Model
from fedsmear.heads.summaries import Prototypes
from fedsmear.progress import progress_bar
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.study import result_of, runs
from fedsmear.tasks.classification.coordinator.heads.descent import descend
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.coordinator.heads.noised import NoisedFitting
from fedsmear.tasks.classification.coordinator.heads.summaries import naive_bayes, nearest_prototypes
from fedsmear.tasks.classification.coordinator.heads.trees import adaboost, gradient_trees, voting_trees
from fedsmear.tasks.classification.head_requests import HeadLosses
from fedsmear.tasks.classification.requests import Extract
from fedsmear.tasks.classification.task import BALANCE, CENSUS, HEADS, PRIVATE_HEADS

MOST_IMPORTANT = 15
FITTERS: dict[str, Callable[[Fitting, Any, list[float]], Iterator[Model]]] = {
    "xgboost": gradient_trees,
    "decision_tree": voting_trees,
    "random_forest": voting_trees,
    "gradient_boosting": gradient_trees,
    "adaboost": adaboost,
    "logistic_regression": descend,
    "mlp": descend,
    "naive_bayes": naive_bayes,
    "svm": descend,
    "knn": nearest_prototypes,
}


@runs(HEADS)
def fit_heads(federation: Federation) -> dict[str, Any]:
    """Fits every head from exact sums."""
    held = [name for name, count in result_of(CENSUS, federation)["overall"]["train"]["images"].items() if count]
    return _fit_all(federation, partial(Fitting, held=held, balance=result_of(BALANCE, federation)))


@runs(PRIVATE_HEADS)
def fit_private_heads(federation: Federation) -> dict[str, Any]:
    """Fits every head from noised sums."""
    return _fit_all(federation, NoisedFitting.begin)


def _fit_all(federation: Federation, begin: Callable[[Federation, int], Fitting | NoisedFitting]) -> dict[str, Any]:
    plan, checkpoint, results = federation.plan, federation.checkpoint, {}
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
                    fitting = begin(federation, member)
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
