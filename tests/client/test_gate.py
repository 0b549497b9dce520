from dataclasses import replace

import pytest

from fedsmear.client.gate import Gate
from fedsmear.client.handlers import HANDLERS
from fedsmear.client.policy import Policy
from fedsmear.protocol.messages import Ask, Join, pack
from fedsmear.report.publish import read_results
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.study import coordinate
from fedsmear.tasks.classification.requests import Census, ValidationRows
from fedsmear.transport.embedded import EmbeddedGrid
from tests.helpers import federation_of, opened_study


def test_a_study_completes_when_a_lab_gives_only_sums(smears, tmp_path):
    with opened_study(smears, tmp_path, "backbones=[test_resnet@4,test_resnet@2]") as (_, _, gates):
        gates[1] = Gate(replace(gates[1].lab, policy=Policy(secure_sums=False)))
        with EmbeddedGrid(gates) as grid:
            coordinate(grid, tmp_path)
    results = read_results(tmp_path)
    assert results["fusion"]["validation"] == "counts"
    # The other two are not asked either: the total less theirs would be lab 2's.
    assert not any([*results["test"]["labs"].values(), *results["census"]["labs"].values()])
    assert "validation_rows" not in {entry["kind"] for entry in gates[0].lab.store.releases.verified()}
    assert (tmp_path / "report.html").read_text().count(">withheld<") == 6


def test_rows_cannot_be_had_by_calling_them_a_sum(smears, tmp_path):
    with opened_study(smears, tmp_path) as (initial, _, gates):
        gates[0].handle(pack(Join(plan=initial.plan)))
        ask = Ask(study=initial.plan.study, request=ValidationRows(), cohort=("lab 1", "lab 2", "lab 3"))
        text, arrays = gates[0].handle(pack(ask))
    assert "not a sum" in text and not arrays


def test_a_lab_upgraded_in_mid_study_answers_only_a_coordinator_of_its_version(smears, tmp_path, monkeypatch):
    with opened_study(smears, tmp_path, "labs=1") as (initial, _, (gate,)):
        ask = pack(Ask(study=initial.plan.study, request=Census(), cohort=("lab 1",)))
        gate.handle(pack(Join(plan=initial.plan)))
        for module in ("gate", "store"):
            monkeypatch.setattr(f"fedsmear.client.{module}.__version__", "99.0")
        text, arrays = gate.handle(ask)
        assert "has changed to fedsmear 99.0" in text and not arrays
        assert "not the coordinator's version" in gate.handle(pack(Join(plan=initial.plan))).text
        gate.handle(pack(Join(plan=initial.plan, version="99.0")))
        assert gate.handle(ask).arrays


def test_exception_text_stays_at_the_lab(smears, tmp_path, monkeypatch):
    def broken(*_):
        raise OSError("patient-4711.png")

    monkeypatch.setitem(HANDLERS.entries, Census, broken)
    with opened_study(smears, tmp_path, "labs=1") as (_, _, gates), federation_of(gates, tmp_path) as federation:
        with pytest.raises(StudyFailed, match="lab 1") as failure:
            federation.aggregate(Census())
    assert "4711" not in str(failure.value)
    assert "4711" in next(tmp_path.rglob("errors.log")).read_text()
