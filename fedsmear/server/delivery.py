"""Saving the model, and handing it to the labs."""

from pathlib import Path
from typing import Any

from fedsmear.configs.heads import HeadSettings
from fedsmear.models.bundle import Bundle
from fedsmear.protocol.outcome import attach, bundle_of
from fedsmear.protocol.requests import Deliver, shapes_of
from fedsmear.server.attendance import StudyFailed
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation


def deliver(
    federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool, folder: Path
) -> Bundle:
    plan = federation.plan
    weights = attach([checkpoint.final(member) for member in range(len(plan.backbones))])
    chosen = {name: fusion[name] for name in ("temperatures", "weights", "threshold")}
    request = Deliver(**chosen, synthetic=synthetic, shapes=shapes_of(weights))
    bundle = bundle_of(plan, request, weights)
    bundle.save(folder)
    reached = federation.brief(request, weights)
    if not reached:
        raise StudyFailed(f"The model is in {folder}, but no lab could take it. Resume to try again.")
    for lab in sorted(set(plan.labs) - set(reached)):
        checkpoint.record(f"{lab} did not get the model. A study with evaluate_only=true hands it over.")
    return bundle


def salvage(checkpoint: Checkpoint, folder: Path) -> bool:
    """Saves the backbones that a failed study has trained, at equal weights, so that another can start from them."""
    plan = checkpoint.plan()
    plan = plan.model_copy(update={"settings": plan.settings.model_copy(update={"heads": HeadSettings()})})
    members = len(plan.members)
    trained = checkpoint.progress(0).best_round > 0
    if trained:
        request = Deliver(
            temperatures=(1,) * members, weights=(1 / members,) * members, threshold=None, synthetic=False
        )
        bundle_of(plan, request, attach([checkpoint.progress(member).best for member in range(members)])).save(folder)
    return trained
