"""The default study on labs that really differ: as members, as outsiders, and after `adapt`. Three seeds.

WHITE and MALARIA each hold a folder for each lab. The malaria labs are `chittagong` and `lahore`.
Runs and scores are kept in OUT, so a second call goes on where the first stopped.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from common import Targets, simulate

import fedsmear

FIELD_AS_PATIENT = r"data.patient_pattern=^(C\d+|F\d+)"
TARGETS = {
    "white cells, as members": 95,
    "white cells, as outsiders": 80,
    "white cells, as outsiders after adapt": 88,
    "lahore, as an outsider": 90,
    "lahore, as a member": 96,
    "chittagong, dealt to five labs": 96.6,
}


def balanced(scores: dict[str, Any]) -> float:
    return 100 * scores["balanced_accuracy"]["value"]


def by_lab(results: dict[str, Any]) -> dict[str, float]:
    return {lab: balanced(own["models"]["fused"]) for lab, own in results["test"]["labs"].items()}


class Seed:
    """One seed's studies. Each figure is by lab."""

    def __init__(self, given: argparse.Namespace, seed: int) -> None:
        self.given, self.seed, self.minutes = given, seed, []
        self.labs = sorted(folder.name for folder in given.white.iterdir() if folder.is_dir())

    def study(self, name: str, *words: str) -> tuple[dict[str, Any], Path]:
        results, cost = simulate(run := self.given.out / f"{name}-{self.seed}", f"seed={self.seed}", *words)
        self.minutes.append(cost["minutes"])
        return results, run

    def white(self, name: str, training: list[str]) -> tuple[dict[str, Any], Path]:
        numbers = [self.labs.index(lab) + 1 for lab in training]
        return self.study(name, f"data.root={self.given.white}", "partition=site", f"train_at={numbers}")

    def outside(self, model: Path, lab: Path, *words: str) -> float:
        """On all of a lab's images, none of which the model has seen with its label."""
        if not (kept := model.with_name(f"{model.name}-at-{lab.name}.json")).exists():
            kept.write_text(json.dumps(fedsmear.evaluate(model, lab, *words)))
        return balanced(json.loads(kept.read_text()))

    def without(self, lab: str, adapt: bool) -> float:
        _, run = self.white(f"without-{lab}", [other for other in self.labs if other != lab])
        if adapt and not (run / "adapted").exists():
            fedsmear.adapt(run / "model", self.given.white / lab, out=run / "adapted", unlabelled=True)
        return self.outside(run / ("adapted" if adapt else "model"), self.given.white / lab)

    def figures(self) -> dict[str, Callable[[], dict[str, float]]]:
        malaria = self.given.malaria

        def five_labs() -> tuple[dict[str, Any], Path]:
            return self.study("nih", f"data.root={malaria / 'chittagong'}", "labs=5", "partition=stain")

        def both() -> dict[str, float]:
            return by_lab(self.study("both", f"data.root={malaria}", "partition=site", FIELD_AS_PATIENT)[0])

        return {
            "white cells, as outsiders": lambda: {lab: self.without(lab, adapt=False) for lab in self.labs},
            "chittagong, dealt to five labs": lambda: {
                "all": balanced(five_labs()[0]["test"]["overall"]["models"]["fused"])
            },
            "lahore, as an outsider": lambda: {
                "lahore": self.outside(five_labs()[1] / "model", malaria / "lahore", FIELD_AS_PATIENT)
            },
            "lahore, as a member": lambda: {"lahore": both()["lahore"]},
            "white cells, as members": lambda: by_lab(
                self.study("white", f"data.root={self.given.white}", "partition=site")[0]
            ),
            "white cells, as outsiders after adapt": lambda: {lab: self.without(lab, adapt=True) for lab in self.labs},
            "white cells, each lab alone": lambda: {
                lab: by_lab(self.white(f"alone-{lab}", [lab])[0])[lab] for lab in self.labs
            },
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("white", "malaria", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--skip", nargs="+", default=[], help="words in the names of figures to leave out")
    given, found, minutes = parser.parse_args(), defaultdict(list), []
    for seed in (Seed(given, number) for number in given.seeds):
        for name, measure in seed.figures().items():
            if not any(word in name for word in given.skip):
                found[name].append(own := measure())
                print(
                    f"Seed {seed.seed}, {name}:",
                    ", ".join(f"{lab} {value:.2f}" for lab, value in own.items()),
                    flush=True,
                )
        minutes += seed.minutes
    targets = Targets()
    for name in [name for name in TARGETS if name in found]:
        targets.at_least(name, mean(mean(own.values()) for own in found[name]), TARGETS[name])
    members, alone = found["white cells, as members"], found["white cells, each lab alone"]
    for lab in alone[0] if alone and members else ():
        targets.at_least(
            f"{lab}, points over alone", mean(own[lab] for own in members) - mean(own[lab] for own in alone), 0
        )
    targets.at_most("slowest study, minutes", max(minutes), 10)
    targets.exit()


if __name__ == "__main__":
    main()
