"""A private detector: DP-SGD with Adam at the coordinator, and no validation round."""

import math
from typing import Any

import numpy as np

from fedsmear.progress import progress_bar
from fedsmear.protocol.detection import DetectorGradient, NoisedFieldCensus, NoisedMatches, detector_of
from fedsmear.protocol.plan import SPLITS
from fedsmear.protocol.promise import summed_noise
from fedsmear.report.detection import summarise_noised_matches
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.detection import have_labs_find, shipped
from fedsmear.server.federation import Federation
from fedsmear.strategies.schedule import schedule

DECAYS = (0.9, 0.99)


def take_census(federation: Federation) -> dict[str, Any]:
    units = federation.aggregate(NoisedFieldCensus())["sums"][:, 0].tolist()
    return {"units": dict(zip(SPLITS, units, strict=True)), "noise": summed_noise(federation.plan, "census")}


def train(federation: Federation, checkpoint: Checkpoint) -> dict[str, Any]:
    """Adam's steps do not depend on the gradient's scale, so no count of units is needed."""
    plan, state = federation.plan, checkpoint.state(0)
    backbone, rounds, moved = (
        plan.backbones[0],
        plan.settings.detect.private_rounds,
        detector_of(plan, "best").trainable(),
    )
    with progress_bar("Training", rounds, "rounds") as bar:
        bar.n = bar.last_print_n = len(state.history)
        for number in range(len(state.history) + 1, rounds + 1):
            sums = federation.aggregate(DetectorGradient(member=0, round=number), state.current)["sums"]
            gradient = sums.astype(np.float32) * moved
            first = DECAYS[0] * state.memory.get("first", 0) + (1 - DECAYS[0]) * gradient
            second = DECAYS[1] * state.memory.get("second", 0) + (1 - DECAYS[1]) * gradient**2
            rate = backbone.lr * schedule((number - 0.5) / rounds, plan.settings.train.warmup)
            rate *= math.sqrt(1 - DECAYS[1] ** number) / (1 - DECAYS[0] ** number)
            parameters = state.current["parameters"] - rate * first / (np.sqrt(second) + 1e-6)
            state.current, state.memory = (
                state.current | {"parameters": parameters},
                {"first": first, "second": second},
            )
            state.best, state.best_round = state.current, number
            state.history.append({"round": number})
            checkpoint.keep_state(0, state)
            bar.update()
    return {backbone.name: state.summary(backbone.parameters)}


def run_test(federation: Federation, checkpoint: Checkpoint, fusion: dict[str, Any]) -> dict[str, Any]:
    plan, overall = federation.plan, None
    if federation.can_sum():
        have_labs_find(federation, checkpoint, [shipped(fusion)], "test")
        counts = federation.aggregate(NoisedMatches(models=(shipped(fusion),)))["sums"]
        overall = summarise_noised_matches(counts, summed_noise(plan, "matches"), plan.classes)
    return {"overall": overall, "labs": dict.fromkeys(plan.labs), "subgroups": {}}
