"""Does this help us? Each lab's balanced accuracy on its own test patients, by the way it came to its model.

A comparison and a real lab's own page both show it. All ways score the same images, so their differences are paired.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsmear.fusion.histograms import defined_mean, ratio
from fedsmear.report.charts import as_shares, svg
from fedsmear.report.jackknife import ByPatient, Estimate, estimate, left_out, variance
from fedsmear.report.metrics import BALANCED, mean_recall, widened
from fedsmear.report.rounding import rounded
from fedsmear.report.wording import figure, interval, points, worth_it

if TYPE_CHECKING:
    from matplotlib.axes import Axes


ALONE, FEDERATED, PERSONALISED, OUTSIDER, ADAPTED = "alone", "federated", "personalised", "outsider", "adapted outsider"
# Each way's colour and marker. The two that follow from another are its paler diamond.
WAYS = {
    ALONE: ("#5a6472", "s"),
    FEDERATED: ("#0072b2", "o"),
    PERSONALISED: ("#56b4e9", "D"),
    OUTSIDER: ("#d55e00", "o"),
    ADAPTED: ("#e69f00", "D"),
}
PAIRS = {FEDERATED: (ALONE, OUTSIDER), PERSONALISED: (ALONE, FEDERATED), OUTSIDER: (ALONE,), ADAPTED: (ALONE, OUTSIDER)}
MEAN = "mean over labs"
MOST_LABELLED = 7  # groups in the chart. With more, the figures would run into each other


@dataclass(frozen=True)
class Marks:
    """For each test image: its patient, its lab's name, 1 where the model is right, and its class."""

    patients: np.ndarray  # numbered alike in every seed
    labs: np.ndarray
    right: np.ndarray  # NaN where there is no model
    labels: np.ndarray


BySeed = Sequence[Marks | None]


def scores_left_out(by_seed: BySeed, lab: str | None, patients: int, metric: str) -> np.ndarray:
    """Scores (1 + patients, seeds), NaN without a model. A patient of several seeds is left out of all at once."""
    classes = 1 + max((marks.labels.max(initial=0) for marks in by_seed if marks), default=0)
    counts = np.zeros((patients, len(by_seed), classes, 2))
    for seed, marks in enumerate(by_seed):
        if marks and not np.isnan(marks.right[own := marks.labs == (lab or marks.labs)]).any():
            for column, weights in enumerate((marks.right[own], 1)):
                np.add.at(counts[:, seed, :, column], (marks.patients[own], marks.labels[own]), weights)

    def score(rest: np.ndarray) -> np.ndarray:
        right, images = np.moveaxis(rest, -1, 0)
        return mean_recall(ratio(right, images)) if metric == BALANCED else ratio(right.sum(-1), images.sum(-1))

    return left_out(score, (counts.sum(axis=0), ByPatient.dense(counts)))


def mean_over_seeds(table: np.ndarray) -> np.ndarray:
    """Each row's mean. A seed whose only patient is left out keeps its score, or the mean would jump."""
    return defined_mean(np.where(np.isnan(table), table[0], table))


def paired(
    by_seed: Sequence[Marks], labs: Sequence[str], against: Sequence[Marks] | None = None, metric: str = BALANCED
) -> Estimate:
    """A score, or its gain on another model's, as the mean over seeds and then over `labs`."""
    everyone = 1 + max(marks.patients.max(initial=0) for marks in by_seed)
    tables = np.array([scores_left_out(by_seed, lab, everyone, metric) for lab in labs])
    if against:
        tables -= [scores_left_out(against, lab, everyone, metric) for lab in labs]
    if not labs or np.isnan(table := np.mean([mean_over_seeds(own) for own in tables], axis=0))[0]:
        return estimate(np.nan, np.nan, 0)
    patients = max(len(np.unique(marks.patients[np.isin(marks.labs, labs)])) for marks in by_seed)
    squares, scored = float(variance(table)), ~np.isnan(tables[:, 0])
    if metric != BALANCED:
        return estimate(table[0], squares, patients, -bool(against), linear=bool(against))
    # The jackknife sees no doubt in a rare class whose few images all went one way. Independent images set a floor.
    found, least = dict[tuple[int, int], np.ndarray](), 0.0
    for place, seed in zip(*np.nonzero(scored), strict=True):
        marks = by_seed[seed]
        classes = np.unique(marks.labels[at_lab := marks.labs == labs[place]])
        for label in classes:
            right = marks.right[own := at_lab & (marks.labels == label)]
            found[place, label] = found.get((place, label), 0) + np.array([right.sum(), (1 - right).sum()])
            if against:  # McNemar's variance, in which each image weighs as it does in the mean
                share = len(right) * len(classes) * scored[place].sum() * len(labs)
                least += float((right != against[seed].right[own]).sum() / share**2)
    if against:
        return estimate(table[0], max(squares, least), patients, -1, linear=True)
    hits, misses = np.array(list(found.values())).T
    return widened(estimate(table[0], squares, patients), np.diag(hits) + np.roll(np.diag(misses), 1, axis=1))


def benefit_of(ways: Mapping[str, Sequence[Marks]], labs: Sequence[str]) -> dict[str, Any]:
    """Each lab's scores, gains and verdict, and their mean over the labs that have every score."""
    ways = {way: ways[way] for way in WAYS if way in ways}

    def table(name: str, own: Sequence[str]) -> dict[str, Any]:
        scores = {
            way: {
                "accuracy": paired(marks, own, metric="accuracy"),
                BALANCED: paired(marks, own),
                "against": {other: paired(marks, own, ways[other]) for other in PAIRS.get(way, ()) if other in ways},
            }
            for way, marks in ways.items()
        }
        images = np.mean([np.isin(marks.labs, own).sum() for marks in ways[FEDERATED]])
        return {"test_images": round(images), "ways": scores, "verdict": " ".join(_verdicts(name, scores))}

    each = {lab: table(lab, [lab]) for lab in labs}
    whole = [lab for lab in labs if all(way[BALANCED]["value"] is not None for way in each[lab]["ways"].values())]
    return {"labs": each, "mean": table("the average lab", whole) | {"labs": whole} if len(whole) > 1 else None}


def _verdicts(lab: str, scores: Mapping[str, Any]) -> Iterator[str]:
    def gain(way: str, other: str) -> Any:
        found = scores.get(way, {}).get("against", {}).get(other)
        return found if found and found["value"] is not None else None

    if ALONE in scores or scores[FEDERATED][BALANCED]["value"] is None:
        yield worth_it(lab, gain(FEDERATED, ALONE) or {"value": None})
    else:
        yield f"For {lab}, training alone was not tried."
    for way, other, words in (
        (PERSONALISED, FEDERATED, "Personalising the federated model"),
        (FEDERATED, OUTSIDER, "Taking part, rather than using the other labs' model,"),
        (ADAPTED, OUTSIDER, "Adapting the other labs' model"),
    ):
        if change := gain(way, other):
            clear = ("made no clear difference", "helped", "hurt")[direction(change)]
            same = change["value"] == change["low"] == change["high"]
            yield f"{words} changed nothing." if same else f"{words} {clear}: {points(change)} points."


def direction(change: Mapping[str, Any]) -> int:
    """1 for a gain that is beyond doubt, -1 for such a loss, and otherwise 0."""
    return 0 if change["low"] is None else (change["low"] > 0) - (change["high"] < 0)


def groups(benefit: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each lab's name and table, and last the mean's."""
    return [*benefit["labs"].items(), *([(MEAN, benefit["mean"])] if benefit["mean"] else [])]


def lines(benefit: Mapping[str, Any]) -> Iterator[str]:
    """The scores and verdicts, for a terminal."""
    rows = groups(benefit)
    width = max(len(name) for name, _ in rows)
    yield "Balanced accuracy on a lab's own test patients, with 95% intervals:"
    yield f"  {'':<{width}}" + "".join(f"{way.capitalize():>18}" for way in rows[0][1]["ways"])
    for name, own in rows:
        scores = [way[BALANCED] for way in own["ways"].values()]
        yield f"  {name:<{width}}" + "".join(f"{figure(score['value']):>18}" for score in scores)
        yield f"  {'':<{width}}" + "".join(f"{interval(score):>18}" for score in scores)
    yield from (own["verdict"] for _, own in rows)


def shown(benefit: Mapping[str, Any]) -> dict[str, Any]:
    """What the template benefit.html needs."""
    rows = groups(benefit)
    scored = any(own["ways"][FEDERATED][BALANCED]["value"] is not None for _, own in rows)
    chart = svg(1, _draw, rows, legend_columns=len(WAYS)) if scored else ""
    return {"groups": rows, "ways": list(rows[0][1]["ways"]), "chart": chart, "direction": direction}


def _draw(panels: Sequence["Axes"], rows: Sequence[tuple[str, Any]]) -> None:
    (panel,), ways, few = panels, list(rows[0][1]["ways"]), len(rows) <= MOST_LABELLED
    for place, way in enumerate(ways):
        value, low, high = np.array([list(own["ways"][way][BALANCED].values()) for _, own in rows], float).T
        across, (colour, marker) = np.arange(len(rows)) + 0.16 * (place - (len(ways) - 1) / 2), WAYS[way]
        panel.vlines(across, low, high, color=colour, linewidth=2, alpha=0.55)
        panel.plot(across, value, marker, color=colour, markersize=7 if few else 4, label=way.capitalize())
        for x, share, top in zip(across, value, np.fmax(value, high), strict=True):
            if few and not np.isnan(share):
                text = rounded(100 * share, 1 if len(rows) <= 5 else 0)
                panel.annotate(text, (x, top), (0, 5), textcoords="offset points", ha="center", size=8.5)
    for edge in range(1, len(rows)):
        panel.axvline(edge - 0.5, color="#d5dae1", linewidth=0.8)
    if len(rows) > 2 and rows[-1][0] == MEAN:
        panel.axvspan(len(rows) - 1.5, len(rows) - 0.5, color="#f1f5f9", zorder=0)
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name, _ in rows]
    panel.set_xticks(range(len(rows)), names, size=11 if few else 8, rotation=0 if few else 60)
    panel.set(xlim=(-0.5, len(rows) - 0.5), ylabel="Balanced accuracy", axisbelow=True)
    panel.tick_params(axis="x", length=0)
    panel.grid(False, axis="x")
    panel.margins(y=0.1)
    as_shares(panel.yaxis)
