"""The learning rate over a whole study."""

import math


def schedule(progress: float, warmup: float) -> float:
    """Linear warm-up, then a cosine down to zero at the end of the last round."""
    return min(progress / warmup if warmup else 1.0, (1 + math.cos(math.pi * progress)) / 2)
