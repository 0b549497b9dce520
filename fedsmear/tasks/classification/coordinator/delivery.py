"""The last stages: the drift reference, and handing out the model."""

from typing import Any

from fedsmear.arrays import shapes_of
from fedsmear.fusion.result import Fusion
from fedsmear.models.drift import FEWEST_PATIENTS, DriftReference, lab_against_rest
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import planned_releases
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.delivery import Parcel, deliver, is_synthetic
from fedsmear.server.federation import Federation
from fedsmear.server.study import result_of, runs
from fedsmear.tasks.classification.bundle import attach, bundle_of
from fedsmear.tasks.classification.requests import Deliver, DriftMoments
from fedsmear.tasks.classification.results import DriftResult
from fedsmear.tasks.classification.task import DELIVERY, DRIFT, FUSION, PRIVATE_FUSION


@runs(DRIFT)
def measure_drift(federation: Federation) -> DriftResult:
    """What is usual among the training patients, and which lab is unlike the others."""
    if DriftMoments not in planned_releases(federation.plan):
        return DriftResult(usual=None, labs={})
    request, weights = DriftMoments(member=0), federation.checkpoint.state(0).best
    total, everyone = federation.aggregate(request, weights), len(federation.present()) == len(federation.plan.labs)
    each = federation.collect(request, weights) if everyone else {}  # else a lab might not be in the total
    return DriftResult(
        usual=DriftReference.of(total).model_dump(mode="json") if total["patients"] >= FEWEST_PATIENTS else None,
        labs={lab: lab_against_rest(own, total) if own else None for lab, own in each.items()},
    )


@runs(DELIVERY)
def deliver_classifier(federation: Federation) -> None:
    """Hands out the fused model."""
    fusion = result_of(PRIVATE_FUSION if federation.plan.private else FUSION, federation)
    deliver(
        federation, parcel_of(federation.plan, federation.checkpoint, fusion, result_of(DRIFT, federation)["usual"])
    )


def parcel_of(plan: Plan, checkpoint: Checkpoint, fusion: Fusion, usual: Any = None) -> Parcel:
    """The kept backbones and heads, fused as chosen."""
    weights = attach([checkpoint.final(member) for member in range(len(plan.backbones))])
    chosen = fusion.model_dump(include={"temperatures", "weights", "threshold"})
    request = Deliver(**chosen, usual=usual, synthetic=is_synthetic(checkpoint), shapes=shapes_of(weights))
    return Parcel(bundle_of(plan, request, weights), request, weights)
