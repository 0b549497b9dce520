"""Membership inference on a released bundle: a loss threshold, and RMIA (Zarifzadeh, Liu and Shokri 2024)."""

from typing import Any

import numpy as np

from fedsmear.audit.bench import Bench, NotTested, Population, probabilities
from fedsmear.audit.statistics import judge
from fedsmear.configs.heads import HeadSettings
from fedsmear.models.bundle import Bundle
from fedsmear.report.metrics import FUSED
from fedsmear.seeds import stream

CONTROL = "control"
FEWEST = 2  # patients on either side


def infer_membership(bundle: Bundle, population: Population, bench: Bench) -> dict[str, Any]:
    """Each attack's success on each model, by image and by patient.

    Members are training images, and non-members test images. Validation images train the control.
    """
    members, others, spare = (
        population.sample(split, bundle.image.size, bench.effort) for split in ("train", "test", "validation")
    )
    if min(len(np.unique(population.images.patients[own])) for own in (members, others)) < FEWEST or not len(spare):
        raise NotTested("it needs two training and two test patients, and one for validation")
    rows = np.concatenate([members, others])
    images, member = population.images.subset(rows), np.arange(len(rows)) < len(members)

    def confidence(model: Bundle) -> np.ndarray:
        return np.maximum(probabilities(model, images)[np.arange(len(rows)), :, images.labels], 1e-300)

    # Each patient is in one of the two reference models, and their halves pay no heed to true membership.
    patient = np.unique(images.patients, return_inverse=True)[1]
    half = stream("audit halves").permutation(patient.max() + 1)[patient] % 2
    references = [
        bench.train(population.dealt(train=rows[half == side], validation=spare[:500], test=spare[:1]))
        for side in (0, 1)
    ]
    usual = np.mean([confidence(model)[:, -1] for model in references], axis=0)
    few = population.dealt(train=spare, validation=spare[:500], test=spare[:1])
    control = bench.changed(heads=HeadSettings()).train(few)

    *each, fused = confidence(bundle).T
    alone = {part.name: own for part, own in zip(bundle.model.members, each, strict=True) if len(each) > 1}
    attacked = {FUSED: fused, **alone, CONTROL: confidence(control)[:, -1]}
    results = []
    for model, own in attacked.items():
        # RMIA counts the population's ratios that lie below an image's own. That keeps the order, and so the curve.
        for attack, scores in {"loss": np.log(own), "RMIA": np.log(own) - np.log(usual)}.items():
            results.append({"model": model, "attack": attack, "unit": "image"} | judge(scores, member, patient))
            if population.has_patients:
                means, whole = (np.bincount(patient, values) / np.bincount(patient) for values in (scores, member))
                results.append(results[-1] | {"unit": "patient"} | judge(means, whole > 0.5, np.arange(len(means))))
    return {"attacks": results}
