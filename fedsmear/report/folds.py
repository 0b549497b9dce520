"""The summary of a cross-validation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedsmear.files import write_atomically, write_csv, write_json
from fedsmear.report.charts import as_shares, svg
from fedsmear.report.detection import BOX_TITLES, draw_precision
from fedsmear.report.metrics import FUSED, TITLES
from fedsmear.report.page import TEMPLATES
from fedsmear.report.publish import FORMAT
from fedsmear.report.wording import cautions

Results = dict[str, Any]


def publish_folds(run: Path, folds: list[Results]) -> None:
    first, metrics = folds[0], BOX_TITLES if folds[0]["detects"] else TITLES
    tested = [(fold.get("exact") or fold["test"])["overall"]["models"] for fold in folds]
    values = {
        name: {metric: [models[name][metric]["value"] for models in tested] for metric in metrics} for name in tested[0]
    }
    noised = "Noised test scores" if first["privacy"]["differential_privacy"] else "Test scores"
    results = {
        "format": FORMAT,
        "task": "folds",
        "scores_are": "Exact test scores, outside the guarantee" if "exact" in first else noised,
        "metrics": metrics,
        "notes": first["notes"],
        "privacy": _together(first["privacy"], len(folds)),
        "models": {name: {metric: _spread(each) for metric, each in own.items()} for name, own in values.items()},
        "folds": [
            {metric: models[FUSED][metric]["value"] for metric in metrics} | {"curves": models[FUSED].get("curves")}
            for models in tested
        ],
    }
    write_json(run / "metrics.json", results)
    write_csv(run / "metrics.csv", ("fold", "model", "metric", "value"), _tidy(values))
    chart = _chart(results["folds"], first["detects"]) if results["folds"][0]["curves"] else ""
    page = TEMPLATES.get_template("folds.html").render(results, cautions=cautions(results), chart=chart)
    write_atomically(run / "report.html", page.encode(errors="replace"))


def _together(privacy: Results, folds: int) -> Results:
    if not privacy["differential_privacy"]:
        return privacy
    epsilon, delta = folds * privacy["epsilon"], folds * privacy["delta"]
    statement = (
        f"Each fold spends epsilon {privacy['epsilon']:g} on the same {privacy['unit']}s. "
        f"All {folds} models and their noised scores together have epsilon {epsilon:g} and delta {delta:g}."
    )
    return {
        "differential_privacy": True,
        "unit": privacy["unit"],
        "epsilon": epsilon,
        "delta": delta,
        "statement": statement,
    }


def _spread(values: list[float | None]) -> Results:
    """Over the folds in which the score is defined."""
    known = [value for value in values if value is not None]
    return {
        "mean": mean(known) if known else None,
        "deviation": stdev(known) if len(known) > 1 else None,
        "folds": len(known),
    }


def _tidy(values: Results) -> Iterator[tuple[object, ...]]:
    for name, own in values.items():
        for metric, each in own.items():
            yield from ((fold, name, metric, value) for fold, value in enumerate(each, 1))


def _chart(folds: list[Results], detects: bool) -> str:
    if not detects:
        return svg(2, _curves, folds)
    each = {
        f"Fold {number}: {name}": own for number, fold in enumerate(folds, 1) for name, own in fold["curves"].items()
    }
    return svg(1, draw_precision, each)


def _curves(axes: Sequence[Axes], folds: list[Results]) -> None:
    for number, fold in enumerate(folds, 1):
        for panel, curve in zip(axes, ("roc", "pr"), strict=True):
            panel.plot(*np.reshape(fold["curves"][curve], (-1, 2)).T, linewidth=1, label=f"Fold {number}")
    axes[0].set(title="ROC", xlabel="False-positive rate", ylabel="Sensitivity")
    axes[1].set(title="Precision and recall", xlabel="Sensitivity (recall)", ylabel="Precision")
    for panel in axes:
        as_shares(panel.xaxis, panel.yaxis)
