"""What a real lab keeps of a study. A failure to write its report is hidden from the coordinator, so look for it."""

import json

import pytest

from fedsmear.cli.main import main
from tests.golden.studies import observe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("study", "score", "skipped"), [("plain", "Balanced accuracy", False), ("detector", "Count error", True)]
)
def test_a_lab_writes_its_own_report_and_audits_its_model(study, score, skipped, tmp_path):
    observe(study, tmp_path)
    folder = min(tmp_path.rglob("scores.json")).parent
    assert json.loads((folder / "scores.json").read_text())["detects"] == (study == "detector")
    assert score in (folder / "report.html").read_text()
    assert ("nothing to compare" in (folder / "report.html").read_text()) == skipped
    assert main(["lab", "compare", "--home", str(folder.parents[1])]) == 0
    assert ("Gain from federating" in (folder / "report.html").read_text()) != skipped
    assert main(["lab", "audit", "--home", str(folder.parents[1]), "--effort", "0.01"]) == 0
    audit = json.loads((folder / "audit.json").read_text())
    assert ("Membership inference: it is built for classifiers only." in audit["not_tested"]) == skipped
    assert bool(audit["membership"]) != skipped
