"""The test round on noised counts."""

from typing import Any

import numpy as np

from fedsmear.protocol.noised import NOISED_BINS, NoisedTestCounts
from fedsmear.protocol.promise import summed_noise
from fedsmear.report.metrics import FUSED
from fedsmear.report.noised import summarise_noised
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.predictions import have_labs_predict
from fedsmear.server.testing import models_to_test


def run_test(federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any]) -> dict[str, Any]:
    plan = federation.plan
    withheld = {"overall": None, "gain": None, "labs": dict.fromkeys(plan.labs), "subgroups": {}}
    if not federation.can_sum():
        return withheld
    have_labs_predict(federation, checkpoint, "test")
    # Every further model would take budget from the one that matters.
    models = tuple(model for model in models_to_test(plan, fusion) if model.name == FUSED)
    request = NoisedTestCounts(temperatures=fusion["temperatures"], models=models)
    scale, classes = request.scale(plan), len(plan.classes)
    counts = federation.aggregate(request)["sums"] / scale

    def unflatten(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        confusion, histogram = np.split(rows, [classes**2], axis=-1)
        return confusion.reshape(*rows.shape[:-1], classes, classes), histogram.reshape(
            *rows.shape[:-1], -1, 2, NOISED_BINS
        )

    noise = np.broadcast_to(summed_noise(plan, "test") / scale, counts.shape)
    overall = summarise_noised(unflatten(counts), unflatten(noise), [model.name for model in models], plan.positive)
    return withheld | {"overall": overall}
