"""Calibration and fusion from noised counts. A choice is made only where the counts clearly call for it."""

import math
from typing import Any

from fedsmear.fusion.calibration import temperature_from_counts
from fedsmear.fusion.result import Fusion
from fedsmear.fusion.threshold import threshold_for
from fedsmear.protocol.noised import NoisedBlends, NoisedPositives, NoisedReliability, blend_grid
from fedsmear.protocol.promise import summed_noise
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.predictions import have_labs_predict

CLEARLY = 3  # standard deviations of the noise


def validate_and_fuse(federation: Federation, checkpoint: Checkpoint, census: dict[str, Any]) -> dict[str, Any]:
    plan, can_choose = federation.plan, census["can_choose"]
    members = len(plan.members)
    temperatures, weights, threshold = [1.0] * members, [1 / members] * members, None
    choice: Any = "equal"
    if can_choose:
        have_labs_predict(federation, checkpoint, "validation")
        noise = summed_noise(plan, "reliability")
        counts = federation.aggregate(NoisedReliability())["sums"]
        temperatures = [temperature_from_counts(each, CLEARLY * noise) for each in counts]
        if members > 1:
            gains = federation.aggregate(NoisedBlends(temperatures=tuple(temperatures)))["sums"]
            if gains.max() > CLEARLY * summed_noise(plan, "blends"):
                weights, choice = blend_grid(plan)[gains.argmax()].tolist(), "simplex"
        if (target := plan.settings.fusion.target_sensitivity) is not None:
            request = NoisedPositives(temperatures=tuple(temperatures), weights=tuple(weights))
            positives = federation.aggregate(request)["sums"]
            if positives.sum() > CLEARLY * summed_noise(plan, "positives") * math.sqrt(len(positives)):
                threshold = threshold_for(target, positives)
    fusion = Fusion(fitness="accuracy", temperatures=temperatures, weights=weights, choice=choice, threshold=threshold)
    missed = plan.settings.fusion.target_sensitivity is not None and threshold is None
    return {"validation": "noised counts" if can_choose else "none", "threshold_missing": missed} | fusion.model_dump(
        mode="json"
    )
