"""The default study on five stain labs: its time and accuracy against release 0.3.0's, and what compression costs.

Runs are kept in OUT, so a second call goes on where the first stopped.
"""

import argparse
from pathlib import Path
from statistics import mean
from typing import Any

from common import Targets, simulate


def accuracy(results: dict[str, Any]) -> float:
    return 100 * results["test"]["overall"]["models"]["fused"]["accuracy"]["value"]


def megabytes(results: dict[str, Any]) -> float:
    return max(lab["sent"] for lab in results["bytes"].values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the images that docs/benchmarks.md names")
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--earlier", type=Path, metavar="CLONE", help="a clone with release 0.3.0 checked out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given, targets = parser.parse_args(), Targets()

    def study(name: str, *words: str, clone: Path | None = None) -> tuple[float, float, float]:
        """The mean accuracy and megabytes from a lab, and the first seed's seconds."""
        common = f"data.root={given.data.resolve()}", "labs=5", "partition=stain", *words
        runs = [
            simulate(given.out.resolve() / f"{name}-{seed}", *common, f"seed={seed}", clone=clone)
            for seed in given.seeds
        ]
        for seed, (results, cost) in zip(given.seeds, runs, strict=True):
            figures = f"{accuracy(results):.2f}%, {megabytes(results):.1f} MB, {60 * cost['minutes']:.0f} s"
            print(f"{name}, seed {seed}: {figures}, {cost['gb']:.1f} GB", flush=True)
        each = [results for results, _ in runs]
        return mean(map(accuracy, each)), mean(map(megabytes, each)), 60 * runs[0][1]["minutes"]

    right, sent, seconds = study("default")
    if given.earlier:
        right_before, _, seconds_before = study("earlier", clone=given.earlier)
        targets.at_least("times as fast as 0.3.0", seconds_before / seconds, 2.5)
        targets.at_most("points behind 0.3.0", right_before - right, 0)
    thin_right, thin_sent, _ = study("thin", "compression=13")
    targets.at_least("times fewer bytes with compression", sent / thin_sent, 12)
    targets.at_most("points lost to compression", right - thin_right, 0.3)
    targets.exit()


if __name__ == "__main__":
    main()
