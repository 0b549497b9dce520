"""The default study with 1 infected cell in 100, scored on the NIH cells of all other patients. Three seeds."""

import shutil
from collections import defaultdict
from pathlib import Path

from common import Targets, arguments, simulate

import fedsmear

SICK, WELL = "Parasitized", "Uninfected"
PATIENTS, CELLS, ONE_SICK_IN = 60, 25, 4


def copy(files: list[Path], folder: Path) -> None:
    for file in files:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.parent.name / file.name)


def write_folders(cells: Path, rare: Path, unseen: Path) -> None:
    """`rare` gets 25 healthy cells of each of 60 patients, and one infected cell of every fourth."""
    found: dict[str, dict[str, list[Path]]] = defaultdict(lambda: {SICK: [], WELL: []})
    for file in sorted(cells.glob("*/C*")):
        found[file.name.split("P")[0].split("T")[0]][file.parent.name].append(file)
    patients = [name for name, own in found.items() if min(map(len, own.values())) >= CELLS][:PATIENTS]
    for number, own in enumerate(map(found.pop, patients)):
        copy(own[WELL][:CELLS] + own[SICK][: number % ONE_SICK_IN == 0], rare)
    copy([file for own in found.values() for file in own[SICK] + own[WELL]], unseen)


def main() -> None:
    given, targets = arguments(__doc__), Targets()
    write_folders(given.data, given.out / "rare", given.out / "unseen")
    for seed in range(3):
        run = given.out / f"seed-{seed}"
        simulate(run, f"data.root={given.out / 'rare'}", f"seed={seed}")
        scores = fedsmear.evaluate(run / "model", given.out / "unseen")
        print(f"Seed {seed}: {scores['images']:,} cells of {scores['patients']} unseen patients")
        targets.at_least("sensitivity, %", 100 * scores["sensitivity"]["value"], 80)
        targets.at_least("specificity, %", 100 * scores["specificity"]["value"], 95)
    targets.exit()


if __name__ == "__main__":
    main()
