"""Figures and verdicts in words, for the page and the terminal alike."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from fedsmear.errors import some
from fedsmear.report.metrics import BALANCED, FUSED, SHOWN, TITLES
from fedsmear.report.rounding import percent, rounded

PERCENTAGES = {BALANCED, "accuracy", "sensitivity", "specificity", "precision", "f1", "recall", "count_error"}
HEADLINE = {metric: TITLES[metric] for metric in (BALANCED, "sensitivity", "specificity", "accuracy", "roc_auc")}
FEW_IMAGES = 20  # of a class: one more miss moves its score by five points
STAGES = {
    "census": "counting images",
    "recipe": "choosing a recipe",
    "balance": "balancing the classes",
    "heads": "fitting the heads",
    "fusion": "combining the models",
    "patient_rule": "choosing the rule for patients",
    "test": "testing",
    "patient_test": "testing on patients",
    "drift": "learning what is unfamiliar",
    "delivery": "handing out the model",
}
Estimate = Mapping[str, Any]


def stage_name(stage: str) -> str:
    """What a study is doing in that stage."""
    return STAGES.get(stage, stage.replace("_", " "))


def size(count: float) -> str:
    """A number of bytes, to two figures."""
    count = float(f"{count:.2g}") if count >= 1000 else count
    power = min(4, (len(f"{count:.0f}") - 1) // 3)
    return f"{count / 1000**power:,g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float) -> str:
    """A rough time, such as "about 20 minutes"."""
    if seconds < 90:
        return "about a minute" if seconds >= 45 else "under a minute"
    unit, length = ("minutes", 60) if seconds < 5400 else ("hours", 3600) if seconds < 172_800 else ("days", 86_400)
    count = round(seconds / length)
    return f"about {count if count < 10 else float(f'{count:.1g}'):,.0f} {unit}"


def moment(at: str | datetime) -> str:
    """A stored time, by this machine's clock and to the minute."""
    return f"{datetime.fromisoformat(str(at)).astimezone():%Y-%m-%d %H:%M}"


def figure(value: float | None, metric: str = "accuracy") -> str:
    """A score as text: a percentage, or three decimals for an area or a correlation."""
    if value is None:
        return "n/a"
    return percent(value) if metric in PERCENTAGES else rounded(value, 3)


def interval(estimate: Estimate, metric: str = "accuracy") -> str:
    """An estimate's 95% interval as text, or nothing if it has none."""
    # A perfect score has no spread among patients, which is not the same as certainty.
    if estimate["low"] == estimate["high"]:
        return ""
    return f"{figure(estimate['low'], metric).rstrip('%')} to {figure(estimate['high'], metric)}"


def score_lines(scores: Mapping[str, Estimate], titles: Mapping[str, str] = SHOWN) -> list[str]:
    """A line for each score. On images of one class alone, accuracy would pass for a result, so it is left out."""
    return [
        f"  {title:<18}{figure(scores[metric]['value'], metric):>7}"
        + (f"   (95% interval {span})" if (span := interval(scores[metric], metric)) else "")
        for metric, title in titles.items()
        if metric != "accuracy" or scores[BALANCED]["value"] is not None
    ]


def gaps(scores: Mapping[str, Any], classes: Sequence[str], positive: str | None) -> list[str]:
    """What the test images were too few to measure, from a model's exact scores."""
    held = {name: sum(row) for name, row in zip(classes, scores["confusion"], strict=True)}
    if positive:
        measures = {name: "sensitivity" if name == positive else "specificity" for name in classes}
    else:
        measures = {name: f"sensitivity to {name}" for name in classes}
    told = []
    for name, count in held.items():
        if not count:
            told.append(f"No test image is {name}, so {measures[name]} cannot be measured.")
        elif count < FEW_IMAGES:
            images = "1 test image is" if count == 1 else f"{count} test images are"
            told.append(f"Only {images} {name}, so {measures[name]} is a rough figure.")
    return told


def verdict(scores: Mapping[str, Any], positive: str | None = None) -> str:
    """A model's headline, to follow its name."""
    if scores[BALANCED]["value"] is None:
        return "has no balanced accuracy, since it was tested on one class alone"
    parts = (
        f" (sensitivity {figure(scores['sensitivity']['value'])}, specificity {figure(scores['specificity']['value'])})"
    )
    return f"had a balanced accuracy of {figure(scores[BALANCED]['value'])}" + parts * bool(positive)


def gain_verdict(gain: Estimate | None) -> str:
    """A sentence on whether fusion beat the best single model."""
    if gain is None or gain["value"] is None:
        return ""
    title = TITLES[gain.get("metric", "accuracy")].lower()
    change = f"{100 * gain['value']:+.2f} points of {title} over {gain['over']}, validation's best single model"
    if gain["low"] is None:
        return f"Fusion gave {change}. There are too few test patients to tell that from noise."
    span = f"95% interval {100 * gain['low']:+.2f} to {100 * gain['high']:+.2f}"
    if gain["low"] > 0:
        return f"Fusion helped: {change} ({span})."
    if gain["high"] < 0:
        return f"The fused model was less accurate: {change} ({span})."
    return f"Fusion's gain is within noise: {change} ({span})."


def choice(results: Mapping[str, Any]) -> str:
    """A sentence on which models validation chose, and with what weights."""
    fusion = results["fusion"]
    parts = sorted(zip(fusion["weights"], results["members"], strict=True), key=lambda part: -part[0])
    parts = [(weight, name) for weight, name in parts if weight >= 0.0005]
    if len(results["members"]) == 1:
        return ""
    if fusion["choice"] == "single":
        return f"Validation showed no gain from fusing, so the model is {parts[0][1]} alone, which predicts faster."
    if len(parts) == 1:
        return f"Validation chose {parts[0][1]} alone."
    if fusion["choice"] == "equal" and results.get("balance", {}).get("scarce"):
        return f"All {len(parts)} models have equal weights."
    if fusion["choice"] == "equal":
        return f"Validation found nothing clearly better than all {len(parts)} models at equal weights, and kept those."
    return f"Validation chose a blend: {some([f'{weight:.2f} of {name}' for weight, name in parts])}."


def points(change: Estimate) -> str:
    """A difference of shares, and its interval, in percentage points."""
    if change["value"] is None:
        return "n/a"
    span = "" if change["low"] is None else f" ({100 * change['low']:+.2f} to {100 * change['high']:+.2f})"
    return f"{100 * change['value']:+z.2f}{span}"


def worth_it(lab: str, gain: Estimate) -> str:
    """A sentence on whether federating helped one lab."""
    if gain["value"] is None:
        return f"{lab} has too little data to tell."
    if gain["low"] is None or gain["low"] <= 0 <= gain["high"]:
        return f"For {lab}, federating made no clear difference: {points(gain)} points."
    return f"For {lab}, federating {'helped' if gain['value'] > 0 else 'hurt'}: {points(gain)} points."


def worst_lab(
    labs: Mapping[str, Any], metric: str = BALANCED, title: str = "a balanced accuracy", rank_undefined: bool = False
) -> str:
    """Names the lab with the lowest `metric`, among those that have test images and show their scores."""
    shown = {name: own["models"][FUSED] for name, own in labs.items() if own and own["images"]}
    if not shown:
        return "The labs withheld their own scores, so the worst is not known."
    values = {lab: own[metric]["value"] for lab, own in shown.items()}
    ranked = {lab: value for lab, value in values.items() if rank_undefined or value is not None}
    if not ranked:
        return "The worst lab is not known: none that showed its scores has test images of two classes."
    name = min(ranked, key=lambda lab: ranked[lab] or 0)
    among = "" if all(labs.values()) else " that showed its scores"
    score = f"{title} of {figure(ranked[name], metric)}."
    if unranked := [lab for lab in shown if lab not in ranked]:
        score += f" That leaves out {some(unranked)}, whose test images are of one class."
    if len(ranked) > 1 and len(set(ranked.values())) == 1:
        return f"There is no worst lab: each{among} has {score}"
    return f"The worst lab{among} is {name}, with {score}"


def spread(scores: Estimate, metric: str) -> str:
    """A score's mean and standard deviation over folds, as text."""
    if scores["deviation"] is None:
        return figure(scores["mean"], metric)
    deviation = f"{100 * scores['deviation']:.1f}" if metric in PERCENTAGES else f"{scores['deviation']:.3f}"
    return f"{figure(scores['mean'], metric)} ± {deviation}"


def mostly_noise(accuracy: Estimate) -> bool:
    """Whether a noised score is undefined, or its interval is over ten points wide."""
    return accuracy["value"] is None or accuracy["high"] - accuracy["low"] > 0.1


def noised_verdict(accuracy: Estimate) -> str:
    """A sentence on a noised balanced accuracy."""
    if accuracy["value"] is None:
        return "The test counts were all noise, and say nothing of its balanced accuracy."
    if mostly_noise(accuracy):
        return f"The test counts were mostly noise: they put its balanced accuracy anywhere from {interval(accuracy)}."
    if accuracy["value"] == 1:  # noise took it past the end
        return f"By noised counts its balanced accuracy was {figure(accuracy['low'])} or more."
    return f"By noised counts its balanced accuracy was about {figure(accuracy['value'])}."


def best_guess(epsilon: float, delta: float) -> float:
    """How often a test can tell two equally likely neighbours apart: (e^epsilon + delta) / (e^epsilon + 1)."""
    return 1 - (1 - delta) / (1 + math.exp(epsilon))


def meaning_of(epsilon: float, delta: float, unit: str) -> str:
    """What the guarantee means for one patient or image. The figure is rounded up, so that it stays a bound."""
    guesser = f"someone who knows all the other data, and guesses at even odds whether that {unit} took part,"
    bound = math.ceil(10_000 * best_guess(epsilon, delta)) / 10_000
    if bound >= 1:
        return f"So large an epsilon promises little: {guesser} may be right nearly always."
    return (
        f"By this bound, {guesser} is right at most {percent(bound, 2)} of the time. "
        "A coin is right 50% of the time, and a smaller epsilon comes nearer to that."
    )


def int8_line(checks: Mapping[str, Any]) -> str:
    """How an int8 graph differed from its model."""
    others = "images of other patients" if checks["by_patient"] else "other images (there were no patient ids)"
    return (
        f"It was fitted on {checks['measured']:,} images. Of {checks['held_out']:,} {others}, "
        f"{checks['labels_changed']:,} got another label than from the full model. Probabilities moved by "
        f"{checks['mean_gap']:.4f} on average, and by {checks['largest_gap']:.3f} at most."
    )
