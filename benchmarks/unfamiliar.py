"""The shares of images that a finished run's model marks as unfamiliar.

usage: unfamiliar.py RUN FOREIGN...

It takes up to 1,000 of the run's own test images, and as many from each FOREIGN folder of another kind of image.
"""

import csv
import random
import sys
from pathlib import Path

from common import Targets

import fedsmear
from fedsmear.data.folders import find_files

IMAGES = 1000


def marked(run: Path, files: list[Path]) -> float:
    """The percentage of a sample of these images that the run's model marks."""
    sample = random.Random(0).sample(sorted(files), min(len(files), IMAGES))
    return 100 * float(fedsmear.predict(run / "model", *sample).unfamiliar.mean())


def unseen(run: Path) -> list[Path]:
    """The run's test images."""
    root = fedsmear.settings(f"config={run / 'config.yaml'}").data.root
    with (run / "splits.csv").open(encoding="utf-8") as file:
        return [root / row["path"] for row in csv.DictReader(file) if row["split"] == "test"]


def main(run: Path, *foreign: Path) -> None:
    targets = Targets()
    targets.at_most("unseen patients' images marked, %", marked(run, unseen(run)), 2)
    for folder in foreign:
        targets.at_least(f"{folder.name} marked, %", marked(run, find_files(folder)[0]), 95)
    targets.exit()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
