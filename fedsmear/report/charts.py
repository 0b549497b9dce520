"""The report's charts, as inline SVG."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedsmear.report.metrics import FUSED, TITLES

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedsmear",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    # Okabe and Ito's colours, which colour-blind readers can tell apart.
    "axes.prop_cycle": cycler(color=["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]),
}
MOST_CURVES = 5
Results = Mapping[str, Any]


def draw_all(results: Results) -> dict[str, str]:
    charts = {}
    if ranked := _most_important(results.get("heads", {})):
        charts["importance"] = svg(len(ranked), _importance, ranked)
    if results["privacy"]["differential_privacy"]:
        return charts | ({"curves": svg(3, _curves, results["exact"]["overall"])} if "exact" in results else {})
    best = [results["members"][np.argmax(single["weights"])] for single in results["fusion"]["singles"]]
    models = results["test"]["overall"]["models"]
    charts["curves"] = svg(3, _curves, {"models": {name: models[name] for name in [*best[:MOST_CURVES], FUSED]}})
    if results["training"]:
        charts["learning"] = svg(2, _learning, results)
    if results["fusion"]["pair_search"]:
        charts["search"] = svg(2, _search, results)
    return charts


@matplotlib.rc_context(STYLE)
def svg(panels: int, draw: Callable[[Sequence[Axes], Any], None], results: Any) -> str:
    figure = Figure(figsize=(9.5, 3.4), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    draw(axes, results)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def as_shares(*axes: Axis) -> None:
    """Labels finished axes in percent. Around a flat line Matplotlib would run on to 104%, so they end at 0 and 100."""
    for axis in axes:
        low, high = np.clip(axis.get_view_interval(), 0, 1)
        margin = 0.03 * (high - low)  # room for a marker at the very end
        axis.set_ticks([tick for tick in axis.get_majorticklocs() if low - 1e-9 <= tick <= high + 1e-9])
        axis.axes.set(**{"xlim" if axis is axis.axes.xaxis else "ylim": (low - margin, high + margin)})
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{round(100 * share, 6):zg}%"))


def _most_important(heads: Results) -> dict[str, Any]:
    """Of one head a backbone, XGBoost if it is there."""
    ranked = sorted((head["kind"] != "xgboost", name) for name, head in heads.items() if head["importance"])
    first = {heads[name]["backbone"]: name for _, name in reversed(ranked)}
    return {name: heads[name]["importance"] for name in sorted(first.values())[:3]}


def _importance(axes: Sequence[Axes], ranked: Results) -> None:
    for panel, (name, shares) in zip(axes, ranked.items(), strict=True):
        panel.barh([str(index) for index, _ in shares[::-1]], [share for _, share in shares[::-1]])
        panel.set(title=name, xlabel="Share of importance", ylabel="Input")
        as_shares(panel.xaxis)


def by_round(training: Results) -> tuple[dict[str, list[Any]], list[int]]:
    """Each figure over the rounds, and the place of the kept round as `markevery` takes it."""
    history = {key: [entry[key] for entry in training["history"]] for key in training["history"][0]}
    return history, [training["best_round"] - 1]


def _learning(axes: Sequence[Axes], results: Results) -> None:
    loss, accuracy = axes
    for name, training in results["training"].items():
        history, kept = by_round(training)
        (line,) = loss.plot(history["round"], history["validation_loss"], "-o", markevery=kept, label=name)
        loss.plot(history["round"], np.array(history["train_loss"], float), ":", color=line.get_color())
        accuracy.plot(history["round"], history["validation_accuracy"], "-o", markevery=kept)
    loss.set(xlabel="Round", title="Loss: validation (solid) and training (dotted)")
    accuracy.set(xlabel="Round", title="Validation accuracy")
    as_shares(accuracy.yaxis)
    for panel in axes:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def _search(axes: Sequence[Axes], results: Results) -> None:
    landscape, steps = axes
    search = results["fusion"]["pair_search"]
    title = TITLES.get(results["fusion"]["fitness"], "Mean of F1 and ROC-AUC")
    landscape.plot(
        *np.transpose(search["curve"]), color="#888", linewidth=1, drawstyle="steps-mid", label="Every weight"
    )
    for stage, marker, name in (("WOA", "o", "Whale leader"), ("GA", "x", "Genetic leader")):
        path = np.array([(step, *point) for step, (kind, *point) in enumerate(search["path"]) if kind == stage])
        landscape.plot(path[:, 1], path[:, 2], marker, markersize=5, label=name)
        steps.plot(path[:, 0], path[:, 1], marker, markersize=4)
    optimum = "True optimum" if search["optimum_is_exact"] else "Best on the grid"
    landscape.plot(*search["optimum"], "*", color="black", markersize=15, fillstyle="none", label=optimum)
    steps.axhline(search["optimum"][0], color="black", linewidth=0.8, linestyle="--")
    weight = f"Weight of {results['members'][search['members'][0]]}"
    landscape.set(xlabel=weight, title=f"{title} on validation")
    as_shares(landscape.yaxis)
    steps.set(xlabel="Iteration", ylabel=weight, ylim=(-0.04, 1.04), title="The search's path (dashed: the optimum)")


def _curves(axes: Sequence[Axes], summary: Results) -> None:
    roc, precision, reliability = axes
    for name, scores in summary["models"].items():
        style: dict[str, Any] = {"color": "black", "linewidth": 1.8} if name == FUSED else {"linewidth": 1}
        for panel, curve in zip(axes, ("roc", "pr", "reliability"), strict=True):
            points = np.array(scores["curves"][curve])
            if len(points):
                panel.plot(
                    points[:, 0], points[:, 1], "o-" if panel is reliability else "-", markersize=3, label=name, **style
                )
    reliability.axline((1, 1), slope=1, color="#888", linewidth=0.8, linestyle="--")
    roc.set(title="ROC", xlabel="False-positive rate", ylabel="Sensitivity")
    precision.set(title="Precision and recall", xlabel="Sensitivity (recall)", ylabel="Precision")
    reliability.set(title="Reliability", xlabel="Stated confidence", ylabel="Share that was right")
    for panel in axes:
        as_shares(panel.xaxis, panel.yaxis)
