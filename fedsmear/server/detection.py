"""A detector's census, validation round and test, all from summed counts."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from fedsmear.detection.combination import USUAL_THRESHOLD, Combination, Method, Source
from fedsmear.detection.matching import best_thresholds, mean_precisions
from fedsmear.fusion.search import woa_ga
from fedsmear.protocol.detection import FindBoxes, MatchCounts, MatchTally, member_of
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.report.detection import summarise_matches
from fedsmear.report.metrics import FUSED
from fedsmear.seeds import stream
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.testing import sums_of_all, sums_of_each

WEIGHTS = np.linspace(0, 1, 21)  # the public grid behind the search


def weights_of(checkpoint: Checkpoint, source: Source) -> Arrays:
    state = checkpoint.state(member_of(source))
    return state.current if source == "last" else state.best


def have_labs_find(
    federation: Federation, checkpoint: Checkpoint, models: Iterable[Combination], split: Literal["validation", "test"]
) -> None:
    for source in sorted({source for model in models for source in model.sources}):
        federation.broadcast(
            FindBoxes(member=member_of(source), source=source, split=split), weights_of(checkpoint, source)
        )


def shipping(model: Combination) -> dict[str, Any]:
    """The result of a validation round that compared nothing."""
    return {"choice": model.method, "models": {model.method: model.model_dump(mode="json")}, "validation": {}}


def unchosen(plan: Plan) -> dict[str, Any]:
    return shipping(Combination(method="best", thresholds=(USUAL_THRESHOLD,) * len(plan.classes)))


def shipped(fusion: dict[str, Any]) -> Combination:
    return Combination.model_validate(fusion["models"][fusion["choice"]])


def choose(federation: Federation, checkpoint: Checkpoint) -> dict[str, Any]:
    """The fitness is the mean of mAP@0.5 and mAP@0.5:0.95. A tie goes to the simpler model."""
    plan, usual = federation.plan, (USUAL_THRESHOLD,) * len(federation.plan.classes)
    methods: list[Method] = ["best", "last", "transfer", "joined"]
    models = [
        Combination(method=name, thresholds=usual) for name in methods if name != "transfer" or plan.backbones[1:]
    ]
    plain = len(models)
    models += [Combination(method="weighted", weight=weight, thresholds=usual) for weight in WEIGHTS]
    have_labs_find(federation, checkpoint, models, "validation")
    sums = federation.aggregate(MatchCounts(models=tuple(models)))
    loose, strict = mean_precisions(sums["matches"], sums["boxes"])
    fitness = ((loose + strict) / 2).round(6)

    def on_grid(weights: np.ndarray) -> np.ndarray:
        return plain + np.rint(weights[:, 0] * (len(WEIGHTS) - 1)).astype(int)

    rng = stream(plan.settings.seed, "box fusion")
    search = woa_ga(lambda weights: fitness[on_grid(weights)], 2, plan.settings.fusion.search, rng)
    rows = {models[row].method: row for row in [*range(plain), int(on_grid(search.best)[0])]}
    return {
        "choice": max(rows, key=lambda method: fitness[rows[method]]),
        "models": {
            method: models[row].model_dump(mode="json")
            | {"thresholds": best_thresholds(sums["matches"][row], sums["boxes"])}
            for method, row in rows.items()
        },
        "validation": {method: {"map50": loose[row], "map": strict[row]} for method, row in rows.items()},
        "weight_curve": np.column_stack([WEIGHTS, fitness[plain:]]).tolist(),
    }


def run_test(federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any]) -> dict[str, Any]:
    request = MatchTally(models=tuple(fusion["models"].values()))
    have_labs_find(federation, checkpoint, request.models, "test")

    def scores(sums: Arrays, curves: bool = False) -> dict[str, Any]:
        summary = summarise_matches(sums, list(fusion["models"]), federation.plan.classes, curves)
        summary["models"][FUSED] = summary["models"][fusion["choice"]]
        return summary

    return {
        "overall": scores(sums_of_all(federation, request), curves=True) if federation.can_sum() else None,
        "labs": {lab: answer and scores(answer) for lab, answer in sums_of_each(federation, request).items()},
        "subgroups": {},
    }
