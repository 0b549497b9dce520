"""fedsmear, its peers and a bare loop on the same work, one after the other. The last line is the first ratio."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common import COMMAND, Targets
from peers.sizes import BATCH, LABS, RATE, ROUNDS, STEPS

from fedsmear.machine import usable_cores

PROGRAMS = Path(__file__).resolve().with_name("peers")
SAME = (
    "backbones=[resnet18]", f"labs={LABS}", f"train.rounds={ROUNDS}", f"train.min_steps={STEPS}",
    "train.local_epochs=0.01", f"train.batch_size={BATCH}", f"train.lr={RATE}", "augment=false", "drift=false",
    "strategy=fedavg",
)  # fmt: skip
TORCHRUN = ("-m", "torch.distributed.run", f"--nproc-per-node={usable_cores()}", "--master-addr=127.0.0.1")
PEERS = {
    "flower": ("plain Flower", [PROGRAMS / "plain_flower.py"]),
    "pfl": ("pfl-research", [*TORCHRUN, PROGRAMS / "pfl_research.py"]),
    "nvflare": ("NVIDIA FLARE", [PROGRAMS / "nvidia_flare.py"]),
}
# A network of its own, with only loopback. NVIDIA FLARE and torchrun listen on every interface.
OFFLINE = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "offline")
TIMES_FLOWER = {"bfloat16": 2.5, "float32": 2}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the images that docs/benchmarks.md names")
    parser.add_argument("out", type=Path, help="a folder for the runs")
    for option, (name, _) in PEERS.items():
        parser.add_argument(f"--{option}", type=Path, metavar="PYTHON", help=f"of an environment with {name}")
    parser.add_argument("--both-bare", action="store_true", help="also run the bare loop in float32")
    parser.set_defaults(flower=Path(sys.executable))
    return parser.parse_args()


def timed(name: str, out: Path, *command: object) -> dict[str, Any] | None:
    """A program's seconds from start to finish and its figures, or None if it fails. An earlier result is kept."""
    folder = out / name.replace(" ", "-")  # NVIDIA FLARE cannot have a space in its path
    if not (kept := folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        started = time.perf_counter()
        with (folder / "log.txt").open("w") as log:
            status = subprocess.call([*OFFLINE, *map(str, command)], cwd=folder, stdout=log, stderr=log)
        cost = {"seconds": time.perf_counter() - started}
        if status or not (figures := figures_in(folder)):
            print(f"{name} could not be run: see {folder / 'log.txt'}", flush=True)
            return None
        kept.write_text(json.dumps(cost | figures))
    result = json.loads(kept.read_text())
    steps = f", of which {result['steps']:.1f} s in steps" if "steps" in result else ""
    print(f"{name}: {result['seconds']:.1f} s{steps}; test accuracy {result['accuracy']:.1%}", flush=True)
    return result


def figures_in(folder: Path) -> dict[str, float]:
    if (file := folder / "run" / "metrics.json").exists():
        return {"accuracy": json.loads(file.read_text())["test"]["overall"]["models"]["fused"]["accuracy"]["value"]}
    return json.loads(file.read_text()) if (file := folder / "figures.json").exists() else {}


def warm_up(cells: Path) -> bool:
    """Fetches the weights, and reads the images and torch from disk. Returns whether the CPU has bfloat16."""
    for file in cells.glob("*/*"):
        file.read_bytes()
    code = (
        "import torch, workload, fedsmear.simulation.run; workload.Net(); print(torch.cpu._is_avx512_bf16_supported())"
    )
    return "True" in subprocess.check_output([sys.executable, "-c", code], text=True)


def main() -> None:
    given, targets = arguments(), Targets()
    cells, out = given.data.resolve(), given.out.resolve()
    paths = os.pathsep.join(map(str, (PROGRAMS, PROGRAMS.parents[1])))
    os.environ |= {"CELLS": str(cells), "SPLITS": str(out / "fedsmear-in-float32/run/splits.csv"), "PYTHONPATH": paths}
    precisions = list(TIMES_FLOWER) if warm_up(cells) else ["float32"]
    # Importing fedsmear has set the switches against telemetry.
    os.environ |= {"HF_HUB_OFFLINE": "1", "RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    ours, bare, peers = {}, {}, {}
    for kind in precisions:
        words = (*SAME, f"train.mixed_precision={kind == 'bfloat16'}", f"data.root={cells}", "out=run")
        ours[kind] = timed(f"fedsmear in {kind}", out, *COMMAND, "simulate", *words) or sys.exit(1)
    for option, (name, words) in PEERS.items():
        if not (python := getattr(given, option)):
            print(f"{name} was not run: give --{option}")
        elif result := timed(name, out, python.absolute(), *words):
            peers[name] = result
    for kind in precisions if given.both_bare else precisions[:1]:
        bare[kind] = timed(f"bare loop in {kind}", out, sys.executable, PROGRAMS / "bare_loop.py", kind) or sys.exit(1)

    flower = peers.get("plain Flower") or sys.exit(1)
    fastest = min(peers, key=lambda name: peers[name]["seconds"])
    for kind, own in ours.items():
        seconds, best = own["seconds"], max(each["accuracy"] for each in peers.values())
        targets.at_least(f"{kind}: times as fast as plain Flower", flower["seconds"] / seconds, TIMES_FLOWER[kind])
        if kind not in bare or peers[fastest]["seconds"] / 2 >= 1.1 * bare[kind]["seconds"]:
            targets.at_least(f"{kind}: times as fast as the fastest, {fastest}", peers[fastest]["seconds"] / seconds, 2)
        else:
            targets.at_most(f"{kind}: time over the bare loop's, the limit", seconds / bare[kind]["seconds"], 1.1)
        targets.at_least(f"{kind}: points of accuracy ahead of the best peer", 100 * (own["accuracy"] - best), -0.3)
    print(f"{flower['seconds'] / ours[precisions[0]]['seconds']:.2f}")
    targets.exit()


if __name__ == "__main__":
    main()
