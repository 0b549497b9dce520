"""Which labs train in a round."""

import math
from collections.abc import Mapping, Sequence

import numpy as np


def chosen_count(labs: int, share: float) -> int:
    """How many labs train in a round: `share` of them, rounded up."""
    return math.ceil(labs * share - 1e-9)


def select(
    appeal: Mapping[str, float], share: float, earlier: Sequence[Sequence[str]], rng: np.random.Generator
) -> list[str]:
    """The round's labs, drawn in proportion to their appeal. Those that have waited twice the fair time go first."""
    labs, fair = list(appeal), math.ceil(1 / share)
    waits = [next((ago for ago, chosen in enumerate(reversed(earlier)) if lab in chosen), len(earlier)) for lab in labs]
    overdue = np.where(np.array(waits) >= 2 * fair, waits, 0)
    luck = np.log(np.maximum(list(appeal.values()), 1e-12)) + rng.gumbel(size=len(labs))
    return sorted(labs[place] for place in np.lexsort((-luck, -overdue))[: chosen_count(len(labs), share)])
