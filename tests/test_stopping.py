"""Ctrl-C, and what a failed study says about its cause."""

import signal
import subprocess
import sys
import threading

import pytest

import fedsmear
from fedsmear import UserError
from fedsmear.cli.main import main
from fedsmear.data import decoding
from fedsmear.tasks.classification.coordinator import census
from fedsmear.tasks.classification.lab import training
from tests.helpers import TINY

STUCK = """
import sys, time
from fedsmear.cli import main
from fedsmear.stopping import resumable

def deaf(_):
    with resumable(lambda: "Go on somehow."):
        while True:
            try:
                print("busy", flush=True)
                time.sleep(600)
            except KeyboardInterrupt:
                pass

main._run, sys.argv[1:] = deaf, ["settings"]
main.main()
"""


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_ends_a_command_that_does_not_unwind():
    with subprocess.Popen(
        [sys.executable, "-c", STUCK],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and process.stderr.read() == b"fedsmear: stopped. Go on somehow.\n"
        finally:
            process.kill()


def test_a_python_caller_gets_the_interrupt_and_no_lab_trains_on(smears, tmp_path, monkeypatch):
    once, steps = threading.Lock(), []

    def augment(*arguments, real=training.augment):
        steps.append(1)
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return real(*arguments)

    monkeypatch.setattr(training, "augment", augment)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match=r"fedsmear resume '.*my run'"):
            fedsmear.simulate(*TINY, "train.min_steps=2000", f"data.root={smears}", f"out={tmp_path / 'my run'}")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(steps) < 2000 and not [thread for thread in threading.enumerate() if thread.name.startswith("lab")]


@pytest.mark.parametrize(
    ("command", "at", "advice"),
    [
        (["simulate"], (decoding, "decode"), ""),
        (["simulate", "folds=2"], (decoding, "decode"), ""),
        (["simulate", "folds=2"], (census, "take_census"), " Go on with `fedsmear resume {out}`."),
        (["compare"], (census, "take_census"), " Go on by giving the same command again, with out={out}"),
        (
            ["simulate", "-m", "seed=0,1"],
            (census, "take_census"),
            " Go on by giving the same command again, with out={out}",
        ),
    ],
)
def test_only_what_has_begun_is_offered_for_resuming(command, at, advice, smears, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(*at, interrupt)
    assert main([*command, *TINY, f"data.root={smears}", f"out={tmp_path}"]) == 130
    assert capsys.readouterr().err.splitlines()[-1] == "fedsmear: stopped." + advice.format(out=tmp_path)


def test_the_learning_rate_is_blamed_only_for_values_that_run_away(smears, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"(?s)(not finite|too large).*lower train\.lr"):
        fedsmear.simulate(*TINY, "train.lr=1e9", f"data.root={smears}", f"out={tmp_path / 'fast'}")
    monkeypatch.setattr(training, "augment", lambda *_: 1 / 0)
    with pytest.raises(UserError, match=r"ZeroDivisionError.*errors\.log") as failure:
        fedsmear.simulate(*TINY, f"data.root={smears}", f"out={tmp_path / 'broken'}")
    assert "train.lr" not in str(failure.value)
