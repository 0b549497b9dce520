"""The whole study, stage by stage. A stage that is in the checkpoint is not run again."""

from pathlib import Path
from typing import Any

from fedsmear.files import write_json
from fedsmear.progress import say
from fedsmear.report.publish import publish
from fedsmear.server import detection, private
from fedsmear.server.balance import EVEN, Balance, balance_of
from fedsmear.server.census import take_census, training_classes, training_images
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.delivery import deliver
from fedsmear.server.drift import measure_drift
from fedsmear.server.federation import Federation
from fedsmear.server.heads.stage import check_census, fit_heads
from fedsmear.server.private import detection as private_detection
from fedsmear.server.round_length import lengthened
from fedsmear.server.testing import run_test
from fedsmear.server.training import train_backbones
from fedsmear.server.validation import validate_and_fuse


def run_study(federation: Federation, checkpoint: Checkpoint, run: Path) -> None:
    plan = federation.plan
    federation.begin()
    found = (_detection_stages if plan.detects else _classification_stages)(federation, checkpoint)
    by_patient = plan.private and plan.settings.privacy.unit == "patient"
    split_by = "patient" if by_patient else found["census"].get("split_by", "unknown")
    notes = {"split_by": split_by} | checkpoint.stage("notes", dict)
    chosen = found["fusion"] | {"usual": found.get("drift", {}).pop("usual", None)}
    bundle = deliver(federation, checkpoint, chosen, notes.get("synthetic", False), run / "model")
    results = {
        "task": plan.task,
        "detects": plan.detects,
        "labs": plan.labs,
        "classes": plan.classes,
        "positive": None if plan.positive is None else plan.classes[plan.positive],
        "members": plan.members,
        "strategy": plan.settings.strategy.name,
        "personal": plan.settings.personal,
        "bytes": federation.bytes_so_far(),
        "notes": notes,
        "events": checkpoint.events(),
        "privacy": bundle.privacy,
    }
    publish(run, results | found)
    _keep_receipts(federation, run)
    checkpoint.stage("published", dict)
    federation.close()
    _keep_receipts(federation, run)


def _classification_stages(federation: Federation, checkpoint: Checkpoint) -> dict[str, Any]:
    stage, balance = checkpoint.stage, EVEN
    if federation.plan.private:
        census = stage("census", lambda: private.take_census(federation))
        training = stage("training", lambda: private.train_backbones(federation, checkpoint, census))
        heads = stage("heads", lambda: fit_heads(federation, checkpoint))
        fusion = stage("fusion", lambda: private.validate_and_fuse(federation, checkpoint, census))
        test = stage("test", lambda: private.run_test(federation, checkpoint, fusion))
    else:
        census = stage("census", lambda: take_census(federation))
        check_census(federation, census)
        balance = Balance(**stage("balance", lambda: balance_of(federation.plan, census).model_dump()))
        training = stage("training", lambda: _train(federation, checkpoint, census, balance))
        heads = stage("heads", lambda: fit_heads(federation, checkpoint, training_classes(census), balance))
        fusion = stage("fusion", lambda: validate_and_fuse(federation, checkpoint, balance))
        test = stage("test", lambda: run_test(federation, checkpoint, fusion, balance))
    drift = stage("drift", lambda: measure_drift(federation, checkpoint))
    found = {"census": census, "training": training, "heads": heads, "fusion": fusion, "test": test, "drift": drift}
    return found | {"balance": balance.model_dump()}


def _detection_stages(federation: Federation, checkpoint: Checkpoint) -> dict[str, Any]:
    stage = checkpoint.stage
    if federation.plan.private:
        census = stage("census", lambda: private_detection.take_census(federation))
        training = stage("training", lambda: private_detection.train(federation, checkpoint))
        fusion = stage("fusion", lambda: detection.unchosen(federation.plan))
        test = stage("test", lambda: private_detection.run_test(federation, checkpoint, fusion))
    else:
        census = stage("census", lambda: take_census(federation))
        training = stage("training", lambda: _train(federation, checkpoint, census))
        fusion = stage("fusion", lambda: detection.choose(federation, checkpoint))
        test = stage("test", lambda: detection.run_test(federation, checkpoint, fusion))
    return {"census": census, "training": training, "fusion": fusion, "test": test}


def _train(
    federation: Federation, checkpoint: Checkpoint, census: dict[str, Any], balance: Balance = EVEN
) -> dict[str, Any]:
    if federation.plan.trained and (notice := lengthened(federation.plan.settings.train, census)):
        say(notice)
    return train_backbones(federation, checkpoint, training_images(census), balance)


def _keep_receipts(federation: Federation, run: Path) -> None:
    write_json(run / "receipts.json", {"format": 1, "study": federation.plan.study, "labs": federation.receipts})
