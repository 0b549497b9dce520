"""How well an attack's scores tell members from non-members."""

from typing import Any

import numpy as np
from scipy.stats import rankdata

from fedsmear.seeds import stream

RATES = (0.01, 0.001)
FEWEST_FALSE = 3  # false positives that a rate must allow for it to be measured
REPLICATES = 300


def judge(scores: np.ndarray, member: np.ndarray, patients: np.ndarray) -> dict[str, Any]:
    """A higher score says "member". Intervals resample patients, members and non-members apart."""
    rng, level = stream("audit bootstrap"), np.unique(-scores, return_inverse=True)[1]
    sides = [(level[own], np.unique(patients[own], return_inverse=True)[1]) for own in (~member, member)]
    rates = [rate for rate in RATES if (~member).sum() * rate >= FEWEST_FALSE]

    def curve(resampled: bool) -> list[np.ndarray]:
        shares = []
        for levels, owner in sides:
            count = owner.max() + 1
            weights = rng.multinomial(count, np.full(count, 1 / count))[owner] if resampled else None
            totals = np.append(0, np.bincount(levels, weights, level.max() + 1).cumsum())
            shares.append(totals / totals[-1])
        return shares

    def figures(false: np.ndarray, true: np.ndarray) -> list[Any]:
        return [np.trapezoid(true, false), *(true[false <= rate].max() for rate in rates)]

    false, true = curve(False)
    replicates = np.array([figures(*curve(True)) for _ in range(REPLICATES)])
    spans = zip(figures(false, true), *np.percentile(replicates, [2.5, 97.5], axis=0), strict=True)
    auc, *found = (
        {"value": float(value), "low": min(low, value), "high": max(high, value)} for value, low, high in spans
    )
    shown = np.unique(np.searchsorted(false, np.geomspace(1 / (~member).sum(), 1, 80) + 1e-12) - 1)
    members, others = int(member.sum()), int((~member).sum())
    return {
        "members": members,
        "non_members": others,
        "auc": auc,
        # Resampling a few patients understates the spread, so chance's own is the floor.
        "error": float(max(replicates[:, 0].std(), _error_by_chance(scores, member, patients, rng))),
        "found_at": dict.fromkeys(map(str, RATES)) | dict(zip(map(str, rates), found, strict=True)),
        "curve": np.column_stack([false[shown], true[shown]]).round(6).tolist(),
    }


def _error_by_chance(scores: np.ndarray, member: np.ndarray, patients: np.ndarray, rng: np.random.Generator) -> float:
    """The spread of the AUC when membership is shuffled among whole patients."""
    _, first, patient, sizes = np.unique(patients, return_index=True, return_inverse=True, return_counts=True)
    shuffled = rng.permuted(np.tile(member[first], (REPLICATES, 1)), axis=1)
    members, ranks = shuffled @ sizes, shuffled @ np.bincount(patient, rankdata(scores))
    return float(np.std((ranks - members * (members + 1) / 2) / (members * (len(scores) - members))))
