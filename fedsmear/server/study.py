"""The whole study, stage by stage. A stage that is in the checkpoint is not run again."""

from pathlib import Path

from fedsmear.files import write_json
from fedsmear.report.publish import publish
from fedsmear.server import private
from fedsmear.server.census import take_census
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.delivery import deliver
from fedsmear.server.federation import Federation
from fedsmear.server.heads.stage import check_census, fit_heads
from fedsmear.server.testing import run_test
from fedsmear.server.training import train_backbones
from fedsmear.server.validation import validate_and_fuse


def run_study(federation: Federation, checkpoint: Checkpoint, run: Path) -> None:
    plan, stage = federation.plan, checkpoint.stage
    federation.begin()
    if plan.private:
        census = stage("census", lambda: private.take_census(federation))
        training = stage("training", lambda: private.train_backbones(federation, checkpoint, census))
        heads = stage("heads", lambda: fit_heads(federation, checkpoint))
        fusion = stage("fusion", lambda: private.validate_and_fuse(federation, checkpoint, census))
        test = stage("test", lambda: private.run_test(federation, checkpoint, fusion))
    else:
        census = stage("census", lambda: take_census(federation))
        check_census(federation, census)
        training = stage("training", lambda: train_backbones(federation, checkpoint, census))
        heads = stage("heads", lambda: fit_heads(federation, checkpoint))
        fusion = stage("fusion", lambda: validate_and_fuse(federation, checkpoint))
        test = stage("test", lambda: run_test(federation, checkpoint, fusion))

    by_patient = plan.private and plan.settings.privacy.unit == "patient"
    notes = {"split_by": "patient" if by_patient else census.get("split_by", "unknown")} | stage("notes", dict)
    bundle = deliver(federation, checkpoint, fusion, notes.get("synthetic", False), run / "model")
    results = {
        "task": plan.task,
        "labs": plan.labs,
        "classes": plan.classes,
        "positive": bundle.positive_name,
        "members": plan.members,
        "notes": notes,
        "events": checkpoint.events(),
        "privacy": bundle.privacy,
        "census": census,
        "training": training,
        "heads": heads,
        "fusion": fusion,
        "test": test,
    }
    publish(run, results)
    _keep_receipts(federation, run)
    stage("published", dict)
    federation.close()
    _keep_receipts(federation, run)


def _keep_receipts(federation: Federation, run: Path) -> None:
    write_json(run / "receipts.json", {"format": 1, "study": federation.plan.study, "labs": federation.receipts})
