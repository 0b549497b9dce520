"""The whole study, stage by stage. A stage that is in the checkpoint is not run again."""

from pathlib import Path
from typing import Any, Literal

from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Blend
from fedsmear.models.network import Network
from fedsmear.progress import progress_bar
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import Predict
from fedsmear.report.metrics import FUSED
from fedsmear.report.publish import publish
from fedsmear.server.census import take_census
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.testing import run_test
from fedsmear.server.training import train_backbones
from fedsmear.server.validation import validate_and_fuse

NO_GUARANTEE = {
    "differential_privacy": False,
    "statement": "No image left a lab. The model was trained without differential privacy, "
    "so nothing bounds what it may reveal about a patient.",
}


def run_study(federation: Federation, run: Path) -> None:
    plan, checkpoint = federation.plan, Checkpoint(run)

    def validate() -> dict[str, Any]:
        _have_labs_predict(federation, checkpoint, "validation")
        return validate_and_fuse(federation)

    def test() -> dict[str, Any]:
        _have_labs_predict(federation, checkpoint, "test")
        return run_test(federation, fusion)

    notes = checkpoint.stage("notes", dict)
    census = checkpoint.stage("census", lambda: take_census(federation))
    all_images = sum(census["overall"]["train"]["images"].values())
    training = checkpoint.stage("training", lambda: train_backbones(federation, checkpoint, all_images))
    fusion = checkpoint.stage("fusion", validate)
    scores = checkpoint.stage("test", test)

    _bundle(plan, checkpoint, fusion, notes.get("synthetic", False)).save(run / "model")
    results = {
        "classes": plan.classes,
        "positive": None if plan.positive is None else plan.classes[plan.positive],
        "members": plan.members,
        "notes": notes,
        "privacy": NO_GUARANTEE,
        "census": census,
        "training": training,
        "fusion": fusion,
        "test": scores,
    }
    publish(run, results)
    federation.close()


def _have_labs_predict(federation: Federation, checkpoint: Checkpoint, split: Literal["validation", "test"]) -> None:
    with progress_bar(split.capitalize(), len(federation.plan.members), "models") as bar:
        for member in range(len(federation.plan.members)):
            federation.ask_sum(Predict(member=member, split=split), checkpoint.progress(member).best)
            bar.update()


def _bundle(plan: Plan, checkpoint: Checkpoint, fusion: dict[str, Any], synthetic: bool) -> Bundle:
    members = []
    for member, backbone in enumerate(plan.backbones):
        network = Network(backbone.architecture)
        network.load_weights(checkpoint.progress(member).best)
        members.append(Backbone(backbone.name, network, fusion["temperatures"][member], plan.settings.fusion.tta))
    model = Blend(FUSED, members, fusion["weights"])
    return Bundle(plan.classes, plan.positive, plan.settings.image, model, fusion["threshold"], NO_GUARANTEE, synthetic)
