"""The detector on three labs: against pooled training, on BCCD, against pycocotools, and under DP.

usage: detect.py IML BCCD OUT [federated|pooled|bccd|private]...
"""

import csv
import sys
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import numpy as np
from coco import coco_scores
from common import Targets, simulate

import fedsmear
from fedsmear.data.cache import PixelCache
from fedsmear.models.compute import choose_device
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.detector.matching import judged
from fedsmear.privacy.randomness import KeyStream
from fedsmear.runfolder import RunFolder
from fedsmear.simulation.dataset import FederatedDataset, index_dataset

PRIVATE = ("privacy.epsilon=8", "privacy.unit=image", "privacy.secure_sums=false")


def shown(name: str, summary: dict[str, Any], cost: object = "") -> dict[str, Any]:
    scores = summary["models"]["fused"]
    each = ", ".join(f"{label} {own['map50']['value']:.3f}" for label, own in scores["per_class"].items())
    print(f"{name}: AP@0.5 {each}; mAP@0.5:0.95 {scores['map']['value']:.3f} {cost}", flush=True)
    return scores


def infected(out: Path, iml: Path, labs: int) -> tuple[float, float]:
    """The mean AP of two seeds, and the slower one's minutes."""
    areas, minutes = [], []
    for seed in range(2):
        words = ("preset=detect", f"data.root={iml}", f"labs={labs}", f"seed={seed}")
        results, cost = simulate(out / f"iml-{labs}-{seed}", *words)
        scores = shown(f"{labs} labs, seed {seed}", results["test"]["overall"], cost)
        areas.append(scores["per_class"]["infected"]["map50"]["value"])
        minutes.append(cost["minutes"])
    return mean(areas), max(minutes)


def against_pycocotools(targets: Targets, run: Path) -> None:
    settings = fedsmear.settings(f"config={RunFolder(run).config}")
    bundle, ours = DetectorBundle.load(run / "model", choose_device("cpu")), fedsmear.resume(run)
    with closing(PixelCache(settings.image.size)) as cache, (run / "splits.csv").open() as file:
        tested = np.array([row["split"] == "test" for row in csv.DictReader(file)])
        fields = FederatedDataset(settings, index_dataset(settings), cache).images.subset(tested)
        found = [bundle.combination.boxes(bundle.find(field)) for field in fields.fields()]
    scored = zip(*map(judged, found, fields.boxes), strict=True)
    for metric, theirs in zip(("map50", "map"), coco_scores(*scored, len(bundle.classes)), strict=True):
        gap = abs(ours["test"]["overall"]["models"]["fused"][metric]["value"] - theirs)
        targets.at_most(f"{run.name}, {metric}: distance from pycocotools", gap, 0.005)


def main(iml: Path, bccd: Path, out: Path, parts: list[str]) -> None:
    targets = Targets()
    if "federated" in parts:
        area, minutes = infected(out, iml, 3)
        targets.at_least("AP@0.5 of infected", area, 0.8)
        targets.at_most("slower run, minutes", minutes, 25)
        against_pycocotools(targets, out / "iml-3-0")
    if "pooled" in parts:
        targets.at_most("behind pooled", infected(out, iml, 1)[0] - infected(out, iml, 3)[0], 0.05)
    if "bccd" in parts:
        results, cost = simulate(out / "bccd", "preset=detect", f"data.root={bccd}", "labs=3")
        targets.at_least("BCCD mAP@0.5", shown("BCCD", results["test"]["overall"], cost)["map50"]["value"], 0.85)
        against_pycocotools(targets, out / "bccd")
    if "private" in parts:
        words = ("preset=detect", f"data.root={iml}", "labs=3", *PRIVATE)
        with patch.object(KeyStream, "add_gaussian", lambda *_: None):  # no setting can do this
            silent = shown("noise off", fedsmear.simulate(*words, f"out={out / 'no-noise'}")["exact"]["overall"])
        targets.at_least("mAP@0.5 on the private path with the noise off", silent["map50"]["value"], 0.5)
        results, cost = simulate(out / "private", *words)
        shown("epsilon 8", results["exact"]["overall"], cost)
    targets.exit()


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:4]), sys.argv[4:] or ["federated", "pooled", "bccd", "private"])
