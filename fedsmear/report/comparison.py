"""The report of a comparison. Runs with one seed score the same test patients, so their differences are paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from fedsmear.files import write_csv, write_json
from fedsmear.fusion.histograms import defined_mean, ratio
from fedsmear.report.jackknife import ByPatient, Estimate, estimate, left_out, variance
from fedsmear.report.metrics import BALANCED, FUSED, mean_recall
from fedsmear.report.page import write_page
from fedsmear.report.task_report import report_for

FORMAT = 1
COLUMNS = ("arm", "tested_at", "accuracy", "low", "high", BALANCED, "balanced_low", "balanced_high")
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
    """One way of training in a comparison: a strategy, a lab alone, all but one lab, or pooled data."""

    kind: str
    name: str = ""
    number: int = 0  # of the lab

    @property
    def title(self) -> str:
        """Its name in the report."""
        return TITLES[self.kind].format(self.name)

    @property
    def folder(self) -> str:
        """The name of the folder of its runs."""
        return f"{self.kind}-{self.number or self.name}".rstrip("-")


@dataclass(frozen=True)
class Marks:
    """For each test image of a run: its patient, its lab's name, 1 where the model is right, and its class."""

    patients: np.ndarray  # numbered alike in every seed
    labs: np.ndarray
    right: np.ndarray  # NaN where the model is no longer on disk
    labels: np.ndarray


def _summaries(runs: Sequence[Run], lab: str | None) -> list[Run]:
    tests = [run and (run["test"].get("personal") or run["test"]) for run in runs]
    return [test and (test["labs"][lab] if lab else test["overall"]) for test in tests]


def _by_seed(runs: Sequence[Run], lab: str | None, metric: str) -> np.ndarray:
    """The shipped model's score in each seed's run, and NaN where there is none."""
    return np.array([own and own["models"][FUSED][metric]["value"] for own in _summaries(runs, lab)], dtype=float)


def _left_out(by_seed: Sequence[Marks | None], lab: str | None, patients: int, metric: str) -> np.ndarray | None:
    """Scores (1 + patients, seeds). A patient whom several seeds test is left out of all of them at once."""
    classes = 1 + max((marks.labels.max(initial=0) for marks in by_seed if marks), default=0)
    counts = np.zeros((patients, len(by_seed), classes, 2))
    for seed, marks in enumerate(by_seed):
        if marks:
            own = marks.labs == (lab or marks.labs)
            for column, weights in enumerate((marks.right[own], 1)):
                np.add.at(counts[:, seed, :, column], (marks.patients[own], marks.labels[own]), weights)
    if np.isnan(counts).any():
        return None

    def score(rest: np.ndarray) -> np.ndarray:
        right, images = np.moveaxis(rest, -1, 0)
        return mean_recall(ratio(right, images)) if metric == BALANCED else ratio(right.sum(-1), images.sum(-1))

    return left_out(score, (counts.sum(axis=0), ByPatient.dense(counts)))


def _mean(by_seed: np.ndarray) -> float | None:
    return None if np.isnan(by_seed).all() else float(defined_mean(by_seed))


def _mean_over_seeds(table: np.ndarray) -> np.ndarray:
    """Each row's mean. A seed whose only patient is left out keeps its score, or the mean would jump."""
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

    def scored(metric: str, arm: Arm, lab: str | None, against: Arm | None = None) -> Estimate:
        values, table = _by_seed(runs[arm], lab, metric), _left_out(marks[arm], lab, everyone, metric)
        if against:
            values -= _by_seed(runs[against], lab, metric)
            other = _left_out(marks[against], lab, everyone, metric)
            table = None if table is None or other is None else table - other
        squares = np.nan if table is None else float(variance(_mean_over_seeds(table)))
        patients = max((own["patients"] for own in _summaries(runs[arm], lab) if own), default=0)
        return estimate(float(defined_mean(values)), squares, patients, -bool(against), linear=bool(against))

    def details(metric: str, arm: Arm) -> dict[str, Any]:
        return {
            "by_seed": [None if np.isnan(value) else value for value in _by_seed(runs[arm], None, metric).tolist()],
            "against_reference": scored(metric, arm, None, reference),
            "labs": {lab: scored(metric, arm, lab) for lab in first["labs"]},
            # Of each seed, since another seed deals other patients to a lab.
            "worst_lab": _mean(np.fmin.reduce([_by_seed(runs[arm], lab, metric) for lab in first["labs"]])),
        }

    def gains(metric: str, of: Arm) -> dict[str, Estimate]:
        return {arm.name: scored(metric, of, arm.name, arm) for arm in runs if arm.kind == "alone"}

    arms: dict[str, Any] = {
        arm.title: {
            "kind": arm.kind,
            "folder": arm.folder,
            "accuracy": scored("accuracy", arm, None),
            **details("accuracy", arm),
            "validation_loss": mean(map(_validation_loss, own)) if arm.kind in VALIDATED_ALIKE else None,
            BALANCED: scored(BALANCED, arm, None),
            "balanced": details(BALANCED, arm),
            **{metric: _mean(_by_seed(own, None, metric)) for metric in ("sensitivity", "specificity")},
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
        "gains": gains("accuracy", winner),
        "cautions": report_for(first).cautions(
            {name: first[name] for name in ("notes", "test", "classes", "positive")}
        ),
        "balanced_gains": gains(BALANCED, winner),
    }
    write_json(out / "comparison.json", results)
    rows = (
        (title, lab, *score.values(), *arm["balanced"]["labs"].get(lab, arm[BALANCED]).values())
        for title, arm in arms.items()
        for lab, score in {"all": arm["accuracy"], **arm["labs"]}.items()
    )
    write_csv(out / "comparison.csv", COLUMNS, rows)
    write_page(out / "report.html", "comparison.html", results)
    return results
