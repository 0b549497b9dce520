"""Secure sums by double masking (Bonawitz et al. 2017), without secret sharing.

A lab adds to its integers one mask for each peer, which that peer subtracts, and one mask of its own. The seed
of its own mask goes to each peer in a sealed envelope. Peers open envelopes only when they hold one from every
lab of the cohort, so an attempt that lacks a reply stays masked for good, even if that reply turns up late.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsmear.errors import Refusal
from fedsmear.privacy.randomness import KEY_BYTES, KeyStream

NONCE_BYTES = 12
Integers = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class SecAggRound:
    """One try at one sum. Every key is derived from all of this."""

    study: str
    question: str
    cohort: tuple[str, ...]
    id: str
    content: str = ""  # a digest of the plan, the request and its arrays. Labs told different things open nothing
    sequence: int = 0  # rises with each attempt, so that all labs agree on which of two came later


@dataclass(frozen=True)
class Masker:
    name: str
    key: X25519PrivateKey
    roster: Mapping[str, bytes]  # the public keys that this lab has pinned, its own among them

    def mask(self, answer: Integers, attempt: SecAggRound) -> dict[str, bytes]:
        """Masks `answer` in place. Returns an envelope for each peer."""
        seed, envelopes = os.urandom(KEY_BYTES), {}
        _apply(answer, seed, np.add)
        for peer in self._peers(attempt):
            low, high = sorted((self.name, peer))
            _apply(answer, self._derive(peer, attempt, "mask", low, high), np.add if self.name == low else np.subtract)
            nonce = os.urandom(NONCE_BYTES)
            sealer = AESGCM(self._derive(peer, attempt, "envelope", self.name, peer))
            envelopes[peer] = nonce + sealer.encrypt(nonce, seed, None)
        return envelopes

    def open(self, envelopes: Mapping[str, bytes], attempt: SecAggRound) -> dict[str, bytes]:
        """The peers' seeds. Never its own: a lab that was left behind cannot unmask itself."""
        if set(envelopes) != set(self._peers(attempt)):
            raise Refusal("it was not shown a reply from every lab of the cohort")
        try:
            return {
                peer: AESGCM(self._derive(peer, attempt, "envelope", peer, self.name)).decrypt(
                    sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None
                )
                for peer, sealed in envelopes.items()
            }
        except (InvalidTag, ValueError) as error:
            raise Refusal(
                "an envelope does not fit: the labs were told different things, or should compare fingerprints"
            ) from error

    def _peers(self, attempt: SecAggRound) -> list[str]:
        return [lab for lab in attempt.cohort if lab != self.name]

    def _derive(self, peer: str, attempt: SecAggRound, *purpose: str) -> bytes:
        shared = self.key.exchange(X25519PublicKey.from_public_bytes(self.roster[peer]))
        context = ["fedsmear secure sum 2", *astuple(attempt), *purpose]
        return HKDF(SHA256(), KEY_BYTES, salt=None, info=json.dumps(context).encode()).derive(shared)


def unmask(total: Integers, seeds: Iterable[bytes]) -> None:
    """In place. The pairwise masks have already cancelled in the sum."""
    for seed in seeds:
        _apply(total, seed, np.subtract)


def _apply(arrays: Integers, key: bytes, operation: np.ufunc) -> None:
    """Integer overflow wraps round, which is the ring that the masks need."""
    stream = KeyStream(key)
    for name in sorted(arrays):
        for piece, random in stream.alongside(arrays[name], arrays[name].dtype):
            operation(piece, random, out=piece)
