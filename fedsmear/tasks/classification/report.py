"""A classifier's report: its page and charts, its cautions and its lines for the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedsmear.errors import some
from fedsmear.models.drift import LIMIT, are_many
from fedsmear.report.charts import as_gains, as_shares, draw_rounds, svg
from fedsmear.report.metrics import BALANCED, FUSED, SHOWN, TITLES
from fedsmear.report.table import Table
from fedsmear.report.task_report import Results, TaskReport
from fedsmear.report.wording import (
    HEADLINE,
    choice,
    gain_verdict,
    gaps,
    mostly_noise,
    noised_verdict,
    score_lines,
    worst_lab,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


MOST_CURVES = 5


class ClassificationReport(TaskReport):
    """Leads with balanced accuracy."""

    task, titles, shown, scores_template = "classify", TITLES, SHOWN, "class_scores.html"
    marker: ClassVar = {"detects": False}
    main = (BALANCED, "accuracy", "f1", "roc_auc")
    headline_parts = ("sensitivity", "specificity")

    def page(self, results: Results) -> tuple[str, dict[str, Any]]:
        template = "private.html" if results["privacy"]["differential_privacy"] else "report.html"
        return template, {"heads": {}, "balance": {}, **results, "charts": _charts(results)}

    def fold_chart(self, curves: list[Results]) -> str:
        return svg(2, _fold_curves, curves)

    def scores_of(self, predictions: Table, results: Results) -> dict[str, float | None] | None:
        from fedsmear.tasks.classification.scores import exact_scores  # scikit-learn is slow to load

        return exact_scores(predictions, results["classes"], results["positive"]) if predictions else None

    def score_lines(self, summary: Results) -> list[str]:
        return score_lines(summary["models"][FUSED], HEADLINE)

    def plain_lines(self, results: Results) -> list[str]:
        test = results["test"]
        lines = [
            *self.headline("The fused model", test["overall"], results),
            choice(results),
            gain_verdict(test["gain"]) if results["fusion"]["choice"] != "single" else "",
        ]
        if len(results["labs"]) > 1:
            lines.append(worst_lab(test["labs"]))
        if test.get("personal"):
            lines += self.headline("The labs' personal models", test["personal"]["overall"], results)
        return lines

    def noised_lines(self, summary: Results) -> list[str]:
        if mostly_noise(accuracy := summary["models"][FUSED][BALANCED]):
            return [noised_verdict(accuracy)]
        return [noised_verdict(accuracy), *self.score_lines(summary), "  These intervals cover the noise only."]

    def evaluation_lines(self, scores: Results, whose: str) -> list[str]:
        classes = scores["classes"]
        lines = [
            f"{scores['images']:,} images{whose}:",
            *score_lines(scores),
            *gaps(scores, classes, scores["positive"]),
        ]
        for name, row in zip(classes, scores["confusion"], strict=True):
            calls = ", ".join(f"{called} {count:,}" for called, count in zip(classes, row, strict=True))
            lines.append(f"{name} was called: {calls}")
        for column, groups in scores["subgroups"].items():
            for value, group in groups.items():
                lines += [f"{column} = {value}, {group['images']:,} images:", *score_lines(group)]
        lines.append(unfamiliar_line(scores["unfamiliar"], scores["images"]))
        return lines + drift_warnings(scores["unfamiliar"] or 0, scores["images"], scores["drift"])

    def own_cautions(self, results: Results) -> list[str]:
        found = []
        tested = (results.get("exact") or results.get("test") or {}).get("overall")
        if tested and tested["images"]:
            found += gaps(tested["models"][FUSED], results["classes"], results["positive"])
        found += _class_mix(results)
        if results["notes"].get("fused_again"):
            found.append(
                "This run fused an earlier run's models again, and scored the same test patients. "
                "Choose between such runs by their validation figures."
            )
        if results.get("fusion", {}).get("threshold_missing"):
            found.append("No threshold was set for the target sensitivity: the validation counts were mostly noise.")
        found += _unlike_labs(results.get("drift", {}).get("labs", {}))
        for name, head in results.get("heads", {}).items():
            if head["never_calls"]:
                found.append(f"{name} never calls {some(head['never_calls'])}: too few patients to form a neighbour.")
        if blind := [str(n) for n, fold in enumerate(results.get("folds", ()), 1) if fold.get(BALANCED, 0) is None]:
            found.append(
                f"Sensitivity or specificity cannot be measured in fold {some(blind)}, whose test images are "
                "of one class. A mean is over the folds that have the score."
            )
        return found


def unfamiliar_line(unfamiliar: int | None, images: int) -> str:
    """The sum of the marks. `unfamiliar` is None for a model without a reference."""
    if unfamiliar is None:
        return "This model cannot tell which images are unfamiliar, so none is marked: it holds no drift reference."
    return f"Marked as unfamiliar: {unfamiliar:,} of {images:,} image{'s' * (images != 1)} ({unfamiliar / images:.1%})."


def drift_warnings(unfamiliar: int, images: int, drift: float | None) -> list[str]:
    """A warning if many images are unfamiliar, or all together have too high a drift score."""
    signs = [f"{unfamiliar:,} of {images:,} unfamiliar"] * are_many(unfamiliar, images)
    if drift and drift > LIMIT:
        signs.append(f"drift score {drift:.1f}, limit {LIMIT:g}")
    which = "some of these" if are_many(unfamiliar, images) and unfamiliar < images else "these"
    return [
        f"Warning: {which} images are unlike the training data ({'; '.join(signs)}). "
        "The predictions may be wrong. Check the stain, the microscope and how the cells were cut out."
    ] * bool(signs)


def _unlike_labs(drifts: Results) -> list[str]:
    """One odd lab may have made a mistake. Where most are flagged, none is the odd one."""
    unlike = [lab for lab, own in drifts.items() if own and own["unlike"]]
    if 2 * len(unlike) > len(drifts):
        return [
            "The labs' images differ from each other, as different hospitals' do. "
            "Read each lab's own scores, and test the model at a new lab before using it there."
        ]
    advice = "Check stain, microscope and class mix."
    return [f"The images at {some(unlike)} are unlike the other labs'. {advice}"] if unlike else []


def _class_mix(results: Results) -> list[str]:
    """What uneven classes made the study do."""
    balance, told = results.get("balance", {}), []
    trained = results.get("census", {}).get("overall", {}).get("train", {}).get("images", {})
    if unseen := [name for name, count in trained.items() if not count]:
        told.append(f"No training image is {some(unseen)}, so the model has not learnt to find it.")
    if rare := balance.get("rare"):
        told.append(
            f"Few training images are {some(list(rare))}, so the study made up for that. Probabilities read as if the "
            "classes were about equally common: see precision for how often a call is right."
        )
    if scarce := balance.get("scarce"):
        told.append(
            f"Too few validation images are {some(list(scarce))} to choose by, "
            "so the models are the last round's, uncalibrated."
        )
    return told


def _charts(results: Results) -> dict[str, str]:
    charts = {}
    if ranked := _most_important(results.get("heads", {})):
        charts["importance"] = svg(len(ranked), _importance, ranked)
    if results["fusion"]["pair_search"]:
        charts["search"] = svg(2, _search, results)
    if results["privacy"]["differential_privacy"]:
        return charts | ({"curves": svg(3, _curves, results["exact"]["overall"])} if "exact" in results else {})
    best = [results["members"][np.argmax(single["weights"])] for single in results["fusion"]["singles"]]
    models = results["test"]["overall"]["models"]
    charts["curves"] = svg(3, _curves, {"models": {name: models[name] for name in [*best[:MOST_CURVES], FUSED]}})
    if results["training"]:
        charts["learning"] = svg(2, _learning, results)
    return charts


def _most_important(heads: Results) -> dict[str, Any]:
    """Of one head a backbone, XGBoost if it is there."""
    ranked = sorted((head["kind"] != "xgboost", name) for name, head in heads.items() if head["importance"])
    first = {heads[name]["backbone"]: name for _, name in reversed(ranked)}
    return {name: heads[name]["importance"] for name in sorted(first.values())[:3]}


def _importance(axes: Sequence["Axes"], ranked: Results) -> None:
    for panel, (name, shares) in zip(axes, ranked.items(), strict=True):
        panel.barh([str(index) for index, _ in shares[::-1]], [share for _, share in shares[::-1]])
        panel.set(title=name, xlabel="Share of importance", ylabel="Input")
        as_shares(panel.xaxis)


def _learning(axes: Sequence["Axes"], results: Results) -> None:
    loss, accuracy = axes
    draw_rounds(loss, results["training"], "validation_loss", "train_loss")
    draw_rounds(accuracy, results["training"], "validation_accuracy")
    loss.set(title="Loss: validation (solid) and training (dotted)")
    accuracy.set(title="Validation accuracy")
    as_shares(accuracy.yaxis)


def _search(axes: Sequence["Axes"], results: Results) -> None:
    landscape, steps = axes
    search = results["fusion"]["pair_search"]
    title = TITLES.get(results["fusion"]["fitness"], "Mean of F1 and ROC-AUC")
    landscape.plot(
        *np.transpose(search["curve"]), color="#888", linewidth=1, drawstyle="steps-mid", label="Every weight"
    )
    for stage in dict.fromkeys(kind for kind, *_ in search["path"]):
        marker, name = {"WOA": ("o", "Whale leader"), "GA": ("x", "Genetic leader")}.get(stage, ("o", "Your search"))
        path = np.array([(step, *point) for step, (kind, *point) in enumerate(search["path"]) if kind == stage])
        landscape.plot(path[:, 1], path[:, 2], marker, markersize=5, label=name)
        steps.plot(path[:, 0], path[:, 1], marker, markersize=4)
    optimum = "True optimum" if search["optimum_is_exact"] else "Best on the grid"
    landscape.plot(*search["optimum"], "*", color="black", markersize=15, fillstyle="none", label=optimum)
    steps.axhline(search["optimum"][0], color="black", linewidth=0.8, linestyle="--")
    weight = f"Weight of {results['members'][search['members'][0]]}"
    landscape.set(xlabel=weight, title=f"{title} on validation")
    if "noised_search" in results["fusion"]:  # a gain can be below 0
        landscape.set_title("Cautious gain in accuracy on validation")
        as_gains(landscape.yaxis)
    else:
        as_shares(landscape.yaxis)
    steps.set(xlabel="Iteration", ylabel=weight, ylim=(-0.04, 1.04), title="The search's path (dashed: the optimum)")


def _curves(axes: Sequence["Axes"], summary: Results) -> None:
    reliability = axes[2]
    for name, scores in summary["models"].items():
        style: dict[str, Any] = {"color": "black", "linewidth": 1.8} if name == FUSED else {"linewidth": 1}
        for panel, curve in zip(axes, ("roc", "pr", "reliability"), strict=True):
            points = np.array(scores["curves"][curve])
            if len(points):
                panel.plot(*points.T[:2], "o-" if panel is reliability else "-", markersize=3, label=name, **style)
    reliability.axline((1, 1), slope=1, color="#888", linewidth=0.8, linestyle="--")
    reliability.set(title="Reliability", xlabel="Stated confidence", ylabel="Share that was right")
    _label_curves(axes)


def _fold_curves(axes: Sequence["Axes"], folds: list[Results]) -> None:
    for number, curves in enumerate(folds, 1):
        for panel, curve in zip(axes, ("roc", "pr"), strict=True):
            panel.plot(*np.reshape(curves[curve], (-1, 2)).T, linewidth=1, label=f"Fold {number}")
    _label_curves(axes)


def _label_curves(axes: Sequence["Axes"]) -> None:
    axes[0].set(title="ROC", xlabel="False-positive rate", ylabel="Sensitivity")
    axes[1].set(title="Precision and recall", xlabel="Sensitivity (recall)", ylabel="Precision")
    for panel in axes:
        as_shares(panel.xaxis, panel.yaxis)
