"""The rows of timings.py: each command and API call, with its words and the rows that must run before it."""

import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import fedsmear

RECIPE = (
    "preset=demo",
    "backbones=[resnet10t@4,mobilenetv2_050@4]",
    "image.size=24",
    "train.rounds=2",
    "train.lr=0.01",
    "fusion.search.generations=10",
)
STUDY = (*RECIPE, "data.root=cells", "labs=3")
ONE_BACKBONE = "backbones=[resnet10t@4]"
DEPLOYED = (*RECIPE, ONE_BACKBONE, "privacy.secure_sums=false")  # one lab has nobody to share masks with
EFFORT = 0.02
NOT_TIMED = {
    "data fetch": "needs the internet",
    "weights": "needs the internet",
    "fedsmear.Hooks": "only holds your functions",
    "fedsmear.Step": "is handed to a hook, within `simulate`",
    "fedsmear.Round": "is handed to a hook, within `simulate`",
    "fedsmear.PaperTables": "is what `paper` returns",
}


@dataclass(frozen=True)
class Row:
    """A command's further words, or a call. It runs in its input's folder, after the rows that it `needs`."""

    name: str
    does: str | Callable[[], object] = ""  # a word in braces is one of `Scene`'s
    needs: tuple[str, ...] = ()
    grows: bool = True  # with the input. One that does not is timed once
    quick: bool = False  # it runs no model, so on the small input it should take under a second
    serves: str = ""  # until stopped, and has answered once it prints this
    variant: str = ""  # of a command that has several rows
    timed: bool = True

    @property
    def title(self) -> str:
        return self.name + f" ({self.variant})" * bool(self.variant)


def _stop_a_run() -> None:
    """Leaves a run that was killed as soon as it had begun."""

    def watch() -> None:
        until(Path("stopped/run.json").exists)
        os._exit(0)

    threading.Thread(target=watch).start()
    fedsmear.simulate(*STUDY, out="stopped")


def _resume() -> None:
    fedsmear.resume("stopped-too")


def _data() -> None:
    pixels = import_module("numpy").load("pixels.npy")
    fedsmear.check_data(fedsmear.Data(pixels, [row % 2 for row in range(len(pixels))]))


def _pixels() -> None:
    import_module("numpy").save("pixels.npy", fedsmear.pixels_for("run/model", *Path("new").glob("*/*")))


def _table() -> None:
    rows = ({"image": file.name, "class": file.parent.name, "share": 0.5} for file in Path("new").glob("*/*"))
    fedsmear.Table.from_dicts(rows).write("table.md")


def _calls() -> Iterator[Row]:
    f, ran = fedsmear, ("simulate",)
    yield Row("fedsmear.settings", lambda: f.settings(*STUDY), grows=False)
    yield Row("fedsmear.check_data", lambda: f.check_data("cells"))
    yield Row("fedsmear.simulate", lambda: f.simulate(*STUDY, out="api-run"))
    yield Row("fedsmear.resume", _resume, ("a copy of it",))
    yield Row("fedsmear.fuse", lambda: f.fuse("run", "fusion.target_sensitivity=0.9", "out=api-fused"), ran)
    yield Row("fedsmear.compare", lambda: f.compare(*STUDY, seeds=[0], baselines=["pooled"], out="api-compared"))
    yield Row("fedsmear.sweep", lambda: f.sweep(*STUDY, seeds=2, out="sweep"))
    yield Row("fedsmear.Sweep", lambda: f.Sweep("sweep").intervals, ("fedsmear.sweep",))
    yield Row("fedsmear.tables", lambda: f.tables("run", "api-tables"), ran)
    yield Row("fedsmear.results", lambda: f.results("run").headline, ran)
    yield Row("fedsmear.Result", lambda: f.results("run").predictions, ran, variant="predictions")
    yield Row("fedsmear.Table", _table)
    yield Row("fedsmear.predict", lambda: f.predict("run/model", "new"), ran)
    yield Row("fedsmear.evaluate", lambda: f.evaluate("run/model", "new"), ran)
    yield Row("fedsmear.adapt", lambda: f.adapt("run/model", "new", out="api-adapted"), ran)
    yield Row("fedsmear.calibrate", lambda: f.calibrate("run/model", "new", out="api-calibrated"), ran)
    yield Row("fedsmear.convert", lambda: f.convert("run/model", "api-converted"), ran, grows=False)
    yield Row("fedsmear.export", lambda: f.export("run/model", "api-export"), ran, grows=False)
    yield Row(
        "fedsmear.features_for", lambda: f.features_for("run/model", "resnet10t@4", *Path("new").glob("*/*")), ran
    )
    yield Row("fedsmear.pixels_for", _pixels, ran)
    yield Row("fedsmear.Data", _data, ("fedsmear.pixels_for",), variant="with check_data")
    yield Row("fedsmear.audit_run", lambda: f.audit_run("run", effort=EFFORT, out="api-audit"), ran)
    yield Row("fedsmear.paper", lambda: f.paper("backbones", "run", out="api-paper"), ran, variant="backbones")


def _simulating() -> Iterator[Row]:
    study, ran = shlex.join(STUDY), ("simulate",)
    yield Row("--help", grows=False, quick=True)
    yield Row("settings", study, grows=False, quick=True)
    yield Row("data synthetic", "drawn --patients {patients}")
    yield Row("data check", "cells", quick=True)
    yield Row("simulate", f"{study} out=run")
    yield Row("a stopped run", _stop_a_run, timed=False)
    yield Row("a copy of it", lambda: shutil.copytree("stopped", "stopped-too"), ("a stopped run",), timed=False)
    yield Row("resume", "stopped", ("a stopped run",))
    yield Row("fuse", "run fusion.target_sensitivity=0.9 out=fused", ran)
    yield Row("compare", f"{study} --seeds 0 --baselines pooled out=compared")
    yield Row("tables", "run --out tables", ran)
    yield Row("audit", f"run --effort {EFFORT} --out audit", ran)
    yield Row("predict", "run/model new", ran)
    yield Row("evaluate", "run/model new", ran)
    yield Row("adapt", "run/model new --out adapted", ran)
    yield Row("calibrate", "run/model new --out calibrated", ran)
    yield Row("convert", "run/model --out converted", ran, grows=False)
    yield Row("export", "run/model", ran, grows=False)
    yield Row("paper backbones", "run --out backbones", ran)
    yield Row("paper search", "run --seeds 0,1 --out search", ran)
    yield Row(
        "paper heads", f"{study} {ONE_BACKBONE} heads=[logistic_regression] --out heads", variant="with its study"
    )


def _deploying() -> Iterator[Row]:
    """One lab and its coordinator: a study that finishes, and a second that waits for approval."""
    study, lab, hub, ran = shlex.join(DEPLOYED), ("lab init",), ("coordinator add-lab",), ("coordinator run",)
    idle, decided = (*ran, "lab stop"), ("lab decline",)

    def quick(name: str, words: str = "", needs: tuple[str, ...] = lab, **more: Any) -> Row:
        return Row(name, words, needs, quick=True, **more)

    yield quick("coordinator init", "--address {address} --classes {classes}", (), grows=False)
    yield Row("lab init", "--name A --data cells --dp optional")
    yield quick("lab policy", "secure_sums=no approval=no --yes")
    yield quick(*hub, "lab/card.json --fingerprint {lab}", ("coordinator init", *lab), grows=False)
    yield quick("lab join", "coordinator/federation.json --fingerprint {federation}", hub)
    yield Row("coordinator cost", study, hub, grows=False)
    yield Row("coordinator start", needs=hub, serves="Listening", grows=False)
    yield Row("lab start", needs=("lab policy", "lab join", "coordinator start"), serves="Connected")
    yield Row("coordinator run", f"{study} out=deployed", ("lab start",))
    yield Row("lab policy", "approval=yes", lab, variant="approval", timed=False)
    yield Row("coordinator submit", study, ("lab start", "lab policy (approval)"), grows=False)
    yield Row(
        "a request", lambda: until(lambda: [*Path("lab").glob("*/*.asked")]), ("coordinator submit",), timed=False
    )
    yield quick("coordinator status", needs=("lab start",), grows=False)
    yield quick("lab status", needs=(*ran, "a request"))
    yield Row("coordinator stop", needs=("coordinator start",), grows=False)
    yield Row("lab stop", needs=("lab start",))
    yield quick("lab decline", "{code} --reason Busy", ("a request", "coordinator stop", "lab stop"))
    yield quick("lab approve", "{code}", decided)
    yield quick("lab leave", "{study} --yes", ("lab approve",))
    yield quick("lab decisions", needs=decided)
    yield quick("lab form", "{study}", decided)
    yield quick("lab studies", needs=ran)
    yield quick("lab log", needs=ran)
    yield quick("coordinator cancel", "{study}", ("a request", "coordinator stop"), grows=False)
    yield quick("coordinator resume", "{study}", ("coordinator cancel",), grows=False)
    yield quick("coordinator studies", needs=ran, grows=False)
    yield quick("coordinator data", needs=ran, grows=False)
    yield Row("coordinator console", needs=hub, serves="http://", grows=False)
    yield Row("lab console", needs=lab, serves="http://")
    yield Row("lab compare", needs=idle)
    yield Row("lab audit", f"--effort {EFFORT}", idle)
    yield Row("lab review", needs=idle)
    yield quick("lab models", needs=ran)
    yield Row("lab use", "{model} P1 new", idle)
    yield quick("lab pages", needs=("lab use",))
    yield quick("lab data")
    yield quick("lab keep", "{image}")
    yield quick("lab correct", "{image} {other_class}")
    yield quick("lab corrections", needs=("lab correct",))
    yield quick("lab undo", needs=("lab correct",))
    yield quick("lab patient", "{patient}")
    yield quick("lab withdraw", "{patient} --yes")
    yield quick("lab purge")
    yield quick("lab renew", "--yes", grows=False)
    yield quick("coordinator renew", needs=hub, grows=False)
    yield quick("coordinator revoke", "A", hub, grows=False)


ROWS = {row.title: row for row in (*_simulating(), *_calls(), *_deploying())}


def until(condition: Callable[[], object], seconds: float = 600) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError
        time.sleep(0.02)
