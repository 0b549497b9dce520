"""Results that an earlier release stored, brought up to what the pages show."""

from typing import Any

import numpy as np

from fedsmear.report.jackknife import estimate
from fedsmear.report.metrics import BALANCED, balanced_accuracy


def upgraded(stored: Any) -> Any:
    """The same tree, with a balanced accuracy beside each confusion matrix that lacks one."""
    if not isinstance(stored, dict):
        return stored
    if BALANCED in stored or not isinstance(stored.get("confusion"), list):
        return {key: upgraded(part) for key, part in stored.items()}
    score = estimate(float(balanced_accuracy(np.array(stored["confusion"])).clip(0, 1)), np.nan, 0)
    # Noised scores must show their noise. The mean of two intervals is wide enough for the mean of their scores.
    if "per_class" not in stored and score["value"] is not None:
        parts = [stored["sensitivity"], stored["specificity" if len(stored["confusion"]) == 2 else "sensitivity"]]
        score = {end: (parts[0][end] + parts[1][end]) / 2 for end in score}
    return stored | {BALANCED: score}
