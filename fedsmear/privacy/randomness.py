"""Randomness that must not be guessed: the AES-256-CTR key stream, and exact noise for integers."""

import math
import os
from collections.abc import Iterator

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

KEY_BYTES = 32
CHUNK_BYTES = 1 << 18  # small enough to stay in the processor's cache
EXACT_CHUNK = 1 << 16  # draws, which come back as a list
_ZEROS = memoryview(bytes(CHUNK_BYTES))


class KeyStream:
    """Cryptographic random numbers. Without a key, the operating system gives one. A key serves one stream only."""

    def __init__(self, key: bytes | None = None) -> None:
        self._cipher = Cipher(algorithms.AES256(key or os.urandom(KEY_BYTES)), modes.CTR(bytes(16))).encryptor()
        self._buffer = bytearray(CHUNK_BYTES + 16)

    def alongside(self, array: np.ndarray, dtype: np.dtype) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each piece of `array`, as a view, with as many random integers. Those are good until the next."""
        flat, step = array.reshape(-1, copy=False), CHUNK_BYTES // dtype.itemsize
        for start in range(0, len(flat), step):
            piece = flat[start : start + step]
            self._cipher.update_into(_ZEROS[: len(piece) * dtype.itemsize], self._buffer)
            yield piece, np.frombuffer(self._buffer, dtype, len(piece))

    def uniform(self, count: int) -> np.ndarray:
        """`count` uniform numbers, strictly between 0 and 1."""
        values = np.empty(count)
        for piece, random in self.alongside(values, np.dtype("<u8")):
            piece[:] = _open_unit_interval(random)
        return values

    def add_gaussian(self, values: np.ndarray, deviation: float) -> None:
        """Adds Gaussian noise in place and in float64, by the inverse of the distribution function."""
        import torch  # its erfinv is the quickest, and masks need none

        for piece, random in self.alongside(values, np.dtype("<u8")):
            centred = torch.from_numpy(2 * _open_unit_interval(random) - 1)
            piece += centred.erfinv_().numpy() * (deviation * math.sqrt(2))


def discrete_gaussian(scale: float, count: int) -> np.ndarray:
    """`count` exact draws of the discrete Gaussian (Canonne, Kamath and Steinke 2020), as int64.

    OpenDP samples them in rational arithmetic, from OpenSSL's generator.
    """
    from opendp import domains, measurements, metrics, mod  # large, and only shared noise needs it

    mod.enable_features("contrib")
    integers = domains.vector_domain(domains.atom_domain(T="i64"))
    add_noise = measurements.make_gaussian(integers, metrics.l2_distance(T="i64"), scale)
    draws = np.zeros(count, np.int64)
    for start in range(0, count, EXACT_CHUNK):
        draws[start : start + EXACT_CHUNK] = add_noise(draws[start : start + EXACT_CHUNK])
    return draws


def _open_unit_interval(random: np.ndarray) -> np.ndarray:
    return ((random >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
