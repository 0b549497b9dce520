"""The whole study, stage by stage. A stage that is in the checkpoint is not run again."""

from pathlib import Path
from typing import Any

from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Blend
from fedsmear.models.network import Network
from fedsmear.protocol.plan import Plan
from fedsmear.report.metrics import FUSED
from fedsmear.report.publish import publish
from fedsmear.server import private
from fedsmear.server.census import take_census
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.testing import run_test
from fedsmear.server.training import train_backbones
from fedsmear.server.validation import validate_and_fuse


def run_study(federation: Federation, checkpoint: Checkpoint, run: Path) -> None:
    plan, stage = federation.plan, checkpoint.stage
    if plan.private:
        census = stage("census", lambda: private.take_census(federation))
        training = stage("training", lambda: private.train_backbones(federation, checkpoint, census))
        fusion = stage("fusion", lambda: private.validate_and_fuse(federation, checkpoint, census))
        test = stage("test", lambda: private.run_test(federation, checkpoint, fusion))
    else:
        census = stage("census", lambda: take_census(federation))
        training = stage("training", lambda: train_backbones(federation, checkpoint, census))
        fusion = stage("fusion", lambda: validate_and_fuse(federation, checkpoint))
        test = stage("test", lambda: run_test(federation, checkpoint, fusion))

    notes, promise = stage("notes", dict), private.guarantee(plan)
    _bundle(plan, checkpoint, fusion, promise, notes.get("synthetic", False)).save(run / "model")
    results = {
        "labs": plan.labs,
        "classes": plan.classes,
        "positive": None if plan.positive is None else plan.classes[plan.positive],
        "members": plan.members,
        "notes": notes,
        "events": checkpoint.events(),
        "privacy": promise,
        "census": census,
        "training": training,
        "fusion": fusion,
        "test": test,
    }
    publish(run, results)
    federation.close()


def _bundle(
    plan: Plan, checkpoint: Checkpoint, fusion: dict[str, Any], promise: dict[str, Any], synthetic: bool
) -> Bundle:
    members = []
    for member, backbone in enumerate(plan.backbones):
        network = Network(backbone.architecture)
        network.load_weights(checkpoint.progress(member).best)
        members.append(Backbone(backbone.name, network, fusion["temperatures"][member], plan.settings.fusion.tta))
    model = Blend(FUSED, members, fusion["weights"])
    return Bundle(plan.classes, plan.positive, plan.settings.image, model, fusion["threshold"], promise, synthetic)
