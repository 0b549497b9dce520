"""Saving the model, and handing it to the labs."""

from pathlib import Path
from typing import Any

from fedsmear.models.bundle import Bundle
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.outcome import attach, bundle_of
from fedsmear.protocol.requests import Deliver
from fedsmear.server.attendance import StudyFailed
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation


def deliver(
    federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool, folder: Path
) -> Bundle:
    plan, weights = federation.plan, _best_weights(checkpoint)
    request = Deliver(**{name: fusion[name] for name in ("temperatures", "weights", "threshold")}, synthetic=synthetic)
    bundle = bundle_of(plan, request, weights)
    bundle.save(folder)
    reached = federation.brief(request, weights)
    if not reached:
        raise StudyFailed(f"The model is in {folder}, but no lab could take it. Resume to try again.")
    for lab in sorted(set(plan.labs) - set(reached)):
        checkpoint.record(f"{lab} did not get the model. A study with evaluate_only=true hands it over.")
    return bundle


def salvage(checkpoint: Checkpoint, folder: Path) -> bool:
    """Saves what a failed study has trained, at equal weights, so that another can start from it."""
    plan = checkpoint.plan()
    members = len(plan.members)
    trained = checkpoint.progress(0).best_round > 0
    if trained:
        request = Deliver(
            temperatures=(1,) * members, weights=(1 / members,) * members, threshold=None, synthetic=False
        )
        bundle_of(plan, request, _best_weights(checkpoint)).save(folder)
    return trained


def _best_weights(checkpoint: Checkpoint) -> Arrays:
    return attach([checkpoint.progress(member).best for member in range(len(checkpoint.plan().members))])
