"""A lower bound on epsilon from one run with canaries (Steinke, Nasr and Jagielski 2023)."""

from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

DOUBT = 0.05
GUESSED_SHARES = (0.02, 0.1, 0.3, 1.0)  # tried in turn, and paid for by dividing the doubt


def chance(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """At most this is the probability of so many right guesses, if the mechanism has that epsilon and delta."""
    answers = binom(guesses, expit(epsilon))
    nearly = np.cumsum(answers.pmf(np.arange(right - 1, -1, -1))) / np.arange(1, right + 1)
    return float(answers.sf(right - 1) + 2 * canaries * delta * nearly.max(initial=0))


def least_epsilon(canaries: int, guesses: int, right: int, delta: float, doubt: float = DOUBT) -> float:
    if chance(canaries, guesses, right, 0, delta) >= doubt:
        return 0.0
    return float(brentq(lambda epsilon: chance(canaries, guesses, right, epsilon, delta) - doubt, 0, 30))


def bound_from(scores: np.ndarray, included: np.ndarray, delta: float) -> dict[str, Any]:
    """Guesses that the highest scores were included and the lowest were not, and abstains on the rest."""
    ranked, doubt, tried = included[np.argsort(scores, kind="stable")], DOUBT / len(GUESSED_SHARES), []
    for share in GUESSED_SHARES:
        each = max(1, int(share * len(scores)) // 2)
        right = int(ranked[-each:].sum() + (~ranked[:each]).sum())
        tried.append((least_epsilon(len(scores), 2 * each, right, delta, doubt), 2 * each, right))
    epsilon, guesses, right = max(tried)
    reach = least_epsilon(len(scores), len(scores), len(scores), delta, doubt)
    return {"epsilon": epsilon, "canaries": len(scores), "guesses": guesses, "right": right, "reach": reach}
