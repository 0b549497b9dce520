"""Files that each release wrote, from synthetic cells. Never regenerate them: every later release must open these."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from PIL import Image

import fedsmear
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.store import Store
from fedsmear.errors import Refusal
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import predict_each
from fedsmear.privacy.ledger import Budget
from fedsmear.privacy.secure_aggregation import SecAggRound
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


@pytest.mark.parametrize(("version", "patients", "epsilon"), [("1", 60, 8), ("2", 12, 3)])
def test_a_stored_labs_records_open_whole_and_follow_their_images(tmp_path, version, patients, epsilon):
    store = Store(shutil.copytree(STORED.with_name(version), tmp_path / "lab"))
    store.ledger.remember({"image": "c3"})
    spent = store.ledger.spent("patient", {"image": "renamed"})
    assert len(spent) == patients + 1 and set(spent.values()) == {Budget(epsilon, 1e-5)}
    assert store.patients.splits().keys() == {f"c{number}" for number in range(12)}
    with closing(sqlite3.connect(tmp_path / "lab/attempts.sqlite")) as sql:
        study, question = sql.execute("SELECT study, question FROM attempts WHERE state = 'opened'").fetchone()
    with pytest.raises(Refusal, match="already summed over other labs"):
        store.secagg_rounds.begin(SecAggRound(study, question, ("A", "B", "D"), "new"))


def test_a_lab_that_gave_exact_answers_before_it_blurred_still_knows(tmp_path):
    assert Store(shutil.copytree(STORED, tmp_path / "lab")).answers.first_audience("new") == "unknown"


def test_a_stopped_study_keeps_the_digest_that_its_approvals_and_charges_name():
    plan = Checkpoint(STORED).plan()
    assert Plan.model_validate_json(plan.model_dump_json()).digest() == plan.digest()
    assert plan.digest() == "32bafb4c242711836c31b1d4ea104818f5fb7acc85b1fea1db3f12fe3e8eab8e"
    with_heads = plan.settings.model_copy(update={"heads": fedsmear.settings("heads=[xgboost]").heads})
    assert plan.model_copy(update={"settings": with_heads}).digest() != plan.digest()


def test_stored_heads_predict_the_same():
    model = STORED.with_name("2") / "heads"
    members, pixels = (
        Bundle.load(model, torch.device("cpu")).model.members,
        fedsmear.pixels_for(model, STORED / "synthetic-cell.png"),
    )
    expected = [0.8084, 0.9144, 0.9865, 0.9996, 0.9188, 0.9835, 0.9983, 0.9986, 0.999, 0.9999, 0.9966]
    assert predict_each(members, pixels)[0, :, 0] == pytest.approx(expected, abs=2e-4)


def test_a_stored_detector_finds_the_same():
    (boxes,) = fedsmear.predict(STORED.with_name("2") / "detector", STORED / "synthetic-cell.png", min_score=0).boxes
    assert boxes[0, :5] == pytest.approx([7.24, 0.82, 48, 48, 0], abs=0.02) and boxes[0, 5] == pytest.approx(
        0.0097, abs=2e-4
    )


def test_a_stored_bundle_with_checksums_predicts_the_same():
    found = fedsmear.predict(STORED.with_name("3") / "model", STORED / "synthetic-cell.png")
    assert found.labels == ["Parasitized"] and found.probabilities[0, 0] == pytest.approx(0.91305, abs=1e-3)


def test_a_stored_adapted_bundle_predicts_and_marks_the_same(tmp_path):
    Image.new("RGB", (48, 48), "navy").save(tmp_path / "blank.png")
    found = fedsmear.predict(STORED.with_name("4") / "adapted", STORED / "synthetic-cell.png", tmp_path / "blank.png")
    assert found.probabilities[0, 0] == pytest.approx(0.95131, abs=1e-3) and found.unfamiliar.tolist() == [False, True]


def test_a_stored_graph_predicts_as_the_bundle_that_it_was_made_from():
    found = fedsmear.predict(STORED.with_name("7") / "model", STORED / "synthetic-cell.png")
    assert found.probabilities[0, 0] == pytest.approx(0.98974, abs=1e-3) and found.has_reference


def test_a_stored_rule_for_patients_opens_whole():
    model = STORED.with_name("5") / "model"
    assert fedsmear.predict(model, STORED / "synthetic-cell.png").probabilities[0, 0] == pytest.approx(
        0.98974, abs=1e-3
    )
    rule = Bundle.load(model, torch.device("cpu")).rule
    assert (rule.specificity, rule.healthy, rule.usual_cells) == (0.95, (1,), 12)
    assert (rule.sure.false.mean, rule.called.true.correlation) == pytest.approx((0.02193, 0.16292), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "surest", "result"),
    [("detector", [126.6, 68.7, 180.3, 119.6, 1], "positive"), ("proposals", None, "negative")],
)
@pytest.mark.parametrize("version", ["5", "7"])
def test_stored_detectors_find_the_same_cells_and_give_the_same_result(version, name, surest, result):
    found = fedsmear.predict(
        STORED.with_name(version) / name, STORED.with_name("5") / "P0_field.png", patient_pattern="^P0"
    )
    (patient,) = found.patients
    assert (patient["cells_called"], patient["cells_examined"], patient["result"]) == (2, 17, result)
    assert surest is None or found.boxes[0][0, :5] == pytest.approx(surest, abs=0.3)
