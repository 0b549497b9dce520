"""Mislabelled canaries in one real training run. The auditor sees only the finished bundle."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedsmear.audit.bench import Bench, NotTested, Population, probabilities
from fedsmear.audit.statistics import bound_from
from fedsmear.models.bundle import Bundle

MOST_IMAGES = 2400
BACKGROUND = 2000  # ordinary training images
IMAGES_A_PATIENT = 4
FEWEST = 40


def black_box(bundle: Bundle, population: Population, bench: Bench) -> dict[str, dict[str, Any]]:
    """A lower bound on epsilon for each unit.

    By unit. Canaries are test images under new patient ids, and a coin decides whether each trains.
    """
    rng, size, images = np.random.default_rng(), bundle.image.size, population.images
    rows = rng.permutation(population.sample("test", size, bench.effort))[: round(bench.effort * MOST_IMAGES)]
    validation = population.sample("validation", size, bench.effort)[:500]
    if len(rows) < FEWEST or not len(validation):
        raise NotTested(f"it needs {FEWEST} test images to make canaries from, and some for validation")
    singles = len(rows) // 3
    rows[singles:] = rows[singles:][np.argsort(images.patients[rows[singles:]], kind="stable")]
    canary = np.append(np.arange(singles), singles + np.arange(len(rows) - singles) // IMAGES_A_PATIENT)
    included, classes = rng.random(canary.max() + 1) < 0.5, len(bundle.classes)

    labels, patients = images.labels.copy(), images.patients.copy()
    owners, labs = images.owners.astype(object), population.labs.copy()
    labels[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
    patients[rows], labs[rows] = patients.max() + 1 + canary, canary % (labs.max() + 1)
    owners[rows] = [f"canary {number}" for number in canary]
    planted = replace(images, labels=labels, patients=patients, owners=owners.astype(str))
    background = rng.permutation(population.sample("train", size, bench.effort))[: round(bench.effort * BACKGROUND)]
    training = np.concatenate([background, rows[included[canary]]])
    trained = bench.train(
        replace(population, images=planted, labs=labs).dealt(train=training, validation=validation, test=validation[:1])
    )

    # The released bundle never saw a canary, so it tells how hard each one is.
    after, before = (
        np.log(probabilities(model, planted.subset(rows))[np.arange(len(rows)), -1, labels[rows]] + 1e-12)
        for model in (trained, bundle)
    )
    surprise = after - np.polyval(np.polyfit(before, after, 1), before) if before.std() > 1e-6 else after
    scores, delta = np.bincount(canary, surprise), bench.settings.privacy.delta
    return {
        "image": bound_from(scores[:singles], included[:singles], delta),
        "patient": bound_from(scores[singles:], included[singles:], delta),
    }
