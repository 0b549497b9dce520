"""The report of a comparison. Runs with one seed score the same test patients, so their differences are paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from fedsmear.files import write_atomically, write_csv, write_json
from fedsmear.fusion.histograms import defined_mean, ratio
from fedsmear.report.jackknife import ByPatient, Estimate, estimate, left_out, variance
from fedsmear.report.metrics import FUSED
from fedsmear.report.page import TEMPLATES
from fedsmear.report.wording import cautions

FORMAT = 1
Run = Mapping[str, Any] | None  # None where a lab had too little data to train alone
VALIDATED_ALIKE = ("federated", "pooled", "no_augmentation")  # one model, on all validation images
TITLES = {
    "federated": "{}",
    "personal": "personal {}",
    "alone": "{} alone",
    "without": "all but {}",
    "pooled": "pooled",
    "no_augmentation": "no augmentation",
}


@dataclass(frozen=True)
class Arm:
    kind: str
    name: str = ""
    number: int = 0  # of the lab

    @property
    def title(self) -> str:
        return TITLES[self.kind].format(self.name)

    @property
    def folder(self) -> str:
        return f"{self.kind}-{self.number or self.name}".rstrip("-")


@dataclass(frozen=True)
class Marks:
    """For each test image of a run: its patient, its lab's name, and 1 where the model is right."""

    patients: np.ndarray  # numbered alike in every seed
    labs: np.ndarray
    right: np.ndarray  # NaN where the model is no longer on disk


def _summaries(runs: Sequence[Run], lab: str | None) -> list[Run]:
    tests = [run and (run["test"].get("personal") or run["test"]) for run in runs]
    return [test and (test["labs"][lab] if lab else test["overall"]) for test in tests]


def _accuracies(runs: Sequence[Run], lab: str | None) -> np.ndarray:
    """By seed, and NaN where there is no score."""
    return np.array([own and own["models"][FUSED]["accuracy"]["value"] for own in _summaries(runs, lab)], dtype=float)


def _left_out(by_seed: Sequence[Marks | None], lab: str | None, patients: int) -> np.ndarray | None:
    """Accuracy (1 + patients, seeds). A patient whom several seeds test is left out of all of them at once."""
    counts = np.zeros((patients, len(by_seed), 2))
    for seed, marks in enumerate(by_seed):
        if marks:
            own = marks.labs == (lab or marks.labs)
            for column, weights in enumerate((marks.right[own], None)):
                counts[:, seed, column] = np.bincount(marks.patients[own], weights, minlength=patients)
    if np.isnan(counts).any():
        return None
    return left_out(lambda rest: ratio(rest[..., 0], rest[..., 1]), (counts.sum(axis=0), ByPatient.dense(counts)))


def _mean_over_seeds(table: np.ndarray) -> np.ndarray:
    """A seed whose only patient is left out keeps its score, or the mean would move by the seeds' differences."""
    return defined_mean(np.where(np.isnan(table), table[0], table))


def _validation_loss(run: Mapping[str, Any]) -> float:
    kept = [own["history"][own["best_round"] - 1]["validation_loss"] for own in run["training"].values()]
    return mean(kept or [head["grid"][0]["loss"] for head in run["heads"].values()])


def publish_comparison(
    out: Path, runs: Mapping[Arm, list[Any]], marks: Mapping[Arm, Sequence[Marks | None]], seeds: list[int]
) -> dict[str, Any]:
    """Writes comparison.json, its table and its page. Scores are the runs' own, and `marks` give the intervals."""
    reference = next(iter(runs))
    first = runs[reference][0]
    everyone = 1 + max(own.patients.max(initial=0) for own in marks[reference] if own)

    def scored(arm: Arm, lab: str | None, against: Arm | None = None) -> Estimate:
        values, table = _accuracies(runs[arm], lab), _left_out(marks[arm], lab, everyone)
        if against:
            values, other = values - _accuracies(runs[against], lab), _left_out(marks[against], lab, everyone)
            table = None if table is None or other is None else table - other
        squares = np.nan if table is None else float(variance(_mean_over_seeds(table)))
        patients = max((own["patients"] for own in _summaries(runs[arm], lab) if own), default=0)
        return estimate(float(defined_mean(values)), squares, patients, -bool(against), linear=bool(against))

    def worst_lab(arm: Arm) -> float | None:
        """Of each seed, since another seed deals other patients to a lab."""
        by_lab = [_accuracies(runs[arm], lab) for lab in first["labs"]]
        worst = float(defined_mean(np.fmin.reduce(by_lab)))
        return None if np.isnan(worst) else worst

    arms: dict[str, Any] = {
        arm.title: {
            "kind": arm.kind,
            "folder": arm.folder,
            "accuracy": scored(arm, None),
            "by_seed": [None if np.isnan(value) else value for value in _accuracies(own, None).tolist()],
            "against_reference": scored(arm, None, reference),
            "labs": {lab: scored(arm, lab) for lab in first["labs"]},
            "worst_lab": worst_lab(arm),
            "validation_loss": mean(map(_validation_loss, own)) if arm.kind in VALIDATED_ALIKE else None,
        }
        for arm, own in runs.items()
    }
    # Validation scores the shared model only, so it cannot rank personal ones.
    ranked = [arm for arm in runs if arm.kind == "federated"] or [reference]
    winner = min(ranked, key=lambda arm: mean(map(_validation_loss, runs[arm])))
    results = {
        "format": FORMAT,
        "seeds": seeds,
        "labs": first["labs"],
        "reference": reference.title,
        "winner": winner.title,
        "arms": arms,
        "gains": {arm.name: scored(winner, arm.name, arm) for arm in runs if arm.kind == "alone"},
        "cautions": cautions({"notes": first["notes"]}),
    }
    write_json(out / "comparison.json", results)
    rows = (
        (title, lab, *score.values())
        for title, arm in arms.items()
        for lab, score in {"all": arm["accuracy"], **arm["labs"]}.items()
    )
    write_csv(out / "comparison.csv", ("arm", "tested_at", "accuracy", "low", "high"), rows)
    write_atomically(
        out / "report.html", TEMPLATES.get_template("comparison.html").render(results).encode(errors="replace")
    )
    return results
