"""Real processes on loopback: a round trip, an 800 MB update, and the malaria study with and without kills."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from common import COMMAND, Targets, arguments

import fedsmear
from fedsmear.client.deploy.home import LabHome, LabSettings
from fedsmear.data.cache import PixelCache
from fedsmear.machine import usable_cores
from fedsmear.protocol.messages import Close, pack
from fedsmear.report.publish import read_results
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.simulation.dataset import FederatedDataset, index_dataset
from fedsmear.simulation.synthetic import write_smears
from fedsmear.transport.channel import Channel
from fedsmear.transport.superlink.control import SuperLinkGrid
from fedsmear.transport.superlink.control_socket import LinkDown, link_status
from fedsmear.transport.superlink.home import CoordinatorHome, CoordinatorSettings


def until(condition: Callable[[], object], seconds: float = 1800) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError
        time.sleep(0.5)


class Consortium:
    def __init__(self, folder: Path, sources: Sequence[Path], **policy: object) -> None:
        self.folder, self.processes = folder, {}
        self.labs = [f"lab {number + 1}" for number in range(len(sources))]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.hub = CoordinatorHome(folder / "hub")
        self.hub.create(CoordinatorSettings(address=address, classes=("Parasitized", "Uninfected")))
        homes = [LabHome(folder / name) for name in self.labs]
        for name, home, source in zip(self.labs, homes, sources, strict=True):
            settings = LabSettings(name=name, data={"root": source}, policy={"approval": False} | policy)
            home.create(settings)
            home.policy_file.write_text(settings.model_dump_json())
            self.hub.add(home.card())
        for home in homes:
            home.join(self.hub.federation())

    def spawn(self, name: str, *words: str) -> subprocess.Popen:
        threads = str(max(1, usable_cores() // len(self.labs)))
        with (self.folder / f"{name}.log").open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": threads, "NO_PROXY": "127.0.0.1"}
            self.processes[name] = subprocess.Popen([*COMMAND, *words], stdout=log, stderr=log, env=environment)
        return self.processes[name]

    def start(self, name: str) -> None:
        self.spawn(name, "coordinator" if name == "hub" else "lab", "start", "--home", str(self.folder / name))

    def run(self, name: str, *words: str) -> subprocess.Popen:
        return self.spawn(
            name,
            "coordinator",
            "run",
            "preset=malaria",
            "strategy=fedavg",
            *words,
            f"out={self.folder / name}",
            "--home",
            str(self.hub.folder),
        )

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def all_connected(self) -> bool:
        try:
            return all(lab["connected"] for lab in link_status(self.hub)["labs"].values())
        except LinkDown:
            return False

    @contextmanager
    def running(self) -> Iterator["Consortium"]:
        try:
            for name in ("hub", *self.labs):
                self.start(name)
            until(self.all_connected)
            yield self
        finally:
            for name in self.processes:
                self.kill(name)


def stain_labs(data: Path, folder: Path) -> list[Path]:
    """A manifest for each of four labs."""
    settings = fedsmear.settings(f"data.root={data}", "labs=4", "partition=stain")
    with closing(PixelCache(settings.image.size)) as cache:
        dataset = FederatedDataset(settings, index_dataset(settings), cache)
    manifests = [folder / f"lab-{number + 1}.csv" for number in range(4)]
    for number, manifest in enumerate(manifests):
        own = [
            record
            for record, lab in zip(dataset.inventory.records, dataset.allocation.labs, strict=True)
            if lab == number
        ]
        with manifest.open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *((record.path, record.label) for record in own)])
    return manifests


def round_trip(targets: Targets, group: Consortium) -> None:
    seconds = []
    with SuperLinkGrid(group.hub) as grid:
        for _ in range(20):
            started = time.perf_counter()
            replies = list(Channel(grid).exchange(dict.fromkeys(group.labs, pack(Close(study="0" * 16))), 60))
            seconds.append(time.perf_counter() - started)
            assert all(reply.outcome == "done" for _, reply, _ in replies)
    print(f"An empty round trip to four labs: median {median(seconds):.2f} s")
    targets.at_most("slowest of 20 round trips, seconds", max(seconds), 1)


def disturbed_study(targets: Targets, group: Consortium) -> None:
    def rounds(member: int) -> int:
        run = group.folder / "disturbed"
        return len(Checkpoint(run).state(member).history) if run.exists() else 0

    started = time.monotonic()
    assert group.run("calm").wait() == 0
    print(f"The undisturbed study took {(time.monotonic() - started) / 60:.1f} minutes")
    group.run("disturbed")
    until(lambda: rounds(0) >= 4)
    group.kill("lab 2")
    until(lambda: rounds(0) >= 7)
    group.start("lab 2")
    until(lambda: rounds(1) >= 4)
    group.kill("disturbed")
    group.kill("hub")
    group.start("hub")
    until(group.all_connected)
    assert group.spawn("disturbed", "resume", str(group.folder / "disturbed")).wait() == 0

    calm, disturbed = (read_results(group.folder / name) for name in ("calm", "disturbed"))
    print("Events:", json.dumps([entry["event"] for entry in disturbed["events"]]))
    assert disturbed["events"] and calm["test"]["overall"]["images"] == disturbed["test"]["overall"]["images"]
    first, second = (100 * run["test"]["overall"]["models"]["fused"]["accuracy"]["value"] for run in (calm, disturbed))
    print(f"Accuracy: undisturbed {first:.2f}%, disturbed {second:.2f}%")
    targets.at_most("difference, points", abs(first - second), 0.5)


def large_update(targets: Targets, folder: Path) -> None:
    """One real round of ConvNeXt-Large. One lab, and so no masks, for want of memory; masks are added in place."""
    write_smears(folder / "cells", patients=10, cells=2)
    with Consortium(folder, [folder / "cells"], secure_sums=False).running() as group:
        words = ("backbones=[ConvNeXtLarge]", "pretrained=false", "image.size=32", "privacy.secure_sums=false")
        study = group.run("run", *words, "train.rounds=1", "train.min_steps=1", "train.batch_size=2", "train.lr=1e-5")
        _, status, usage = os.wait4(study.pid, 0)
        assert status == 0
        peaks = {"coordinator run": usage.ru_maxrss}
        for name in ("hub", "lab 1"):
            facts = Path(f"/proc/{group.processes[name].pid}/status").read_text()
            peaks[name] = int(re.findall(r"VmHWM:\s+(\d+)", facts)[0])
    print("Peak memory:", ", ".join(f"{name} {kilobytes / 1e6:.1f} GB" for name, kilobytes in peaks.items()))
    sent = [
        entry["bytes"] for entry in LabHome(folder / "lab 1").store().releases.verified() if entry["kind"] == "train"
    ]
    targets.at_least("the update that got through, MB", sent[0] / 1e6, 780)
    shutil.rmtree(folder)


if __name__ == "__main__":
    given, all_targets = arguments(__doc__), Targets()
    given.out.mkdir(parents=True)
    out = given.out.resolve()
    large_update(all_targets, out / "large")
    with Consortium(out, stain_labs(given.data, out)).running() as consortium:
        round_trip(all_targets, consortium)
        disturbed_study(all_targets, consortium)
    all_targets.exit()
