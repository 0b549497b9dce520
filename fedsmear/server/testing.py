"""The federated test round. It runs once, after every choice has been made."""

from typing import Any

import numpy as np

from fedsmear.protocol.detection import MatchSpread, MatchTally
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import GainIn, TestedModel, TestSpread, TestTally
from fedsmear.report.metrics import EQUAL_PAIR, FUSED, accuracy_gain, summarise
from fedsmear.server.balance import EVEN, Balance
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.predictions import have_labs_predict


def models_to_test(plan: Plan, fusion: dict[str, Any]) -> tuple[TestedModel, ...]:
    alone = np.eye(len(plan.members)).tolist()
    models = [TestedModel(name=name, weights=weights) for name, weights in zip(plan.members, alone, strict=True)]
    if fusion["pairs"]:
        models.append(TestedModel(name=EQUAL_PAIR, weights=fusion["pairs"][0]["weights"]))
    return (*models, TestedModel(name=FUSED, weights=fusion["weights"], threshold=fusion["threshold"]))


def sums_of_all(
    federation: Federation, request: TestTally | MatchTally, spread: TestSpread | MatchSpread | None = None
) -> Arrays:
    """Both passes over all labs: the totals, then the variances of their scores."""
    totals = federation.aggregate(request)
    return totals | federation.aggregate(spread or request.spread(own_totals=False), totals)


def sums_of_each(federation: Federation, request: TestTally | MatchTally) -> dict[str, Arrays | None]:
    """Both passes at each lab that answers alone. If the second fails, the scores stand without intervals."""
    totals = federation.collect(request)
    variances = federation.collect(request.spread(own_totals=True)) if any(totals.values()) else {}
    return {lab: own and {**own, **(variances.get(lab) or {})} for lab, own in totals.items()}


def run_test(
    federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any], balance: Balance = EVEN
) -> dict[str, Any]:
    have_labs_predict(federation, checkpoint, "test")
    plan = federation.plan
    request = TestTally(temperatures=fusion["temperatures"], models=models_to_test(plan, fusion))
    names = [model.name for model in request.models]

    def scores(sums: Arrays, curves: bool = False) -> dict[str, Any]:
        return summarise(sums, names, plan.classes, plan.positive, curves)

    # The rival is the backbone that validation ranked first: picking it on test would bias the comparison.
    rival = int(np.argmax(fusion["singles"][0]["weights"])) if fusion["pairs"] else None
    metric: GainIn = "balanced_accuracy" if balance.rare else "accuracy"
    total = sums_of_all(federation, request, request.spread(False, rival, metric)) if federation.can_sum() else None
    gain = {"over": names[rival]} | accuracy_gain(total, rival, metric) if total and rival is not None else None
    return {
        "overall": total and scores(total, curves=True),
        "gain": gain and gain | {"metric": metric},
        "personal": _personal(federation, checkpoint, request, balance) if plan.settings.personal else None,
        "labs": {lab: answer and scores(answer) for lab, answer in sums_of_each(federation, request).items()},
        "subgroups": {
            column: {
                value: scores(sums_of_all(federation, request.model_copy(update={"subgroup": (column, value)})))
                for value in values
            }
            for column, values in plan.subgroups.items()
        },
    }


def _personal(federation: Federation, checkpoint: Checkpoint, shared: TestTally, balance: Balance) -> dict[str, Any]:
    """Each lab's own model on its own test patients, with the temperatures and weights chosen for the shared one."""
    have_labs_predict(federation, checkpoint, "test", personal=True, prior=balance.prior)
    plan, request = federation.plan, shared.model_copy(update={"personal": True, "models": shared.models[-1:]})
    sums = {"": sums_of_all(federation, request)} | sums_of_each(federation, request)
    scores = {lab: own and summarise(own, [FUSED], plan.classes, plan.positive) for lab, own in sums.items()}
    return {"overall": scores.pop(""), "labs": scores}
