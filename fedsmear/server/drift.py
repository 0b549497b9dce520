"""What is usual among the training patients, and which lab is unlike the others."""

from typing import Any

from fedsmear.models.drift import FEWEST_PATIENTS, DriftReference, lab_against_rest
from fedsmear.protocol.requests import DriftMoments
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation


def measure_drift(federation: Federation, checkpoint: Checkpoint) -> dict[str, Any]:
    if not federation.plan.measures_drift:
        return {"usual": None, "labs": {}}
    request, weights = DriftMoments(member=0), checkpoint.state(0).best
    total, everyone = federation.aggregate(request, weights), len(federation.present()) == len(federation.plan.labs)
    each = federation.collect(request, weights) if everyone else {}  # else a lab might not be in the total
    return {
        "usual": DriftReference.of(total).model_dump(mode="json") if total["patients"] >= FEWEST_PATIENTS else None,
        "labs": {lab: own and lab_against_rest(own, total) for lab, own in each.items()},
    }
