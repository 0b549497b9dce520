"""Independent random streams from one seed. Never for privacy: see `fedsmear.privacy`."""

import hashlib

import numpy as np


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on the `repr` of every part."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def stream(*parts: object) -> np.random.Generator:
    """A generator that is seeded by the parts."""
    return np.random.default_rng(derive_seed(*parts))
