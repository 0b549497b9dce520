"""Splits that overlap, or that one patient can move, planted in each place where splits are made."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fedsmear
from fedsmear.audit import splits as audited
from fedsmear.cli.main import main
from fedsmear.data import splits
from fedsmear.simulation import allocation
from tests.helpers import TINY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def private_run(smears, tmp_path_factory):
    out = tmp_path_factory.mktemp("splits") / "run"
    fedsmear.simulate(*TINY, "privacy.epsilon=4", "privacy.head_rounds=1", f"data.root={smears}", f"out={out}")
    return out


def faults_of(run, out, only="splits"):
    status = main(["audit", str(run), "--out", str(out), "--only", only])
    faults = json.loads((out / "audit.json").read_text())["faults"]
    assert status == 3 * bool(faults)
    return " ".join(faults)


def trains_on_the_test(make):
    def leaky(*given):
        made = make(*given)
        return replace(made, splits={**made.splits, "train": made.splits["test"]})

    return leaky


def test_sound_splits_pass(private_run, tmp_path):
    assert not faults_of(private_run, tmp_path)


def test_a_patient_in_two_splits_of_the_runs_list(private_run, tmp_path):
    listing = shutil.copytree(private_run, tmp_path / "run") / "splits.csv"
    listing.write_text(listing.read_text().replace(",test,", ",train,", 1))
    assert "splits.csv: train and test share 1 of its patients" in faults_of(listing.parent, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "where"), [(audited, "admit", "a simulation"), (audited, "load_dataset", "a real lab")]
)
def test_test_patients_who_also_train(owner, name, where, private_run, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, trains_on_the_test(getattr(owner, name)))
    assert f"not disjoint in {where}: train and test share" in faults_of(private_run, tmp_path)


def test_splits_by_rank_let_one_patient_move_another(private_run, tmp_path, monkeypatch):
    def by_rank(key, owners):
        ranks = np.unique(owners, return_inverse=True)[1]
        return ranks % 10 / 10 + 0.05

    monkeypatch.setattr(splits, "_places", by_rank)
    faults = faults_of(private_run, tmp_path)
    assert "In a simulation, removing one" in faults and "In a real lab, removing one" in faults


def test_a_fault_is_told_even_if_it_stops_a_later_audit(private_run, tmp_path, monkeypatch):
    monkeypatch.setattr(audited, "admit", trains_on_the_test(audited.admit))
    monkeypatch.setattr(allocation.Allocation, "fingerprint", lambda _: "other")
    assert "not disjoint" in faults_of(private_run, tmp_path, "splits,membership")
    assert "Membership inference: it could not run" in (tmp_path / "audit.html").read_text()
