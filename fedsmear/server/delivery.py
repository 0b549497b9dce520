"""Saving the model, and handing it to the labs."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.heads import HeadSettings
from fedsmear.detection.bundle import DetectorBundle
from fedsmear.heads.fitted import prefixed
from fedsmear.models.bundle import Bundle
from fedsmear.protocol.detection import DeliverDetector
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.outcome import attach, bundle_of
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import Deliver, shapes_of
from fedsmear.server.attendance import StudyFailed
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.detection import shipped, unchosen, weights_of
from fedsmear.server.federation import Federation

Parcel = tuple[Deliver | DeliverDetector, Arrays, Bundle | DetectorBundle]


def deliver(
    federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool, folder: Path
) -> Bundle | DetectorBundle:
    plan = federation.plan
    request, weights, bundle = (_detector if plan.detects else _classifier)(plan, checkpoint, fusion, synthetic)
    bundle.save(folder)
    reached = federation.broadcast(request, weights)
    if not reached:
        raise StudyFailed(f"The model is in {folder}, but no lab could take it. Resume to try again.")
    for lab in sorted(set(plan.labs) - set(reached)):
        checkpoint.record(f"{lab} did not get the model. A study with evaluate_only=true hands it over.")
    return bundle


def _classifier(plan: Plan, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool) -> Parcel:
    weights = attach([checkpoint.final(member) for member in range(len(plan.backbones))])
    chosen = {name: fusion[name] for name in ("temperatures", "weights", "threshold", "usual")}
    request = Deliver(**chosen, synthetic=synthetic, shapes=shapes_of(weights))
    return request, weights, bundle_of(plan, request, weights)


def _detector(plan: Plan, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool) -> Parcel:
    request, weights = DeliverDetector(models=(shipped(fusion),), synthetic=synthetic), dict[str, np.ndarray]()
    for source in shipped(fusion).sources:
        weights |= prefixed(f"{source}.", weights_of(checkpoint, source))
    return request, weights, request.bundle(plan, weights)


def salvage(checkpoint: Checkpoint, folder: Path) -> bool:
    """Saves the backbones that a failed study has trained, at equal weights, so that another can start from them."""
    plan = checkpoint.plan()
    plan = plan.model_copy(update={"settings": plan.settings.model_copy(update={"heads": HeadSettings()})})
    members = len(plan.members)
    trained = checkpoint.state(0).best_round > 0
    equal = {"temperatures": (1,) * members, "weights": (1 / members,) * members, "threshold": None, "usual": None}
    if trained:
        parcel = (
            _detector(plan, checkpoint, unchosen(plan), False)
            if plan.detects
            else _classifier(plan, checkpoint, equal, False)
        )
        parcel[2].save(folder)
    return trained
