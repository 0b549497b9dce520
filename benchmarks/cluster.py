"""A Ray cluster of two nodes with no shared folder, and 1,000 simulated labs.

The nodes are network namespaces with no route out, so all but `scale` needs root and iproute2. Images are synthetic.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from common import COMMAND, Targets
from huggingface_hub.constants import HF_HUB_CACHE

from fedsmear.client.store import Store
from fedsmear.models.carried import FOLDER as CARRIED_WEIGHTS
from fedsmear.privacy.ledger import Ledger
from fedsmear.simulation.synthetic import write_smears

PARTS = ("cluster", "scale", "scale-ray")
HEAD, WORKER, PORT = "10.77.0.1", "10.77.0.2", 6379
ON_RAY = ("runtime=ray", f"ray.address={HEAD}:{PORT}")
SMALL = ("preset=demo", "partition=iid", "drift=false", "unfamiliar=false", "patients.specificity=null")
STUDY = (*SMALL, "pretrained=true", "backbones=[resnet18@4]", "labs=4", "train.rounds=4", "train.min_steps=4")
PLAIN = (*STUDY, "personal=head", "privacy.secure_sums=true", "strategy=scaffold")
PRIVATE = (*STUDY, "privacy.epsilon=8", "privacy.secure_sums=false", "privacy.head_rounds=30")
MANY = (
    *SMALL,
    "backbones=[test_resnet@4]",
    "image.size=16",
    "train.rounds=2",
    "train.min_steps=1",
    "train.batch_size=4",
)
# `ray start` looks up its route to a public address even when it is told its own, unless it thinks that it is alone.
RAY_START = """
import os, sys, ray._private.services as services, ray.scripts.scripts as scripts
services.get_node_ip_address = lambda address=None, own=sys.argv.pop(1): own
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
scripts.main()
"""
# Hides the name server and the folders before `--`, and then runs the rest.
HIDING = """
mount --bind /dev/null /etc/resolv.conf || exit
while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done
shift; exec "$@"
"""


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Cluster:
    """Two namespaces joined by a cable. The worker sees empty folders in place of `hidden`, and its own for Ray."""

    def __init__(self, hidden: list[Path], cleanup: ExitStack) -> None:
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        self._hidden = [*filter(Path.exists, hidden), self.folder / "ray", "/dev/shm"]
        self._names = {HEAD: f"fedsmear-head-{os.getpid()}", WORKER: f"fedsmear-worker-{os.getpid()}"}
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        (self.folder / "ray").mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
        for node, name in self._names.items():
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
            cleanup.callback(self.kill, node)
        ip(
            "-n",
            self._names[HEAD],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            self._names[WORKER],
        )
        for node, name in self._names.items():
            ip("-n", name, "address", "add", f"{node}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        self.start(HEAD, "--head", f"--port={PORT}", "--include-dashboard=false", "--num-cpus=1")

    def on(self, node: str) -> list[str]:
        """The words that make a command run on a node."""
        hiding = ["unshare", "--mount", "sh", "-c", HIDING, "sh", *map(str, self._hidden * (node == WORKER)), "--"]
        switches = ["env", "HF_HUB_OFFLINE=1", f"RAY_TMPDIR={self.folder}"]
        return ["ip", "netns", "exec", self._names[node], *hiding, *switches]

    def start(self, node: str, *options: str, first_on_path: Path | None = None) -> None:
        """Starts Ray on a node, and waits until it is up."""
        paths = os.pathsep.join(filter(None, [first_on_path and str(first_on_path), os.environ.get("PYTHONPATH")]))
        own = {"HOME": str(self.folder), "PYTHONPATH": paths, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        own["RAY_worker_niceness"] = "0"  # as on one machine
        words = ["start", "--block", f"--node-ip-address={node}", "--object-store-memory=500000000", *options]
        with (log := self.folder / f"{node}.log").open("w") as file:
            self._started[node] = process = subprocess.Popen(
                [*self.on(node), sys.executable, "-uc", RAY_START, node, *words],
                env=os.environ | own,
                cwd=self.folder,
                stdout=file,
                stderr=file,
            )
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None:
                sys.exit(f"Ray did not start on {node}:\n{log.read_text()}")
            time.sleep(0.2)

    def new_worker(self, cpus: int = 1, first_on_path: Path | None = None) -> None:
        self.kill(WORKER)
        self.start(WORKER, f"--address={HEAD}:{PORT}", f"--num-cpus={cpus}", first_on_path=first_on_path)

    def pids(self, *nodes: str) -> list[int]:
        return [int(pid) for node in nodes or self._names for pid in ip("netns", "pids", self._names[node]).split()]

    def kill(self, node: str) -> None:
        """Kills every process in a node's namespace, as a power cut would."""
        while pids := self.pids(node):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        if process := self._started.pop(node, None):
            process.wait()


@dataclass
class Ended:
    status: int
    said: str
    cost: dict[str, float]


def run(
    folder: Path, *words: str, cluster: Cluster | None = None, kill_when: Callable[[], bool] | None = None
) -> Ended:
    """Runs a command, on the head if there is a cluster. Its cost counts every process of both nodes."""
    log, started = folder.with_name(f"{folder.name}.log"), time.monotonic()
    before, gigabytes = {pid: cpu for pid, cpu, _ in usage(cluster.pids() if cluster else [])}, 0.0
    seconds, sampled = dict(before), started
    with log.open("w") as file:
        command = [*(cluster.on(HEAD) if cluster else []), *COMMAND, *words]
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder.parent)
    while process.poll() is None:
        if cluster and kill_when and kill_when():
            cluster.kill(WORKER)
            kill_when = None
        if time.monotonic() > sampled + 1:
            now, sampled = list(usage(cluster.pids() if cluster else [process.pid])), time.monotonic()
            seconds |= {pid: cpu for pid, cpu, _ in now}
            gigabytes = max(gigabytes, sum(memory for *_, memory in now) / 1e9)
        time.sleep(0.05)
    cpu = sum(seconds.values()) - sum(before.values())
    return Ended(process.returncode, log.read_text(), {"wall": time.monotonic() - started, "cpu": cpu, "gb": gigabytes})


def usage(pids: list[int]) -> Iterator[tuple[int, float, int]]:
    """Each process's CPU seconds, and the resident bytes that are its own: libraries would count many times."""
    for pid in pids:
        with suppress(psutil.Error):
            memory = (process := psutil.Process(pid)).memory_info()
            yield pid, sum(process.cpu_times()[:2]), memory.rss - memory.shared


def simulate(folder: Path, *words: str, **how: Cluster | Callable[[], bool] | None) -> Ended:
    shutil.rmtree(folder, ignore_errors=True)
    return run(folder, "simulate", *words, f"out={folder}", **how)


def finished(ended: Ended) -> Ended:
    if ended.status:
        sys.exit(f"A run failed:\n{ended.said}")
    return ended


def models_in(folder: Path) -> list[bytes]:
    """The shared model's files, the personal models' and the predictions."""
    files = [*folder.glob("model/*"), *folder.glob("labs/*/personal/*/*"), *folder.glob("*predictions.csv")]
    return [file.read_bytes() for file in sorted(files)]


def logs_in(folder: Path) -> dict[str, list[dict]]:
    """Each lab's release log, whose chain is verified."""
    return {file.parent.name: Store(file.parent).releases.verified() for file in folder.glob("labs/*/releases.sqlite")}


def check_plain(targets: Targets, out: Path, data: str, cluster: Cluster) -> None:
    def kinds(folder: Path) -> dict[str, list[str]]:
        return {lab: [entry["kind"] for entry in log] for lab, log in logs_in(folder).items()}

    one, whole, lost = out / "one-machine", out / "two-nodes", out / "lost-worker"
    cluster.new_worker()
    seen = subprocess.run([*cluster.on(WORKER), "find", out, HF_HUB_CACHE, "-type", "f"], capture_output=True).stdout
    targets.at_most("files of the data, the runs or the weights that the worker sees", len(seen.splitlines()), 0)
    finished(simulate(whole, *PLAIN, data, *ON_RAY, cluster=cluster))
    targets.at_least("two nodes give one machine's models, bit for bit", models_in(whole) == models_in(one), 1)
    targets.at_least("and its release logs, entry for entry", kinds(whole) == kinds(one), 1)

    def in_round_two() -> bool:
        return any(lost.glob("labs/*/cache/*/optimiser-0/2.asked"))

    ended = finished(simulate(lost, *PLAIN, data, *ON_RAY, cluster=cluster, kill_when=in_round_two))
    targets.at_least("the worker is killed in round 2, and the run says so", "worker was lost" in ended.said, 1)
    targets.at_least("and still gives the same models", models_in(lost) == models_in(one), 1)


def check_private(targets: Targets, out: Path, data: str, cluster: Cluster, patients: int) -> None:
    """Only the worker has the 2 CPUs that each lab asks for."""

    def in_training() -> bool:
        return any(folder.glob("labs/*/cache/*/draws/*/5-*"))

    folder = out / "private"
    cluster.new_worker(cpus=2)
    ended = simulate(folder, *PRIVATE, data, *ON_RAY, "ray.cpus=2", cluster=cluster, kill_when=in_training)
    targets.at_least("with no node left, a private run says so", told(ended, "No Ray node is left", "resume"), 1)
    other = cluster.folder / "other" / "fedsmear" / "version.py"
    other.parent.mkdir(parents=True)
    other.with_name("__init__.py").touch()
    for has, text in {"fedsmear 0.1": "__version__ = '0.1'", "no fedsmear": "raise ModuleNotFoundError"}.items():
        other.write_text(text)
        cluster.new_worker(2, other.parents[1])
        ended = run(folder, "resume", str(folder), cluster=cluster)
        targets.at_least(f"a node with {has} is named", told(ended, f"node {WORKER} has {has}."), 1)
    cluster.new_worker(cpus=2)
    finished(run(folder, "resume", str(folder), cluster=cluster))
    answers = defaultdict(list)
    for lab, log in logs_in(folder).items():
        for entry in (entry for entry in log if "draw" in entry):
            answers[lab, entry["draw"]["release"], entry["draw"]["number"]].append(entry["sha256"])
    print(f"After resuming, {sum(len(own) > 1 for own in answers.values())} of {len(answers)} draws were sent again.")
    targets.at_most("draws sent with two noises", sum(len(set(own)) > 1 for own in answers.values()), 0)
    (study,) = (ledger := Ledger(folder / "labs/ledger.sqlite")).costs()
    targets.at_least("patients charged, for one study", len(ledger.patients_of(study)), patients)


def told(ended: Ended, *words: str) -> bool:
    return bool(ended.status) and "Traceback" not in ended.said and all(word in ended.said for word in words)


def check_scale(targets: Targets, out: Path, sizes: list[int], cluster: Cluster | None) -> None:
    """Growth is linear if the largest study lies on the line through the smallest and the next largest."""
    name, costs = "scale-ray" if cluster else "scale", {}
    for labs in sizes:
        if not (data := out / f"cells-{labs}").exists():
            write_smears(data, patients=5 * labs, cells=2, size=16)
        words = (*MANY, f"labs={labs}", f"data.root={data}", *ON_RAY * bool(cluster))
        costs[labs] = cost = finished(simulate(out / f"{name}-{labs}", *words, cluster=cluster)).cost
        print(f"{name}, {labs} labs: {cost['wall']:.0f} s, {cost['cpu']:.0f} CPU s, {cost['gb']:.2f} GB", flush=True)
        (out / f"{name}.json").write_text(json.dumps(costs))
    low, middle, high = sizes[0], *sizes[-2:]
    for key in ("wall", "cpu", "gb"):
        line = costs[low][key] + (costs[middle][key] - costs[low][key]) * (high - low) / (middle - low)
        targets.at_most(f"{name}, {key} at {high} labs over the straight line", costs[high][key] / line, 1.2)


@contextmanager
def two_nodes(out: Path) -> Iterator[Cluster]:
    with ExitStack() as cleanup:
        yield Cluster([out, Path(HF_HUB_CACHE), Path(CARRIED_WEIGHTS).expanduser()], cleanup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the runs, which does not hold fedsmear")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--labs", nargs="+", type=int, default=[125, 250, 500, 1000], help="three or more, rising")
    given, targets = parser.parse_args(), Targets()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed then too
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # so that a lab has one thread, as it has on Ray
    if "cluster" in given.parts:
        if not (cells := out / "cells").exists():
            write_smears(cells, patients=40, cells=12, size=32)
        finished(simulate(out / "one-machine", *PLAIN, data := f"data.root={cells}"))
        with two_nodes(out) as cluster:
            check_plain(targets, out, data, cluster)
            check_private(targets, out, data, cluster, patients=40)
    if "scale" in given.parts:
        check_scale(targets, out, given.labs, None)
    if "scale-ray" in given.parts:
        with two_nodes(out) as cluster:
            cluster.new_worker()
            check_scale(targets, out, given.labs, cluster)
    targets.exit()


if __name__ == "__main__":
    main()
