import sqlite3
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsmear.errors import Refusal, UserError
from fedsmear.privacy.ledger import UNBOUNDED, Budget, Charge, Ledger, Trust
from fedsmear.spelling import has_one_spelling, plain_number

CAP = Budget(10, 1e-4)


def charge(study, epsilon=4, delta=1e-5, unit="patient"):
    return Charge(study, "plan", unit, Budget(epsilon, delta))


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.sqlite")


def test_budgets_add_up_for_each_patient(ledger):
    ledger.reserve(charge("a"), ["ann", "bob"], CAP)
    ledger.reserve(charge("a"), ["ann", "bob", "cy"], CAP)
    ledger.reserve(charge("b"), ["ann"], CAP)
    with pytest.raises(Refusal, match="only epsilon 2 and delta 8e-05 left"):
        ledger.reserve(charge("c"), ["new", "ann"], CAP)
    with pytest.raises(Refusal, match="delta"):
        ledger.reserve(charge("c", 1, 1e-4), ["bob"], CAP)
    assert {patient: spent.epsilon for patient, spent in ledger.spent("patient").items()} == {
        "ann": 8,
        "bob": 4,
        "cy": 4,
    }
    assert ledger.affording(charge("c"), ["ann", "bob", "new"], CAP) == {"bob", "new"}
    ledger.reserve(charge("c", 10), ["new"], CAP)
    assert [row[0] for row in ledger.studies_of("ann")] == ["a", "b"]


@pytest.mark.parametrize("name", ["p\0" + "7", 'p"7\\', "患者😀"])
def test_a_patient_is_held_to_the_cap_whatever_is_in_their_id(ledger, name):
    ledger.reserve(charge("a", 8), [name], CAP)
    with pytest.raises(Refusal, match="only epsilon 2"):
        ledger.reserve(charge("b", 8), [name], CAP)
    assert ledger.losing_bounds(Charge("c", "plan"), [name]) == 1


@pytest.mark.parametrize("earlier", [Charge("a", "plan"), charge("a", 1, unit="image")])
def test_no_dp_or_another_unit_leaves_no_bound(ledger, earlier):
    ledger.reserve(earlier, ["ann"], CAP)
    assert ledger.spent("patient") == {"ann": UNBOUNDED}
    with pytest.raises(Refusal, match="only epsilon 0"):
        ledger.reserve(charge("b", 0.1), ["ann"], CAP)


def test_a_study_id_cannot_be_reused_for_another_plan(ledger):
    ledger.reserve(charge("a"), ["ann"], CAP)
    with pytest.raises(Refusal, match="another plan"):
        ledger.reserve(Charge("a", "other", "patient", Budget(4, 1e-5)), ["ann"], CAP)


def test_it_records_whom_a_study_trusted(ledger):
    ledger.reserve(charge("a", 1), ["ann"], CAP)
    ledger.reserve(Charge("b", "plan", "patient", Budget(1, 1e-5), Trust("shared", 5, 1)), ["ann"], CAP)
    assert [ledger.trust(study) for study in "ab"] == [Trust("local", 1, 0), Trust("shared", 5, 1)]


def test_the_first_draw_wins(ledger):
    assert [ledger.drawn("a", "head/0", name) for name in (None, "first", "second", None)] == [None, *["first"] * 3]


def test_a_ledger_from_a_later_release_is_not_touched(tmp_path):
    sqlite3.connect(tmp_path / "later.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="Upgrade"):
        Ledger(tmp_path / "later.sqlite")


SPENDER = """
import sys, pathlib, secrets
from fedsmear.privacy.ledger import *
ledger = Ledger(pathlib.Path(sys.argv[1]))
while True:
    try:
        charge = Charge(secrets.token_hex(), "plan", "patient", Budget(1, 0))
        ledger.reserve(charge, [f"p{n}" for n in range(50)], Budget(int(sys.argv[2]), 1))
    except Refusal:
        break
    print("released", flush=True)
"""


def spender(folder, cap):
    return subprocess.Popen(
        [sys.executable, "-c", SPENDER, str(folder / "ledger.sqlite"), str(cap)], stdout=subprocess.PIPE
    )


def test_processes_at_once_never_pass_the_cap(tmp_path):
    processes = [spender(tmp_path, 40) for _ in range(3)]
    assert sum(process.communicate()[0].count(b"released") for process in processes) == 40


def test_a_kill_never_under_counts_or_charges_in_part(tmp_path):
    released = 0
    for kill in range(8):
        with spender(tmp_path, 10**6) as process:
            process.stdout.readline()
            time.sleep(0.003 * kill)
            process.kill()
            released += 1 + process.stdout.read().count(b"released")
        (spent,) = {each.epsilon for each in Ledger(tmp_path / "ledger.sqlite").spent("patient").values()}
        assert released <= spent <= released + kill + 1


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(["0", "7", "000", ".", ",", " ", "'", '="', "+", "-", "e", "e+", "/", "A"])).map("".join)
)
def test_no_name_that_can_be_respelt_is_taken_to_have_one_spelling(name):
    assert plain_number(name) == name or not has_one_spelling(plain_number(name))
