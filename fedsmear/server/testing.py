"""The federated test round. It runs once, after every choice has been made."""

from typing import Any

import numpy as np

from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import TestedModel, TestTally
from fedsmear.report.metrics import EQUAL_PAIR, FUSED, accuracy_gain, summarise
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.predictions import have_labs_predict


def models_to_test(plan: Plan, fusion: dict[str, Any]) -> tuple[TestedModel, ...]:
    alone = np.eye(len(plan.members)).tolist()
    models = [TestedModel(name=name, weights=weights) for name, weights in zip(plan.members, alone, strict=True)]
    if fusion["pairs"]:
        models.append(TestedModel(name=EQUAL_PAIR, weights=fusion["pairs"][0]["weights"]))
    return (*models, TestedModel(name=FUSED, weights=fusion["weights"], threshold=fusion["threshold"]))


def run_test(federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any]) -> dict[str, Any]:
    have_labs_predict(federation, checkpoint, "test")
    plan = federation.plan
    request = TestTally(temperatures=fusion["temperatures"], models=models_to_test(plan, fusion))
    names = [model.name for model in request.models]

    def scores(sums: Arrays, curves: bool = False) -> dict[str, Any]:
        return summarise(sums, names, plan.classes, plan.positive, curves)

    total = federation.ask_sum(request) if federation.can_sum() else None
    gain = None
    if total and fusion["pairs"]:
        # The rival is the backbone that validation ranked first: picking it on test would bias the comparison.
        rival = int(np.argmax(fusion["singles"][0]["weights"]))
        gain = {"over": names[rival]} | accuracy_gain(total, names.index(FUSED), rival)
    return {
        "overall": total and scores(total, curves=True),
        "gain": gain,
        "personal": _personal(federation, checkpoint, request) if plan.settings.personal else None,
        "labs": {lab: answer and scores(answer) for lab, answer in federation.ask_each(request).items()},
        "subgroups": {
            column: {
                value: scores(federation.ask_sum(request.model_copy(update={"subgroup": (column, value)})))
                for value in values
            }
            for column, values in plan.subgroups.items()
        },
    }


def _personal(federation: Federation, checkpoint: Checkpoint, shared: TestTally) -> dict[str, Any]:
    """Each lab's own model on its own test patients, with the temperatures and weights chosen for the shared one."""
    have_labs_predict(federation, checkpoint, "test", personal=True)
    plan, request = federation.plan, shared.model_copy(update={"personal": True, "models": shared.models[-1:]})
    sums = {"": federation.ask_sum(request)} | federation.ask_each(request)
    scores = {lab: own and summarise(own, [FUSED], plan.classes, plan.positive) for lab, own in sums.items()}
    return {"overall": scores.pop(""), "labs": scores}
