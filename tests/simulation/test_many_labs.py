"""What a simulation does differently, or must not do more slowly, with many labs."""

import sqlite3

import pytest

import fedsmear
from fedsmear.privacy.filter import DEFAULT_CAP, Budget
from fedsmear.privacy.ledger import Charge, Ledger
from fedsmear.simulation.labs import uses_secure_sums


@pytest.mark.parametrize(
    ("words", "labs", "masked"),
    [((), 50, True), ((), 51, False), (("privacy.secure_sums=true",), 51, True), (("privacy.noise=shared",), 51, True)],
)
def test_masks_are_left_off_only_where_they_are_slow_and_nothing_rests_on_them(words, labs, masked):
    assert uses_secure_sums(fedsmear.settings("preset=private_basic", *words), labs) == masked


def test_charging_a_lab_does_not_read_the_other_labs_patients(tmp_path, monkeypatch):
    ledger, charge = Ledger(tmp_path / "ledger.sqlite"), Charge("study", "plan", "patient", Budget(1, 1e-6))
    connect, steps = sqlite3.connect, []

    def counting(*arguments, **named):
        sql = connect(*arguments, **named)
        sql.set_progress_handler(lambda: steps.append(1), 1)
        return sql

    def steps_to_charge(lab, patients):
        steps.clear()
        owners = {f"{lab}-image{number}": f"{lab}{number}" for number in range(patients)}
        ledger.reserve(charge, set(owners.values()), DEFAULT_CAP, owners)
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    _, early, _, late = (steps_to_charge(*each) for each in zip("ABCD", (5, 5, 500, 5), strict=True))
    assert late < 1.2 * early
