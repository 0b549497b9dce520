"""Scores and 95% intervals from summed tallies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsmear.fusion.histograms import average_precision, defined_mean, flagged, ratio, roc_auc
from fedsmear.report.tally import Tally

TITLES = {
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "f1": "F1",
    "roc_auc": "ROC-AUC",
    "pr_auc": "PR-AUC",
    "kappa": "Kappa",
    "mcc": "MCC",
    "calibration_error": "Calibration error",
}
FUSED = "fused"
EQUAL_PAIR = "equal pair"
FEWEST_PATIENTS = 3  # below this, resampling would show a certainty that is not there
CURVE_POINTS = 200


def class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    hits = np.diagonal(confusion, axis1=-2, axis2=-1)
    support, calls = confusion.sum(axis=-1), confusion.sum(axis=-2)
    others = support.sum(axis=-1, keepdims=True) - support
    return {
        "sensitivity": ratio(hits, support),
        "specificity": ratio(others - calls + hits, others),
        "precision": ratio(hits, calls),
        "f1": ratio(2 * hits, support + calls),
    }


def decision_scores(confusion: np.ndarray, positive: int | None) -> dict[str, np.ndarray]:
    """With no positive class, the macro average over the classes that occur."""
    support, calls = confusion.sum(axis=-1), confusion.sum(axis=-2)
    total, right = support.sum(axis=-1), np.trace(confusion, axis1=-2, axis2=-1)
    scores = {"accuracy": ratio(right, total)}
    for name, values in class_scores(confusion).items():
        occurring = np.where(support > 0, values if name == "specificity" else np.nan_to_num(values), np.nan)
        scores[name] = defined_mean(occurring) if positive is None else values[..., positive]
    chance = (support * calls).sum(axis=-1)
    spread = (total**2 - (calls**2).sum(axis=-1)) * (total**2 - (support**2).sum(axis=-1))
    scores["kappa"] = ratio(right * total - chance, total**2 - chance)
    scores["mcc"] = ratio(right * total - chance, np.sqrt(np.maximum(spread, 0)))
    return scores


def replicated_scores(sums: Tally, positive: int | None) -> dict[str, np.ndarray]:
    """Each score as (1 + replicates, models)."""
    scores = decision_scores(sums["confusion"].astype(np.float64), positive)
    for name, area in (("roc_auc", roc_auc), ("pr_auc", average_precision)):
        coarse = defined_mean(area(sums["histogram"]))
        # Replicates use coarser bins to stay small, so they give only the spread around the fine value.
        scores[name] = np.clip(coarse - coarse[0] + defined_mean(area(sums["fine_histogram"])), 0, 1)
    images, right, confidence = np.moveaxis(sums["reliability"], -2, 0)
    scores["calibration_error"] = ratio(np.abs(right - confidence).sum(axis=-1), images.sum(axis=-1))
    return {name: scores[name] for name in TITLES}


def estimate(replicates: np.ndarray, patients: float) -> dict[str, float | None]:
    value, others = replicates[0], replicates[1:][~np.isnan(replicates[1:])]
    if np.isnan(value) or patients < FEWEST_PATIENTS or not len(others):
        return {"value": _number(value), "low": None, "high": None}
    low, high = np.percentile(others, [2.5, 97.5])
    return {"value": float(value), "low": float(min(low, value)), "high": float(max(high, value))}


def summarise(
    sums: Tally, models: Sequence[str], classes: Sequence[str], positive: int | None, curves: bool = False
) -> dict[str, Any]:
    patients = float(sums["patients"])
    scores = replicated_scores(sums, positive)
    results: dict[str, Any] = {}
    for model, name in enumerate(models):
        confusion = sums["confusion"][0, model]
        by_class = class_scores(confusion)
        results[name] = {score: estimate(values[:, model], patients) for score, values in scores.items()} | {
            "confusion": confusion.round().astype(int).tolist(),
            "per_class": {
                label: {score: _number(values[index]) for score, values in by_class.items()}
                for index, label in enumerate(classes)
            },
            "macro": _averaged(by_class, confusion.sum(axis=1) > 0),
            "weighted": _averaged(by_class, confusion.sum(axis=1)),
        }
        if name == FUSED:  # another run on the same labs and seed resamples alike, so runs can be compared in pairs
            results[name]["resampled_accuracy"] = [_number(value) for value in scores["accuracy"][1:, model].round(5)]
        if curves:
            results[name]["curves"] = _curves(sums["fine_histogram"][model], sums["reliability"][0, model])
    return {"images": round(float(sums["confusion"][0, 0].sum())), "patients": round(patients), "models": results}


def _averaged(by_class: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, float | None]:
    means = {score: ratio(np.nan_to_num(values) @ weights, weights.sum()) for score, values in by_class.items()}
    return {score: _number(float(mean)) for score, mean in means.items()}


def accuracy_gain(sums: Tally, model: int, over: int) -> dict[str, float | None]:
    """Paired: both models are scored on the same resampled patients."""
    accuracy = decision_scores(sums["confusion"].astype(np.float64), None)["accuracy"]
    return estimate(accuracy[:, model] - accuracy[:, over], float(sums["patients"]))


def _curves(histogram: np.ndarray, reliability: np.ndarray) -> dict[str, list[list[float]]]:
    """With several classes, all of their one-against-the-rest decisions together."""
    false, true = flagged(histogram.sum(axis=0))
    recall, fallout = ratio(true, true[-1]), ratio(false, false[-1])
    travelled = np.nan_to_num(recall) + np.nan_to_num(fallout)
    kept = np.unique(
        np.searchsorted(travelled, np.linspace(1e-9, travelled[-1], 2 * CURVE_POINTS)).clip(max=len(true) - 1)
    )
    images, right, confidence = reliability

    def points(*columns: np.ndarray) -> list[list[float]]:
        table = np.column_stack(columns)
        return table[~np.isnan(table).any(axis=1)].round(5).tolist()

    return {
        "roc": points(np.append(0, fallout[kept]), np.append(0, recall[kept])),
        "pr": points(recall[kept], ratio(true, true + false)[kept]),
        "reliability": points(ratio(confidence, images), ratio(right, images), images),
    }


def _number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
