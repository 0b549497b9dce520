"""The study's stage for heads: every kind on every backbone, each with the best setting of its grid."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedsmear.heads.fitted import Fitted
from fedsmear.heads.kind import HEAD_KINDS
from fedsmear.heads.model import Model
from fedsmear.progress import progress_bar
from fedsmear.server.federation import Federation
from fedsmear.server.study import result_of, runs
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.coordinator.heads.noised import NoisedFitting
from fedsmear.tasks.classification.requests import Extract
from fedsmear.tasks.classification.task import BALANCE, CENSUS, HEADS, PRIVATE_HEADS

MOST_IMPORTANT = 15


@runs(HEADS)
def fit_heads(federation: Federation) -> dict[str, Any]:
    """Fits every head from exact sums."""
    held = [name for name, count in result_of(CENSUS, federation)["overall"]["train"]["images"].items() if count]
    return _fit_all(federation, partial(Fitting, held=held, balance=result_of(BALANCE, federation)))


@runs(PRIVATE_HEADS)
def fit_private_heads(federation: Federation) -> dict[str, Any]:
    """Fits every head from noised sums."""
    return _fit_all(federation, NoisedFitting)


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
                results[f"{backbone.name}/{kind}"] = checkpoint.stage(stage, partial(_fit, fitting, kind))
                bar.update()
    return results


def _fit(fitting: Any, name: str) -> dict[str, Any]:
    federation, kind = fitting.federation, HEAD_KINDS[name]
    plan, before = federation.plan, federation.traffic.copy()
    model, grid = (kind.fit_private(fitting), []) if plan.private else search(fitting, name)
    federation.checkpoint.keep_head(fitting.member, name, Fitted(name, fitting.scaler, model).arrays())
    amounts = model.importance(fitting.scaler.width)
    ranked = [(int(index), float(amounts[index] / amounts.sum())) for index in np.argsort(-amounts) if amounts[index]]
    return {
        "backbone": plan.backbones[fitting.member].name,
        "kind": name,
        "title": kind.title,
        "differs": kind.private if plan.private else kind.difference(plan.settings.heads, fitting.scaler.width),
        "never_calls": [plan.classes[label] for label in model.never_predicts()],
        "inputs": fitting.scaler.width,
        "parameters": model.parameters,
        "searched": kind.searched,
        "grid": grid,
        "importance": ranked[:MOST_IMPORTANT],
        "traffic": {what: count - before[what] for what, count in federation.traffic.items()},
    }


def search(fitting: Fitting, kind: str) -> tuple[Model, list[dict[str, Any]]]:
    """The model with the lowest validation loss once calibrated, and the figures of all, best first."""
    values = fitting.settings.grid_of(kind)
    if fitting.scarce:  # the simplest, since validation cannot tell which finds the rare class
        values = values[:1]
    models = zip(values, HEAD_KINDS[kind].fit(fitting, values), strict=True)
    tried = [(model, {"value": value} | fitting.validate(kind, model)) for value, model in models]
    tried.sort(key=lambda each: each[1]["loss"])
    return tried[0][0], [figures for _, figures in tried]
