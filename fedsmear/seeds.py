"""Independent random streams from one seed. Never for privacy: see `fedsmear.privacy`."""

import hashlib

import numpy as np


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def stream(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
