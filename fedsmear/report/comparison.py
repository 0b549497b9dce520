"""The report of a comparison. Runs with one seed resample the same test patients, so their differences are paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from fedsmear.files import write_atomically, write_csv, write_json
from fedsmear.fusion.histograms import defined_mean
from fedsmear.report.metrics import FUSED, estimate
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


def _accuracies(runs: Sequence[Run], lab: str | None, width: int) -> tuple[np.ndarray, float]:
    """(1 + replicates, seeds), NaN where there is no score, and the most test patients of a seed."""
    table, patients = np.full((width, len(runs)), np.nan), 0
    for column, run in enumerate(runs):
        test = run and (run["test"].get("personal") or run["test"])
        if summary := test and (test["labs"][lab] if lab else test["overall"]):
            scores, patients = summary["models"][FUSED], max(patients, summary["patients"])
            table[:, column] = np.array([scores["accuracy"]["value"], *scores["resampled_accuracy"]], dtype=float)
    return table, patients


def _validation_loss(run: Mapping[str, Any]) -> float:
    kept = [own["history"][own["best_round"] - 1]["validation_loss"] for own in run["training"].values()]
    return mean(kept or [head["grid"][0]["loss"] for head in run["heads"].values()])


def publish_comparison(out: Path, runs: Mapping[Arm, list[Any]], seeds: list[int]) -> dict[str, Any]:
    reference = next(iter(runs))
    first = runs[reference][0]
    width = 1 + len(first["test"]["overall"]["models"][FUSED]["resampled_accuracy"])

    def scored(arm: Arm, lab: str | None, against: Arm | None = None) -> dict[str, float | None]:
        table, patients = _accuracies(runs[arm], lab, width)
        return estimate(defined_mean(table - (_accuracies(runs[against], lab, width)[0] if against else 0)), patients)

    def worst_lab(arm: Arm) -> float | None:
        """Of each seed, since another seed deals other patients to a lab."""
        by_lab = [_accuracies(runs[arm], lab, width)[0][0] for lab in first["labs"]]
        worst = float(defined_mean(np.fmin.reduce(by_lab)))
        return None if np.isnan(worst) else worst

    arms: dict[str, Any] = {
        arm.title: {
            "kind": arm.kind,
            "folder": arm.folder,
            "accuracy": scored(arm, None),
            "by_seed": [None if np.isnan(value) else value for value in _accuracies(own, None, width)[0][0].tolist()],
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
