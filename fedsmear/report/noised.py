"""Scores from noised counts. Their intervals cover the noise only, not the choice of patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsmear.fusion.histograms import average_precision, defined_mean, roc_auc
from fedsmear.report.metrics import SIGNED, TITLES, decision_scores

DRAWS = 1000
Tables = tuple[np.ndarray, np.ndarray]  # confusion matrices and score histograms, by model


def summarise_noised(counts: Tables, noise: Tables, models: Sequence[str], positive: int | None) -> dict[str, Any]:
    """Each model's scores from noised tables. `noise` is the standard deviation that each table was given."""
    rng = np.random.default_rng(0)
    # Row 0 is what was seen. The others add the known noise again, to show how far it can move a score.
    again = np.append(0, np.ones(DRAWS))
    confusion, histogram = (
        table + np.einsum("d,d...->d...", again, deviation * rng.standard_normal((1 + DRAWS, *table.shape)))
        for table, deviation in zip(counts, noise, strict=True)
    )
    # Negative counts stay in: cutting them off would bias every score towards chance.
    scores = decision_scores(confusion, positive)
    scores |= {"roc_auc": defined_mean(roc_auc(histogram)), "pr_auc": defined_mean(average_precision(histogram))}
    scores["calibration_error"] = np.full(confusion.shape[:2], np.nan)  # it would measure the noise
    results = {
        name: {metric: noised_estimate(scores[metric][:, model], -(metric in SIGNED)) for metric in TITLES}
        | {"confusion": counts[0][model].round(1).tolist()}
        for model, name in enumerate(models)
    }
    return {"noised": True, "images": None, "patients": None, "models": results}


def noised_estimate(draws: np.ndarray, lowest: float) -> dict[str, float | None]:
    """The score `draws[0]`, with the 95% interval of all the draws, clipped to `lowest` and 1."""
    if np.isnan(draws[0]):
        return {"value": None, "low": None, "high": None}
    # A draw that leaves a score undefined could have given anything.
    low = np.percentile(np.nan_to_num(draws, nan=lowest), 2.5)
    high = np.percentile(np.nan_to_num(draws, nan=1), 97.5)
    value, low, high = np.clip([draws[0], min(low, draws[0]), max(high, draws[0])], lowest, 1).tolist()
    return {"value": value, "low": low, "high": high}
