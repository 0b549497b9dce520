"""Roughly how many patients or images take part."""

import math
from typing import Any

from fedsmear.protocol.noised import NoisedCensus
from fedsmear.protocol.plan import SPLITS
from fedsmear.protocol.promise import summed_noise, units_needed_to_choose
from fedsmear.server.federation import Federation


def take_census(federation: Federation) -> dict[str, Any]:
    plan = federation.plan
    units = dict(zip(SPLITS, federation.aggregate(NoisedCensus())["sums"].sum(axis=1).tolist(), strict=True))
    noise = summed_noise(plan, "census") * math.sqrt(len(plan.classes))
    return {
        "units": units,
        "noise": noise,
        "can_choose": units["validation"] - 2 * noise >= units_needed_to_choose(plan),
    }
