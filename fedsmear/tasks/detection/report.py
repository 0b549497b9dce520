"""A detector's report: its page and charts, and its lines for the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedsmear.fusion.histograms import defined_mean
from fedsmear.report.charts import draw_rounds, svg
from fedsmear.report.detection import BOX_TITLES
from fedsmear.report.metrics import FUSED
from fedsmear.report.stages import stage_lines
from fedsmear.report.task_report import Results, TaskReport
from fedsmear.report.wording import figure, score_lines

if TYPE_CHECKING:
    from matplotlib.axes import Axes


METHODS = {
    "best": "the best checkpoint",
    "last": "the last checkpoint",
    "transfer": "transfer with a frozen backbone",
    "joined": "best and last, joined before NMS",
    "weighted": "best and last, by weighted box fusion",
}


class DetectionReport(TaskReport):
    """Leads with mAP@0.5."""

    task, titles, shown, scores_template = "detect", BOX_TITLES, BOX_TITLES, "box_scores.html"
    marker: ClassVar = {"detects": True}
    main = ("map50", "map", "precision", "recall")

    def page(self, results: Results) -> tuple[str, dict[str, Any]]:
        charts, overall = {}, results.get("exact", results["test"])["overall"]["models"][FUSED]
        if "by_confidence" in overall:
            thresholds = results["fusion"]["models"][results["fusion"]["choice"]]["thresholds"]
            shipped = {**overall, "thresholds": dict(zip(results["classes"], thresholds, strict=True))}
            charts["precision"] = svg(4, _draw_curves, shipped, legend_columns=4)
        elif "curves" in overall:
            charts["precision"] = svg(1, _draw_precision, overall["curves"])
        if results["fusion"]["validation"]:
            charts["choices"] = svg(2, _draw_choices, results)
        return "detection.html", {**results, "charts": charts, "METHODS": METHODS, "box_flaws": box_flaws}

    def fold_chart(self, curves: list[Results]) -> str:
        each = {f"Fold {number}: {name}": own for number, fold in enumerate(curves, 1) for name, own in fold.items()}
        return svg(1, _draw_precision, each)

    def table_scores(self, scores: Results) -> dict[str, Results]:
        by_class = {
            f"{metric}: {name}": own[metric] for name, own in scores["per_class"].items() for metric in self.titles
        }
        return super().table_scores(scores) | by_class

    def score_lines(self, summary: Results) -> list[str]:
        return _box_lines(summary["models"][FUSED])

    def plain_lines(self, results: Results) -> list[str]:
        lines = self.headline("The detector", results["test"]["overall"], results)
        return [*lines, f"Validation chose {METHODS[results['fusion']['choice']]}.", *box_flaws(results["notes"])]

    def noised_lines(self, summary: Results) -> list[str]:
        return ["By noised counts, with intervals that cover the noise only:", *self.score_lines(summary)]

    def evaluation_lines(self, scores: Results, whose: str) -> list[str]:
        lines = [f"{scores['images']:,} fields{whose}:", *_box_lines(scores)]
        return [*lines, *box_flaws(scores), *mark_lines(scores, scores["images"])]


def _box_lines(scores: Results) -> list[str]:
    lines = score_lines(scores, {key: title for key, title in BOX_TITLES.items() if scores[key]["value"] is not None})
    for name, own in scores["per_class"].items():
        if "labelled" in own:
            counts = f"{own['found']:,} found, {own['labelled']:,} labelled"
            lines.append(f"  {name}: AP@0.5 {figure(own['map50']['value'], 'map50')}; {counts}")
    return lines + stage_lines(scores)


def box_flaws(counts: Results) -> list[str]:
    """A sentence for each kind of box or label file that had to be mended or left out."""
    told = {
        "clipped": "Boxes that ran over the edge and were clipped",
        "dropped": "Boxes that were empty, outside the image, crowds, points or lines, and were dropped",
        "difficult": "Boxes marked difficult, which count as neither hits nor misses",
        "without_label_file": "Images without a label file, taken to hold nothing",
        "unscaled": "Fields in which no red cells gave the magnification, and which were resized by image.scale",
    }
    return [f"{text}: {counts[key]:,}." for key, text in told.items() if counts.get(key)]


def mark_lines(counts: Results, fields: int) -> list[str]:
    """A sentence for each mark that some of the fields have."""
    told = {
        "unfamiliar": "Unfamiliar fields, on which the model cannot be trusted",
        "blurred": "Fields that are out of focus, or have too few pixels a cell",
    }
    return [f"{text}: {counts[key]:,} of {fields:,}." for key, text in told.items() if counts.get(key)]


def _draw_precision(axes: Sequence["Axes"], curves: Results) -> None:
    for name, points in curves.items():
        axes[0].plot(*np.reshape(points, (-1, 2)).T, label=name)
    axes[0].set(title="At an overlap of 0.5", xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.03))


def _draw_curves(axes: Sequence["Axes"], scores: Results) -> None:
    """Precision, recall and F1 against confidence, and precision against recall: each labelled class, and the mean."""
    *panels, last = axes
    labelled = [name for name in scores["thresholds"] if scores["per_class"][name]["labelled"]]
    tables = np.array([scores["by_confidence"][name] for name in labelled], float)  # (classes, points, 4)
    precisions = np.zeros((len(labelled), 101))  # 0 at a recall that is not reached, as in AP
    for name, table, own in zip(labelled, tables, precisions, strict=True):
        recall, precision = np.reshape(scores["curves"][name], (-1, 2)).T
        own[: len(precision)] = precision
        colour, threshold = last.plot(recall, precision)[0].get_color(), scores["thresholds"][name]
        at = [np.interp(threshold, table[:, 0], column) for column in table.T[1:]]
        last.plot(at[1], at[0], "o", color=colour, zorder=3)
        for panel, column, value in zip(panels, table.T[1:], at, strict=True):
            panel.plot(table[:, 0], column, color=colour, label=name)
            panel.plot(threshold, value, "o", color=colour, zorder=3)
    if len(labelled) > 1:
        last.plot(np.linspace(0, 1, 101), precisions.mean(axis=0), "k--", linewidth=1)
        for panel, column in zip(panels, defined_mean(tables.T[1:]), strict=True):
            panel.plot(tables[0, :, 0], column, "k--", linewidth=1, label="Mean over classes")
    panels[0].plot([], [], "o", color="#888", label="Shipped threshold")
    for panel, title in zip(axes, ("Precision", "Recall", "F1", "Precision"), strict=True):
        panel.set(title=title, xlabel="Recall" if panel is last else "Confidence", xlim=(0, 1.02), ylim=(0, 1.03))


def _draw_choices(axes: Sequence["Axes"], results: Results) -> None:
    learning, search = axes
    draw_rounds(learning, results["training"], "validation_map50", "validation_map")
    learning.set(title="Validation mAP@0.5 (solid) and mAP@0.5:0.95 (dotted)")
    search.plot(*np.transpose(results["fusion"]["weight_curve"]), color="#888")
    search.axvline(results["fusion"]["models"]["weighted"]["weight"], color="black", linestyle="--", linewidth=0.8)
    search.set(xlabel="Weight of the best checkpoint", title="Box fusion on validation (dashed: WOA>GA's choice)")
