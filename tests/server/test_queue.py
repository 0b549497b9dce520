"""The register and the queue, with a trivial command standing in for a study's process."""

import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from fedsmear.cli.main import main
from fedsmear.errors import UserError
from fedsmear.protocol.messages import Join, Remind, Reply, Shelve
from fedsmear.runfolder import RunFolder
from fedsmear.server.deploy import notices, run, studies, tracking
from fedsmear.server.deploy.progress import Progress, Tracker
from fedsmear.server.deploy.queue import MOST_CRASHES, Queue
from fedsmear.server.deploy.register import Register, now
from fedsmear.server.deploy.tracking import StoodAside, tracked
from fedsmear.server.deploy.turn import take_turn
from fedsmear.stopping import stop_if_cancelled
from fedsmear.transport.embedded import EmbeddedGrid
from fedsmear.transport.superlink.control_socket import LinkDown
from fedsmear.transport.superlink.home import CoordinatorHome
from tests.console.browsing import Browser
from tests.coordinator import LABS, PLAN, add_study, new_register
from tests.helpers import TINY, put
from tests.hospitals import Hospitals

STUDY = [word for word in TINY if not word.startswith("labs=")]
PRIVATE = {"epsilon": 3, "delta": 1e-5, "unit": "patient"}


@pytest.fixture
def register(tmp_path):
    return new_register(tmp_path / "hub")


def states(register):
    return [study.state for study in register.studies()]


def command(register, *words):
    return main(["coordinator", *map(str, words), "--home", str(register.home.folder)])


def test_a_study_that_is_killed_goes_on_unless_it_was_cancelled_or_run_by_hand(register):
    for _ in range(3):
        add_study(register)
    register.change(3, state="stopped", in_queue=False)
    for number, for_queue in ((1, True), (2, True), (3, False)):
        with pytest.raises(KeyboardInterrupt), tracked(register, number, for_queue):
            assert register.get(number).state == "running" and Queue(register).next_study() is None
            if number == 2:
                studies.cancel(register, 2)
            raise KeyboardInterrupt
    assert states(register) == ["queued", "cancelled", "stopped"] and Queue(register).next_study().id == 1
    with pytest.raises(UserError, match="is cancelled"), tracked(register, 2, for_queue=True):
        pass
    assert [studies.queue_again(register, number).state for number in (2, 3)] == ["queued"] * 2


def test_only_a_studys_own_failure_ends_it(register):
    for lab, error in (("approved", UserError("Too few.")), ("declined", UserError("No.")), ("asked", LinkDown())):
        with pytest.raises(UserError), tracked(register, add_study(register).id, for_queue=True) as tracker:
            tracker.begin(PLAN, LABS, None)
            tracker.lab("Oslo", lab)
            raise error
    assert states(register) == ["failed", "declined", "queued"] and Queue(register).next_study().id == 3
    assert register.get(1).reason == "Too few."
    anew = studies.queue_without_declined(register, 2)
    assert (anew.id, anew.labs) == (4, ("Lima", "Pune é")) and studies.queue_without_declined(register, 2) == anew
    with pytest.raises(UserError, match="No lab has declined"):
        studies.queue_without_declined(register, 1)


def test_cancelling_reaches_a_study_in_a_terminal(register, monkeypatch):
    monkeypatch.setattr(tracking, "LOOK_SECONDS", 0.01)
    with pytest.raises(UserError, match="was cancelled"), tracked(register, add_study(register).id):
        assert command(register, "cancel", 1) == 0
        for _ in range(3000):
            stop_if_cancelled()
            time.sleep(0.01)
    stop_if_cancelled()
    assert states(register) == ["cancelled"]


def test_a_process_is_ended_by_cancelling_and_given_up_if_it_keeps_crashing(register):
    threading.Timer(0.1, studies.cancel, (register, (first := add_study(register)).id)).start()
    Queue(register, ["sh", "-c", "read line"]).give_turn(first)
    crashing, second = Queue(register, ["sh", "-c", "kill -9 $$"]), add_study(register)
    for _ in range(MOST_CRASHES):
        assert crashing.next_study() == second
        crashing.give_turn(second)
    assert states(register) == ["cancelled", "failed"] and "was killed" in register.get(2).reason


def test_a_studys_process_does_not_outlive_the_coordinator():
    code = "import time; from fedsmear.server.deploy.turn import end_with_parent; end_with_parent(); time.sleep(100)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdin.close()
        assert child.wait(60) == 1 and not child.stderr.read()


def test_studies_added_at_once_get_a_number_each_and_a_key_counts_once(register):
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda n: Register(register.home).add({}, key=f"k{n % 5}"), range(20)))
    assert len({(study.id, study.key) for study in added}) == len(register.studies()) == 5


def stood_aside(register):
    add_study(register)
    with pytest.raises(StoodAside), tracked(register, 1, for_queue=True) as tracker:
        tracker.begin(PLAN, LABS, None)
        for lab, state in zip(LABS, ("approved", "waiting", "waiting"), strict=True):
            tracker.lab(lab, state)
        tracker.waited(1000)  # with nothing behind it, it waits on
        add_study(register)
        tracker.waited(2000)
    assert states(register) == ["waiting", "queued"] and Queue(register).next_study().id == 2


def notify(register, monkeypatch, **replies):
    """One pass of the messenger. Returns what it sent, and to whom."""
    sent = []
    answers = {lab: replies[lab[:4]] for lab in LABS if lab[:4] in replies}
    monkeypatch.setattr(notices.Messenger, "send", lambda _, *call: sent.append(call) or answers)
    notices.Messenger(register).work()
    return sent


def test_a_study_that_waits_stands_aside_until_it_is_approved(register, monkeypatch):
    stood_aside(register)
    assert notify(register, monkeypatch, Oslo=Reply(), Pune=Reply(outcome="waiting")) == [
        (Remind(study=PLAN), LABS[1:])
    ]
    assert studies.doing(register.get(1), Progress.of(register, 1)) == "waiting for Pune é"
    assert notify(register, monkeypatch, Pune=Reply()) == [(Remind(study=PLAN), LABS[2:])]
    assert Queue(register).next_study().id == 1


def test_a_study_without_privacy_does_not_pass_a_private_one_at_the_same_lab(register):
    add_study(register, privacy=PRIVATE)
    add_study(register)
    with pytest.raises(StoodAside), tracked(register, 1, for_queue=True) as tracker:
        tracker.waited(1000)
        assert "It waits until study 1" in Browser("coordinator", register.home).read("/studies/2")
        add_study(register, labs=["Elsewhere"])
        tracker.waited(2000)
    assert Queue(register).next_study().id == 3
    studies.cancel(register, 1)
    assert Queue(register).next_study().id == 2


@pytest.mark.parametrize(("privacy", "state"), [(PRIVATE, "queued"), (PRIVATE | {"epsilon": None}, "waiting")])
def test_a_study_that_stands_aside_is_asked_anew_once_patients_have_a_bound_to_lose(register, privacy, state):
    stood_aside(register)
    with tracked(register, add_study(register, privacy=privacy).id) as tracker:
        tracker.stage("census", ["census"])
    assert register.get(1).state == state


def test_a_decline_ends_a_study_that_stands_aside(register, monkeypatch):
    stood_aside(register)
    notify(register, monkeypatch, Oslo=Reply(outcome="refused", decision="declined", reason="no"))
    assert studies.doing(register.get(1), Progress.of(register, 1)) == "declined by Oslo"
    assert notify(register, monkeypatch) == [(Shelve(study=PLAN), LABS)]


def test_labs_hear_that_a_study_is_off_even_if_they_were_away(register, monkeypatch):
    stood_aside(register)
    register.change(1, waiting_since=now() - timedelta(days=2))
    notify(register, monkeypatch)
    assert "waited in vain for Oslo, Pune é" in register.get(1).reason
    studies.cancel(register, 2)  # which no lab has heard of
    assert notify(register, monkeypatch, Oslo=Reply()) == [(Shelve(study=PLAN), LABS[1:])]
    assert notify(register, monkeypatch, Pune=Reply()) == [(Shelve(study=PLAN), LABS[2:])]
    assert not notify(register, monkeypatch) and states(register) == ["failed", "cancelled"]


def test_a_lab_keeps_a_study_on_its_list_while_it_is_reminded(tmp_path, monkeypatch):
    labs = Hospitals(tmp_path, approval=True)
    plan, gate, home = labs.initial().plan, labs.gate("A"), labs.home("A")
    assert [put(gate, each)[0].outcome for each in (Join(plan=plan), Remind(study=plan.study))] == ["waiting"] * 2
    later = time.time() + 600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        (request,) = home.approvals.waiting(home.settings().policy)
    for verdict, outcome in (("decline", "refused"), ("approve", "done")):
        assert labs.type("A", verdict, request.code, "--reason", "so") == 0
        assert put(gate, Remind(study=plan.study))[0].outcome == outcome


def test_turns_run_every_fold_and_end_when_too_few_labs_are_left(tmp_path, monkeypatch):
    labs, register = Hospitals(tmp_path, patients=20, cells=6), new_register(tmp_path / "hub", "ABC")
    for name in labs.names:  # half of so small a lab is below the floor
        labs.edit(name, "min_images: 50\n  min_patients: 5", "min_images: 4\n  min_patients: 2")
    monkeypatch.setattr(run, "_check_connections", lambda *_: None)
    monkeypatch.setattr(run, "SuperLinkGrid", lambda _, names: EmbeddedGrid([labs.gate(name) for name in names]))
    for more in ("folds=2", "seed=1"):
        assert command(register, "submit", *STUDY, "train.rounds=1", more) == 0
    take_turn(register, 1)
    monkeypatch.setattr(Tracker, "round", lambda own, *_: labs.type("B", "leave", own.progress.study, "--yes"))
    take_turn(register, 2)
    assert states(register) == ["finished", "failed"] and list(studies.models(register)) == ["1-fold-1", "1-fold-2"]
    assert "too few are left" in register.get(2).reason and Progress.of(register, 2).labs_that("left") == ["B"]

    register.get(2).run.rename(tmp_path / "moved")
    take_turn(register, studies.queue_again(register, 2).id)
    assert "no longer at" in register.get(2).reason
    assert main(["resume", str(tmp_path / "moved")]) == 1
    assert [study.run.name for study in register.studies() if study.has_run] == ["run", "moved"]


def test_progress_keeps_the_latest_round_of_a_long_history(register):
    tracker = Tracker(register, add_study(register).id)
    tracker.round("net", [{"round": n, "loss": 1 / n, "labs": ["A"], "gap": None} for n in range(1, 1001)], 1000, 2000)
    ((figure, curves),) = Progress.of(register, 1).curves.items()
    assert figure == "loss" and len(curves["net"]) == 200 and curves["net"][-1] == (1000, 0.001)


def test_a_folder_that_is_gone_or_is_another_runs_does_not_break_the_list(register, tmp_path, capsys):
    register.change(add_study(register, tmp_path / "run").id, state="finished")
    with RunFolder(tmp_path / "run").creating({}, key="another"):
        pass
    (register.folder_of(add_study(register).id) / "study.json").write_text("{")
    add_study(register, title="Third")
    assert command(register, "studies") == command(register, "studies", 1) == 0
    assert (printed := capsys.readouterr().out).count("moved or deleted") == 2 and "Third" in printed
    assert re.search(r"2 +damaged .*study.json", printed)
    assert "Study 2 is damaged" in Browser("coordinator", register.home).read("/studies")
    assert command(register, "studies", 2) == command(register, "cancel", "../1") == command(register, "cancel", 1) == 1


def test_submit_refuses_bad_settings_at_once_and_cost_asks_nobody(register, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for wrong in ("labs=[Rome]", "backbones=[nothing]", "train.round=3", "quorum=4", "start_from=nowhere", "out=hub"):
        assert command(register, "submit", *STUDY, wrong) == 1
    assert command(register, "cost", *STUDY, "folds=2") == 0 and not register.studies()
    assert "no differential privacy" in capsys.readouterr().out
    assert [command(register, "submit", *STUDY, "out=run") for _ in range(2)] == [0, 1]
    assert "is not running" in capsys.readouterr().out
    assert [(study.run, study.labs) for study in register.studies()] == [(tmp_path / "run", LABS)]


def test_a_stored_register_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/studies-1", tmp_path / "studies")
    (study,) = (register := Register(CoordinatorHome(tmp_path))).studies()
    progress = Progress.of(register, study.id)
    assert (study.state, study.labs, study.run) == ("finished", LABS, tmp_path / "studies/3/run")
    assert progress.labs_that("approved") == list(LABS) and len(progress.curves["train_loss"]["test_resnet@4"]) == 12
