"""Poisoning, drift and scale.

usage: federation.py CELLS IML OUT [poison|drift|scale]...
"""

import csv
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
from common import Targets, simulate
from PIL import Image

import fedsmear

SMALL = (
    "backbones=[resnet18@4]",
    "image.size=32",
    "labs=5",
    "partition=stain",
    "train.rounds=12",
    "train.local_epochs=0.1",
    "strategy=fedavg",
)
BATCH = 32


def accuracy(out: Path, name: str, *words: str) -> float:
    return 100 * simulate(out / name, *SMALL, *words)[0]["test"]["overall"]["models"]["fused"]["accuracy"]["value"]


def poison(targets: Targets, data: str, out: Path) -> None:
    clean = accuracy(out, "clean", data)
    for strategy in ("fedavg", "median", "trimmed_mean", "krum"):
        own = accuracy(
            out, f"poisoned-{strategy}", data, f"strategy={strategy}", "shift.poisoned=1", "shift.poison_scale=30"
        )
        check, points = (targets.at_least, 10) if strategy == "fedavg" else (targets.at_most, 1)
        check(f"{strategy}: {own:.2f}% against {clean:.2f}% clean; points lost", clean - own, points)


def cut_cells(iml: Path, folder: Path) -> list[list[Path]]:
    """A batch from each of 60 fields. Each cell is an ellipse on black, as the NIH cells are."""
    folder.mkdir(exist_ok=True)
    batches = []
    for field in json.loads((iml / "annotations.json").read_text())[::4][:60]:
        image, files = Image.open(iml / "IML_Malaria" / field["image_name"]), []
        for number, thing in enumerate(field["objects"][:BATCH]):
            x, y, width, height = (int(thing["bbox"][key]) for key in "xywh")
            down, across = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
            pixels = np.asarray(image.crop((x, y, x + width, y + height))) * (np.hypot(down, across) < 1)[..., None]
            files.append(folder / f"{field['image_name']}-{number}.png")
            Image.fromarray(pixels).save(files[-1])
        batches.append(files)
    return batches


def drift_run(cells: Path, out: Path) -> Path:
    run = out / "no-dp"  # as in heads.py and audit.py
    simulate(run, f"data.root={cells}", "backbones=[resnet18@8]", "strategy=fedavg", "labs=5", "partition=label")
    return run


def drift(targets: Targets, cells: Path, iml: Path, out: Path) -> None:
    run, patients, rng = drift_run(cells, out), defaultdict(list), np.random.default_rng(0)
    with (run / "splits.csv").open() as file:
        for row in csv.DictReader(file):
            if row["split"] == "test":
                patients[row["patient"]].append(cells / row["path"])
    unseen = [list(rng.permutation(own)[:BATCH]) for own in patients.values() for _ in range(2)]
    for name, batches, check, share in (
        ("IML", cut_cells(iml, out / "iml-cells"), targets.at_least, 95),
        ("unseen NIH patients", unseen, targets.at_most, 5),
    ):
        found = [fedsmear.predict(run / "model", *batch) for batch in batches]
        scores = np.percentile([each.drift for each in found], [0, 5, 50, 95, 100]).round(1)
        check(
            f"{name}, scores {scores}; percent of {len(found)} batches flagged",
            100 * mean(each.unlike_training for each in found),
            share,
        )


def scale(targets: Targets, cells: Path, out: Path) -> None:
    brief = ("backbones=[resnet18@8]", "train.rounds=1", "train.min_steps=1", "train.local_epochs=0.1")
    targets.at_most("100 labs, GB", simulate(out / "hundred", *brief, "labs=100", f"data.root={cells}")[1]["gb"], 4)
    with (out / "tenth.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((path, path.parent.name) for path in sorted(cells.resolve().glob("*/*"))[::10])]
        )
    few = simulate(out / "tenth", *SMALL, "train.min_steps=1", f"data.manifest={out / 'tenth.csv'}")[1]["minutes"]
    many = simulate(out / "whole", *SMALL, "train.min_steps=1", f"data.root={cells}")[1]["minutes"]
    targets.at_most(f"ten times the images, {60 * many:.0f} s against {60 * few:.0f} s; times as long", many / few, 11)


def main(cells: Path, iml: Path, out: Path, parts: list[str]) -> None:
    targets = Targets()
    if "poison" in parts:
        poison(targets, f"data.root={cells}", out)
    if "drift" in parts:
        drift(targets, cells, iml, out)
    if "scale" in parts:
        scale(targets, cells, out)
    targets.exit()


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:4]), sys.argv[4:] or ["poison", "drift", "scale"])
