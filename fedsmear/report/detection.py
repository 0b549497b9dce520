"""A detector's scores and charts, from summed match counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedsmear.detection.matching import average_precision, curve
from fedsmear.fusion.histograms import defined_mean, ratio
from fedsmear.report.charts import by_round
from fedsmear.report.metrics import FUSED, estimate
from fedsmear.report.noised import DRAWS, noised_estimate
from fedsmear.report.tally import Tally

BOX_TITLES = {
    "map50": "mAP@0.5",
    "map": "mAP@0.5:0.95",
    "precision": "Precision",
    "recall": "Recall",
    "count_error": "Count error",
}
METHODS = {
    "best": "the best checkpoint",
    "last": "the last checkpoint",
    "transfer": "transfer with a frozen backbone",
    "joined": "best and last, joined before NMS",
    "weighted": "best and last, by weighted box fusion",
}
Results = Mapping[str, Any]


def summarise_matches(
    sums: Tally, models: Sequence[str], classes: Sequence[str], curves: bool = False
) -> dict[str, Any]:
    boxes, patients = sums["boxes"][:, None], float(sums["patients"])
    right, calls, miscounted = np.moveaxis(sums["decided"], -1, 0)
    coarse = average_precision(sums["matches"], boxes)
    # Replicates use coarser bins to stay small, so they give only the spread around the fine value.
    areas = np.clip(coarse - coarse[0] + average_precision(sums["fine_matches"], boxes[0]), 0, 1)
    scores = {  # each as (1 + replicates, models, classes)
        "map50": areas[..., 0],
        "map": areas.mean(axis=-1),
        "precision": np.where((boxes > 0) & (calls == 0), 0, ratio(right, calls)),
        "recall": ratio(right, boxes),
        "count_error": ratio(miscounted, boxes),
    }
    results: dict[str, Any] = {}
    for model, name in enumerate(models):
        own = {metric: values[:, model] for metric, values in scores.items()}
        means = {metric: defined_mean(np.where(boxes[:, 0] > 0, values, np.nan)) for metric, values in own.items()}
        results[name] = {metric: estimate(values, patients) for metric, values in means.items()}
        results[name]["per_class"] = {
            label: {metric: estimate(values[:, index], patients) for metric, values in own.items()}
            | {"labelled": int(boxes[0, 0, index]), "found": int(calls[0, model, index])}
            for index, label in enumerate(classes)
        }
        if curves:
            recall, precision = (part[:, 0] for part in curve(sums["fine_matches"][model], boxes[0, 0]))
            results[name]["curves"] = dict(zip(classes, map(_points, recall, precision), strict=True))
    return {"images": int(sums["fields"][0]), "patients": round(patients), "models": results}


def _points(recall: np.ndarray, precision: np.ndarray) -> list[list[float]]:
    """The best precision at each hundredth of recall that is reached."""
    steps = [step for step in np.linspace(0, 1, 101) if step <= recall[-1]]
    return [[round(step, 2), round(precision[recall >= step].max(), 4)] for step in steps]


def summarise_noised_matches(counts: np.ndarray, noise: float, classes: Sequence[str]) -> dict[str, Any]:
    """Row 0 is what was seen. The others add the known noise again."""
    again = np.random.default_rng(0).normal(0, noise, (DRAWS, *counts.shape))
    right, calls, boxes = np.moveaxis(counts + np.concatenate([0 * counts[None], again]), -1, 0)
    scores = dict.fromkeys(BOX_TITLES, np.full(right.shape, np.nan))
    scores |= {"precision": ratio(right, calls).clip(0, 1), "recall": ratio(right, boxes).clip(0, 1)}
    fused: dict[str, Any] = {metric: noised_estimate(values.mean(axis=1), 0) for metric, values in scores.items()}
    fused["per_class"] = {
        label: {metric: noised_estimate(values[:, index], 0) for metric, values in scores.items()}
        for index, label in enumerate(classes)
    }
    return {"noised": True, "images": None, "patients": None, "models": {FUSED: fused}}


def draw_precision(axes: Sequence[Axes], curves: Results) -> None:
    for name, points in curves.items():
        axes[0].plot(*np.reshape(points, (-1, 2)).T, label=name)
    axes[0].set(title="At an overlap of 0.5", xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.03))


def draw_choices(axes: Sequence[Axes], results: Results) -> None:
    learning, search = axes
    for name, training in results["training"].items():
        history, kept = by_round(training)
        (line,) = learning.plot(history["round"], history["validation_map50"], "-o", markevery=kept, label=name)
        learning.plot(history["round"], history["validation_map"], ":", color=line.get_color())
    learning.set(xlabel="Round", title="Validation mAP@0.5 (solid) and mAP@0.5:0.95 (dotted)")
    learning.xaxis.set_major_locator(MaxNLocator(integer=True))
    search.plot(*np.transpose(results["fusion"]["weight_curve"]), color="#888")
    search.axvline(results["fusion"]["models"]["weighted"]["weight"], color="black", linestyle="--", linewidth=0.8)
    search.set(xlabel="Weight of the best checkpoint", title="Box fusion on validation (dashed: WOA>GA's choice)")
