"""Figures and verdicts in words, for the page and the terminal alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsmear.errors import some
from fedsmear.report.detection import BOX_TITLES
from fedsmear.report.metrics import BALANCED, FUSED, SHOWN, TITLES
from fedsmear.report.rounding import percent, rounded

PERCENTAGES = {BALANCED, "accuracy", "sensitivity", "specificity", "precision", "f1", "recall", "count_error"}
HEADLINE = (BALANCED, "sensitivity", "specificity", "accuracy", "roc_auc")
FEW_IMAGES = 20  # of a class: one more miss moves its score by five points
Estimate = Mapping[str, Any]


def figure(value: float | None, metric: str = "accuracy") -> str:
    if value is None:
        return "n/a"
    return percent(value) if metric in PERCENTAGES else rounded(value, 3)


def interval(estimate: Estimate, metric: str = "accuracy") -> str:
    # A perfect score has no spread among patients, which is not the same as certainty.
    if estimate["low"] == estimate["high"]:
        return ""
    return f"{figure(estimate['low'], metric).rstrip('%')} to {figure(estimate['high'], metric)}"


def score_lines(scores: Mapping[str, Estimate], metrics: tuple[str, ...] = tuple(SHOWN)) -> list[str]:
    """A line for each score. On images of one class alone, accuracy would pass for a result, so it is left out."""
    one_class = BALANCED in scores and scores[BALANCED]["value"] is None
    return [
        f"  {(TITLES | BOX_TITLES)[metric]:<18}{figure(scores[metric]['value'], metric):>7}"
        + (f"   (95% interval {span})" if (span := interval(scores[metric], metric)) else "")
        for metric in metrics
        if not (one_class and metric == "accuracy")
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


def box_lines(scores: Mapping[str, Any]) -> list[str]:
    lines = score_lines(scores, tuple(metric for metric in BOX_TITLES if scores[metric]["value"] is not None))
    for name, own in scores["per_class"].items():
        if "labelled" in own:
            counts = f"{own['found']:,} found, {own['labelled']:,} labelled"
            lines.append(f"  {name}: AP@0.5 {figure(own['map50']['value'], 'map50')}; {counts}")
    return lines


def box_flaws(counts: Mapping[str, Any]) -> list[str]:
    told = {
        "clipped": "Boxes that ran over the edge and were clipped",
        "dropped": "Boxes that were empty, outside the image, crowds, points or lines, and were dropped",
        "difficult": "Boxes marked difficult, which count as neither hits nor misses",
        "without_label_file": "Images without a label file, taken to hold nothing",
    }
    return [f"{text}: {counts[key]:,}." for key, text in told.items() if counts.get(key)]


def gain_verdict(gain: Estimate | None) -> str:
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
    fusion = results["fusion"]
    parts = sorted(zip(fusion["weights"], results["members"], strict=True), key=lambda part: -part[0])
    parts = [(weight, name) for weight, name in parts if weight >= 0.0005]
    if len(results["members"]) == 1:
        return ""
    if len(parts) == 1:
        return f"Validation chose {parts[0][1]} alone."
    if fusion["choice"] == "equal" and results.get("balance", {}).get("scarce"):
        return f"All {len(parts)} models have equal weights."
    if fusion["choice"] == "equal":
        return f"Validation found nothing clearly better than all {len(parts)} models at equal weights, and kept those."
    return f"Validation chose a blend: {some([f'{weight:.2f} of {name}' for weight, name in parts])}."


def points(change: Estimate) -> str:
    if change["value"] is None:
        return "n/a"
    span = "" if change["low"] is None else f" ({100 * change['low']:+.2f} to {100 * change['high']:+.2f})"
    return f"{100 * change['value']:+z.2f}{span}"


def worth_it(lab: str, gain: Estimate) -> str:
    if gain["value"] is None:
        return f"{lab} has too little data to tell."
    if gain["low"] is None or gain["low"] <= 0 <= gain["high"]:
        return f"For {lab}, federating made no clear difference: {points(gain)} points."
    return f"For {lab}, federating {'helped' if gain['value'] > 0 else 'hurt'}: {points(gain)} points."


def worst_lab(labs: Mapping[str, Any]) -> str:
    """Among the labs that have test images and show their scores."""
    shown = {name: own["models"][FUSED] for name, own in labs.items() if own and own["images"]}
    if not shown:
        return "The labs withheld their own scores, so the worst is not known."
    detects = "map50" in next(iter(shown.values()))
    metric, title = ("map50", "an mAP@0.5") if detects else (BALANCED, "a balanced accuracy")
    ranked = {lab: own[metric]["value"] for lab, own in shown.items() if detects or own[metric]["value"] is not None}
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
    if scores["deviation"] is None:
        return figure(scores["mean"], metric)
    deviation = f"{100 * scores['deviation']:.1f}" if metric in PERCENTAGES else f"{scores['deviation']:.3f}"
    return f"{figure(scores['mean'], metric)} ± {deviation}"


def mostly_noise(accuracy: Estimate) -> bool:
    return accuracy["value"] is None or accuracy["high"] - accuracy["low"] > 0.1


def noised_verdict(accuracy: Estimate) -> str:
    if accuracy["value"] is None:
        return "The test counts were all noise, and say nothing of its balanced accuracy."
    if mostly_noise(accuracy):
        return f"The test counts were mostly noise: they put its balanced accuracy anywhere from {interval(accuracy)}."
    return f"By noised counts its balanced accuracy was about {figure(accuracy['value'])}."


def _class_mix(results: Mapping[str, Any]) -> list[str]:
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


def cautions(results: Mapping[str, Any]) -> list[str]:
    notes, found = results["notes"], []
    if notes.get("synthetic"):
        found.append("The images are synthetic. These scores say nothing about real smears.")
    if notes.get("patients_ignored"):
        found.append(
            "Leaky: split=image lets one patient's images lie in both training and test, as the papers' protocol "
            "does. Scores are likely too high, and their intervals too narrow."
        )
    elif notes.get("split_by") == "image":
        found.append(
            "Patient ids were missing, so the split is by image. One patient's images may lie in both training "
            "and test: scores are likely too high, and their intervals too narrow."
        )
    tested = (results.get("exact") or results.get("test") or {}).get("overall")
    if tested and tested["images"] and not results.get("detects"):
        found += gaps(tested["models"][FUSED], results["classes"], results["positive"])
    found += _class_mix(results)
    if notes.get("fused_again"):
        found.append(
            "This run fused an earlier run's models again, and scored the same test patients. "
            "Choose between such runs by their validation figures."
        )
    if results.get("fusion", {}).get("threshold_missing"):
        found.append("No threshold was set for the target sensitivity: the validation counts were mostly noise.")
    if unlike := [lab for lab, own in results.get("drift", {}).get("labs", {}).items() if own and own["unlike"]]:
        found.append(f"The images at {some(unlike)} are unlike the other labs'. Check stain, microscope and class mix.")
    for name, head in results.get("heads", {}).items():
        if head["never_calls"]:
            found.append(f"{name} never calls {some(head['never_calls'])}: too few patients to form a neighbour.")
    if blind := [str(n) for n, fold in enumerate(results.get("folds", ()), 1) if fold.get(BALANCED, 0) is None]:
        found.append(
            f"Sensitivity or specificity cannot be measured in fold {some(blind)}, whose test images are of one class. "
            "A mean is over the folds that have the score."
        )
    if results.get("task") == "folds" and results["privacy"]["differential_privacy"]:
        found.append(results["privacy"]["statement"])
    return found + notes.get("stand_ins", [])
