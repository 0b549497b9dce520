"""Calibration: temperature scaling, and the threshold for a wanted sensitivity."""

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from fedsmear.fusion.histograms import FLOOR, lower_edges

TEMPERATURES = 2.0 ** np.linspace(-2, 3, 81)
# The cost, in nats, of moving a temperature by a factor of e. Without it a small validation set that is
# classified perfectly would drive the temperature to its lowest value.
PRIOR_STRENGTH = 2.0


def with_temperature(probabilities: np.ndarray, temperature: float | np.ndarray) -> np.ndarray:
    """Probabilities (..., classes) after dividing their logits by `temperature`."""
    return softmax(np.log(np.maximum(probabilities, FLOOR)) / temperature, axis=-1)


def temperature_losses(probabilities: np.ndarray, labels: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """Summed log loss (members, temperatures) for probabilities (rows, members, classes).

    `offsets` put back the rarity of classes that training took out, so that the common class does not rule the fit.
    """
    logits = np.log(np.maximum(probabilities, FLOOR))
    rows = np.arange(len(labels))
    losses = [-log_softmax(logits / value + offsets, axis=-1)[rows, :, labels].sum(axis=0) for value in TEMPERATURES]
    return np.stack(losses, axis=1)


def best_temperatures(losses: np.ndarray) -> np.ndarray:
    """Each member's temperature of least penalised loss, from losses (members, temperatures)."""
    return TEMPERATURES[np.argmin(losses + PRIOR_STRENGTH * np.log(TEMPERATURES) ** 2, axis=1)]


def temperature_from_counts(counts: np.ndarray, margin: float) -> float:
    """The temperature that minimises the top class's Brier score, from noised counts (wrong and right, bins).

    It is 1 unless the gain passes `margin` a count. Unlike log loss the Brier score is bounded, so noise in the bin of
    confident mistakes cannot decide the fit.
    """
    bins = counts.shape[1]
    middles = lower_edges(2 * bins)[1::2]
    confidence = expit(logit(middles) / TEMPERATURES[:, None])
    gains = np.hstack([middles**2 - confidence**2, (1 - middles) ** 2 - (1 - confidence) ** 2])
    gain = gains @ counts.ravel()
    clear = gain > margin * np.linalg.norm(gains, axis=1) + 1e-9
    return float(TEMPERATURES[np.where(clear, gain, -np.inf).argmax()]) if clear.any() else 1.0


def decide(probabilities: np.ndarray, positive: int | None, threshold: float | None) -> np.ndarray:
    """The predicted class: the most probable, or the positive one wherever it reaches the threshold."""
    if threshold is None or positive is None:
        return probabilities.argmax(axis=-1)
    return np.where(probabilities[..., positive] >= threshold, positive, 1 - positive)


def threshold_for(sensitivity: float, positives: np.ndarray) -> float:
    """The highest bin edge at which the target is met, given the histogram of diseased images."""
    found = np.cumsum(positives[::-1])[::-1]
    return float(lower_edges(len(positives))[found >= sensitivity * found[0] - 1e-9].max())
