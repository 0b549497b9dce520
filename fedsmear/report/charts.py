"""Charts as inline SVG, in one style. Matplotlib loads with the first, since most commands draw none."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis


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
    "axes.prop_cycle": "cycler(color=['#0072b2', '#e69f00', '#009e73', '#cc79a7', '#56b4e9', '#d55e00'])",
}
Results = Mapping[str, Any]


def svg(
    panels: int,
    draw: Callable[[Sequence["Axes"], Any], None],
    results: Any,
    legend_columns: int = 3,
    inches: tuple[float, float] = (9.5, 3.4),
    note: str = "",
) -> str:
    """The SVG of a row of `panels` axes, which `draw(axes, results)` fills. A `note` stands above them."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        figure = Figure(figsize=inches, layout="constrained")
        if note:
            figure.suptitle(note, size="medium", style="italic")
        axes = list(figure.subplots(1, panels, squeeze=False)[0])
        draw(axes, results)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=legend_columns)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def as_shares(*axes: "Axis") -> None:
    """Labels finished axes in percent. Around a flat line Matplotlib would run on to 104%, so they end at 0 and 100."""
    for axis in axes:
        low, high = np.clip(axis.get_view_interval(), 0, 1)
        margin = 0.03 * (high - low)  # room for a marker at the very end
        axis.set_ticks([tick for tick in axis.get_majorticklocs() if low - 1e-9 <= tick <= high + 1e-9])
        axis.axes.set(**{"xlim" if axis is axis.axes.xaxis else "ylim": (low - margin, high + margin)})
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):zg}%")


def as_gains(axis: "Axis") -> None:
    """Labels an axis of differences between shares in percent."""
    from matplotlib.ticker import PercentFormatter

    axis.set_major_formatter(PercentFormatter(1))


def draw_rounds(panel: "Axes", trainings: Results, solid: str, dotted: str | None = None) -> None:
    """Plots one or two figures of each model's history over the rounds, with a dot at the round that was kept."""
    from matplotlib.ticker import MaxNLocator

    for name, training in trainings.items():
        history = [[each.get(key) for key in ("round", solid, dotted)] for each in training["history"]]
        rounds, first, second = np.array(history, float).T
        (line,) = panel.plot(rounds, first, "-o", markevery=[training["best_round"] - 1], label=name)
        if dotted:
            panel.plot(rounds, second, ":", color=line.get_color())
    panel.set(xlabel="Round")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
