"""Test results as sums, with a bootstrap over patients that needs no patient to leave a lab.

Each replicate weights every patient by a Poisson(1) draw. Such draws are independent, so labs make their own,
and the summed replicates are a bootstrap of all patients together. Replicate 0 has every weight at one.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array

from fedsmear.fusion.histograms import bin_of, scored_classes
from fedsmear.fusion.threshold import decide

REPLICATES = 400
FINE_BINS = 4096
RELIABILITY_BINS = 15
Tally = Mapping[str, np.ndarray]


def tally_shapes(models: int, classes: int, positive: int | None, replicates: int) -> dict[str, tuple[int, ...]]:
    scored = len(scored_classes(classes, positive))
    return {
        "patients": (),
        "confusion": (1 + replicates, models, classes, classes),
        "fine_histogram": (models, scored, 2, FINE_BINS),
        "histogram": (1 + replicates, models, scored, 2, max(16, 2 * (128 // scored))),
        "reliability": (1 + replicates, models, 3, RELIABILITY_BINS),  # images, right ones, summed confidence
    }


def tally(
    probabilities: np.ndarray,
    thresholds: Sequence[float | None],
    labels: np.ndarray,
    patients: np.ndarray,
    positive: int | None,
    rng: np.random.Generator,
    replicates: int = REPLICATES,
) -> dict[str, np.ndarray]:
    """For probabilities (images, models, classes) and a threshold for each model."""
    _, models, classes = probabilities.shape
    sums = {name: np.zeros(shape) for name, shape in tally_shapes(models, classes, positive, replicates).items()}
    everyone, patient = np.unique(patients, return_inverse=True)
    sums["patients"] += len(everyone)
    draws = np.ones((len(everyone), 1 + replicates), dtype=np.float64)
    draws[:, 1:] = rng.poisson(1, (len(everyone), replicates))

    def add_up(target: np.ndarray, cell: np.ndarray, values: np.ndarray | float = 1.0) -> None:
        entries = np.broadcast_to(values, cell.shape).astype(np.float64)
        by_patient = csr_array((entries, (cell, patient)), shape=(target[0].size, len(everyone)))
        target += (by_patient @ draws[:, : len(target)]).T.reshape(target.shape)

    for model, threshold in enumerate(thresholds):
        scores = probabilities[:, model]
        add_up(sums["confusion"][:, model], labels * classes + decide(scores, positive, threshold))
        for place, index in enumerate(scored_classes(classes, positive)):
            for target in (sums["fine_histogram"][None, model, place], sums["histogram"][:, model, place]):
                bins = target.shape[-1]
                add_up(target, (labels == index) * bins + bin_of(scores[:, index], bins))
        confidence = scores.max(axis=1)
        cell = np.minimum((confidence * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
        for row, values in enumerate((1.0, scores.argmax(axis=1) == labels, confidence)):
            add_up(sums["reliability"][:, model, row], cell, values)
    return sums
