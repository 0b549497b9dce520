import getpass
import hashlib
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from fedsmear.audit.accounts import check_accounts
from fedsmear.client.deploy import decisions, studies
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.serve import lab_of
from fedsmear.client.gate import Gate
from fedsmear.client.handlers import handler_for
from fedsmear.client.release_log import Decision, Overtaken, ReleaseLog
from fedsmear.configs.description import Description
from fedsmear.errors import Refusal, UserError
from fedsmear.protocol.estimates import StageWork
from fedsmear.protocol.messages import Ask, Close, Join, Shelve
from fedsmear.tasks.classification.noised_requests import NoisedCensus
from fedsmear.tasks.classification.requests import Census, Validate
from tests.console.browsing import Browser, words
from tests.helpers import put
from tests.hospitals import Hospitals

FORMATS = Path(__file__).parents[1] / "formats"
TITLE = "<script>Säge & ${x}</script>"
DESCRIBED = Description(title=TITLE, asked_by="The institute", purpose="To screen films", ethics="REC 27/1")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Hospitals(tmp_path_factory.mktemp("labs"), "ABCD")


@pytest.fixture
def labs(made, tmp_path):
    twins = Hospitals.copy_of(made, tmp_path)
    twins.names = made.names
    return twins


def asked(labs, *settings, **changes):
    """A plan that waits at lab A, and its code."""
    if labs.home("A").settings().policy.approval is False:
        labs.edit("A", "approval: false", "approval: true")
    plan = labs.initial(*settings).plan.model_copy(update={"description": DESCRIBED} | changes)
    assert join(labs, plan).outcome == "waiting"
    return plan, labs.home("A").approvals.latest(plan.study).code


def join(labs, plan):
    """Through a new gate, as after a restart."""
    return put(labs.gate("A"), Join(plan=plan))[0]


def test_a_decline_holds_until_a_person_approves_and_tells_only_what_was_shared(labs, capsys):
    plan, code = asked(labs)
    assert labs.type("A", "decline", code) == 1 and "Give a reason" in capsys.readouterr().err
    assert labs.type("A", "decline", code, "--name", "The director", "--reason", "No consent") == 0
    assert not decisions.waiting_requests(labs.home("A"))
    labs.edit("A", "approval: true", "approval: false")
    for each in (plan, plan.model_copy(update={"description": Description(title="Another")})):
        reply = join(labs, each)
        assert (reply.outcome, reply.decision) == ("refused", "declined")
        assert "director" not in reply.model_dump_json() and "consent" not in reply.model_dump_json()
    labs.type("A", "decline", code, "--name", "The director", "--reason", "No\nconsent", "--share-reason")
    assert join(labs, plan).reason == "a person there declined the study, and said: No consent"
    assert labs.type("A", "approve", code) == 0 and join(labs, plan).outcome == "done"
    capsys.readouterr()
    assert [labs.type("A", command) for command in ("log", "status", "decisions", "studies")] == [0] * 4
    printed = capsys.readouterr().out
    assert f"approved by {getpass.getuser()}" in printed and "is intact" in printed and TITLE in printed


def test_an_approval_is_for_what_was_shown(labs):
    (plan, code), home = asked(labs), labs.home("A")
    other, other_code = asked(labs, study=plan.study, description=DESCRIBED.model_copy(update={"ethics": "None"}))
    stamp = decisions.read_request(home, code).stamp
    with pytest.raises(Overtaken):
        decisions.approve(home, other_code, stamp, "One")
    first = decisions.approve(home, code, stamp, "One")
    assert join(labs, other).outcome == "waiting"
    decisions.decline(home, other_code, "Two", "The reference changed")
    with pytest.raises(Overtaken):
        decisions.approve(home, code, stamp, "Three")
    with pytest.raises(Overtaken):  # as when both have passed the first check
        home.store().releases.decide(plan.study, Decision(verdict="approved", name="Three"), first.number)
    decisions.approve(home, other_code, decisions.read_request(home, other_code).stamp, "Two")
    assert join(labs, plan).outcome == "waiting" and "no longer stands" in decisions.form(home, first)


def test_the_receipt_does_not_give_the_name_away_and_covers_it(tmp_path):
    logs = [ReleaseLog(tmp_path / name) for name in "ab"]
    records = [log.decide("ab" * 8, Decision(verdict="declined", name="One")) for log in logs]
    entries = [{key: part for key, part in log.verified()[0].items() if key != "receipt"} for log in logs]
    assert hashlib.sha256(json.dumps(entries[0]).encode()).hexdigest() == records[0].receipt
    assert entries[0]["salt"] != entries[1]["salt"] and len(entries[0]["salt"]) == 32
    with closing(sqlite3.connect(tmp_path / "a")) as sql, sql:
        sql.execute("UPDATE entries SET entry = replace(entry, '\"One\"', 'Two')")
    with pytest.raises(UserError, match="was changed"):
        logs[0].verified()


def test_after_a_lab_leaves_the_others_go_on_and_no_difference_shows_it(labs, capsys):
    study = labs.joined()
    before = study.sum(Validate(member=0, round=1), study.weights)
    assert labs.type("A", "leave", study.plan.study) == 1 and "--yes" in capsys.readouterr().err
    assert labs.type("A", "leave", study.plan.study, "--yes") == 0
    with pytest.raises(Refusal, match="stopped its part"):
        study.sum(Census())
    with pytest.raises(Refusal, match="already summed over other labs"):
        study.sum(Validate(member=0, round=1), study.weights, labs="BCD")
    after = study.sum(Validate(member=0, round=2), study.weights, labs="BCD")
    assert before["images"] - after["images"] > len(study.held("A", "validation"))
    home = labs.home("A")
    assert join(labs, study.plan).decision == "left" and not (home.store().cache / study.plan.study).exists()
    assert labs.type("A", "approve", home.approvals.latest(study.plan.study).code) == 1
    assert not check_accounts(home.store().releases, home.store().ledger, [study.plan.study], None)["faults"]


def test_an_answer_that_has_left_is_opened_and_one_in_the_making_never_leaves(labs):
    study, home = labs.joined(), labs.home("A")

    def leaving(name):
        def census(context, request, attached):
            decisions.leave(labs.home(name), study.plan.study, "One")
            return handler_for(request, study.plan)(context, request, attached)

        return {Census: census}

    study.gates["D"] = Gate(lab_of(labs.home("D")), leaving("A"))  # the last to answer
    assert study.sum(Census())["images"].sum() == 400
    ask = Ask(study=study.plan.study, request=Census(), cohort=study.plan.labs, attempt="ab" * 16)
    reply, answer = put(Gate(lab_of(labs.home("B")), leaving("B")), ask)
    assert reply.decision == "left" and not answer and not reply.envelopes
    assert studies.find_study(home, study.plan.study).state == "left"


def test_progress_follows_the_stages():
    stages = [StageWork("a", {"x": 1}, 10), StageWork("b", {"y": 8, "z": 1}, 80), StageWork("c", {"w": 2, "z": 1}, 10)]
    assert studies.share_done(stages, Counter()) == (0, "a")
    assert studies.share_done(stages, Counter(x=5, y=4, z=1)) == (0.5, "b")
    assert studies.share_done(stages, Counter(x=1, y=2, w=1)) == (0.95, "c")  # it stopped early


def test_a_request_is_read_and_decided_in_the_console(labs):
    labs.joined("privacy.epsilon=1").sum(NoisedCensus())
    (plan, code), home = asked(labs), labs.home("A")
    browser, path = Browser("lab", home), f"/requests/{code}"
    assert TITLE in browser.read("/requests") and "<script>S" not in browser.get(path).text
    page, text = home.approvals.find(code).page.read_text(), browser.get(path).text
    assert all(line in text for line in page[page.index('<p class="lead">') : page.index("<h2>To appr")].splitlines())
    typed = {"stamp": decisions.read_request(home, code).stamp, "name": "The director", "verdict": "approve"}
    refused = browser.submit(path, **typed)
    assert refused.status_code == 400 and "10 patients lose" in words(refused) and "The director" in refused.text
    assert "Nothing was recorded" in words(browser.submit(path, **typed | {"stamp": "old"}, give_up_bounds="10"))
    assert "Approved by The director" in words(browser.submit(path, **typed, give_up_bounds="10"))
    assert join(labs, plan).outcome == "done"
    form = browser.read(f"/requests/decisions/{home.store().releases.last_decision(plan.study).number}")
    assert all(each in form for each in (TITLE, "REC 27/1", plan.digest(), "What will leave", "Signature", "That 10"))
    assert "We stopped our part" in words(browser.submit(f"/studies/{plan.study}/stop", name="The director"))
    assert {browser.get(each).status_code for each in ("/requests/x", "/requests/decisions/1", "/studies/x")} == {404}


def test_a_study_that_cannot_run_can_be_declined_but_not_approved(labs):
    (plan, code), browser = asked(labs, classes=("x", "y")), Browser("lab", labs.home("A"))
    assert "cannot run here" in browser.read(f"/requests/{code}") and labs.type("A", "approve", code) == 1
    browser.submit(f"/requests/{code}", verdict="decline", name="One", reason="Other classes", share_reason="yes")
    assert join(labs, plan).reason.endswith("Other classes")


def test_a_refusal_is_still_shown_once_the_study_is_called_off(labs):
    plan, browser = labs.initial("privacy.epsilon=40").plan, Browser("lab", labs.home("A"))
    assert (reply := join(labs, plan)).outcome == "refused"
    put(labs.gate("A"), Shelve(study=plan.study))
    assert "Cannot run here" in browser.read("/studies") and reply.reason in browser.read(f"/studies/{plan.study}")


def test_an_approved_study_that_is_called_off_is_no_longer_expected(labs):
    (plan, code), browser = asked(labs), Browser("lab", labs.home("A"))
    assert labs.type("A", "approve", code) == 0
    assert "Approved, not yet begun" in browser.read(f"/studies/{plan.study}")
    put(labs.gate("A"), Shelve(study=plan.study))
    assert "No longer asked for" in browser.read(f"/studies/{plan.study}")


def test_a_private_request_says_how_many_patients_it_takes(labs):
    _, code = asked(labs, "privacy.epsilon=1")
    assert "hopeless with fewer than" in Browser("lab", labs.home("A")).read(f"/requests/{code}")


def test_the_coordinators_class_names_cannot_steer_the_terminal(labs, capsys):
    asked(labs, classes=("x\x1b[2J", "y\nWaiting for approval"))
    assert labs.type("A", "status") == 0
    printed = capsys.readouterr().out
    assert "cannot run here" in printed and "\x1b" not in printed and "\nWaiting" not in printed


def test_a_damaged_request_of_an_earlier_study_holds_up_no_other(labs):
    (plan, code), home = asked(labs), labs.home("A")
    (home.folder / "results" / plan.study).mkdir(parents=True)
    home.approvals.find(code).page.with_suffix(".json").write_text("{")
    asked(labs)
    assert f"Study {plan.study}" in Browser("lab", home).read("/studies")


def test_a_studys_pages_follow_it_and_its_traffic_was_foreseen(labs):
    home, browser = labs.home("A"), Browser("lab", labs.home("A"))
    assert "No study yet" in browser.read("/studies")
    begun = labs.joined()
    begun.sum(Census())
    (running,) = [each for each in studies.all_studies(home) if each.state == "running"]
    assert running.progress.stage == "training" and "Running" in browser.read("/studies")
    put(begun.gates["A"], Close(study=begun.plan.study))
    measured = labs.run()["bytes"]["A"]
    finished, ended = studies.all_studies(home)
    assert (finished.state, ended.state) == ("finished", "ended")
    assert "running" not in {each.state for each in studies.all_studies(home)}
    for way, count in measured.items():
        assert getattr(finished.shown.expense, way) == pytest.approx(count, abs=150_000)
    own = [entry for entry in home.store().releases.verified() if entry["study"] == finished.id]
    assert sum(total.bytes for total in finished.totals()) == sum(entry["bytes"] for entry in own)
    assert "Compare now" in browser.read(f"/studies/{finished.id}")
    assert "Masked" in browser.read(f"/studies/{finished.id}/log")
    assert "own exact scores" in browser.read(f"/studies/{finished.id}/report")
    assert labs.type("A", "leave", finished.id, "--yes") == 1
    (finished.results / "scores.json").unlink()  # as in the moment after the model is saved
    assert '<div id="study" data-live>' in browser.get(f"/studies/{finished.id}").text


def test_a_stored_decision_and_request_open_whole(tmp_path):
    home = LabHome(shutil.copytree(FORMATS / "decisions-1", tmp_path / "lab"))
    study = studies.find_study(home, "e677cea9d41d0ba1")
    assert (study.decision.verdict, study.decision.name) == ("approved", "Head of laboratory")
    assert study.decision.receipt == home.store().releases.verified()[1]["receipt"]
    assert (study.decision.terms, study.shown.description.ethics) == (study.shown.terms, "REC 27/0142")
    assert (study.shown.expense.sent, study.seconds_taken()) == (120_730_820, 105)


def test_the_studies_of_an_earlier_release_are_listed(tmp_path):
    home = LabHome.open(shutil.copytree(FORMATS / "1", tmp_path / "lab"))
    entries, browser = home.store().releases.verified(), Browser("lab", home)
    (study,) = studies.all_studies(home)
    assert len(study.entries) == len(entries) and "Epsilon 8" in browser.read("/studies")
    assert "Head gradient" in browser.read(f"/studies/{study.id}")
