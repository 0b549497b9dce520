"""Files that release 0.1.0 wrote, from synthetic cells. Never regenerate them: every later release must open these."""

import shutil
from pathlib import Path

import pytest

import fedsmear
from fedsmear.client.deploy.home import LabHome
from fedsmear.privacy.ledger import Budget
from fedsmear.protocol.plan import Plan
from fedsmear.server.checkpoint import Checkpoint

STORED = Path(__file__).parent / "formats/1"


def test_a_stored_bundle_predicts_the_same():
    found = fedsmear.predict(STORED / "model", STORED / "synthetic-cell.png")
    assert found.labels == ["Parasitized"] and found.probabilities[0, 0] == pytest.approx(0.86056, abs=1e-3)


def test_a_stored_lab_opens_whole(tmp_path):
    home = LabHome.open(shutil.copytree(STORED, tmp_path / "lab"))
    assert home.settings().policy.require_dp
    assert home.card().fingerprint == "cc6c-73e9-37e1-5a5f-496a-a01e-27e7-3690-a4b8-3dfe"
    assert home.store().ledger.spent("patient") == {f"c{number}": Budget(8, 1e-5) for number in range(60)}
    assert home.store().releases.verified()[-1]["receipt"].startswith("5d51e7032ff60120")


def test_a_stopped_study_keeps_the_digest_that_its_approvals_and_charges_name():
    plan = Checkpoint(STORED).plan()
    assert Plan.model_validate_json(plan.model_dump_json()).digest() == plan.digest()
    assert plan.digest() == "32bafb4c242711836c31b1d4ea104818f5fb7acc85b1fea1db3f12fe3e8eab8e"
    with_heads = plan.settings.model_copy(update={"heads": fedsmear.settings("heads=[xgboost]").heads})
    assert plan.model_copy(update={"settings": with_heads}).digest() != plan.digest()
