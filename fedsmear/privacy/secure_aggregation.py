"""Secure aggregation by double masking (Bonawitz et al. 2017), without recovering the masks of labs that drop out.

A lab adds to its integers one mask for each peer, which that peer subtracts, and one mask of its own. Each peer gets a
share of that mask's seed in a sealed envelope. Peers open envelopes only when they hold one from every lab of the
cohort, so a round that lacks a reply stays masked for good, even if that reply turns up late. A seed needs so many
shares that a few labs cannot open a round which the rest abandon.

Where labs may collude, or a difference of two sums must never be had, each lab keeps its seed and opens it itself.
Its answer is then in no sum that it did not agree to open, but the sum needs every lab of the cohort to the end.
"""

import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsmear.database import Database
from fedsmear.errors import Refusal
from fedsmear.privacy.randomness import KEY_BYTES, KeyStream
from fedsmear.privacy.secret_sharing import combine, split

NONCE_BYTES = 12
Integers = Mapping[str, np.ndarray]
FORMAT = 2
TABLES = {
    "attempts": "study TEXT NOT NULL, id TEXT NOT NULL, question TEXT NOT NULL, cohort TEXT NOT NULL, "
    "state TEXT NOT NULL, PRIMARY KEY (study, id)",
    "contents": "study TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL, sequence INTEGER NOT NULL, "
    "PRIMARY KEY (study, id)",
}


@dataclass(frozen=True)
class SecAggRound:
    """One round of secure aggregation: one question, put once to one cohort. Every key is derived from all of it."""

    study: str
    question: str
    cohort: tuple[str, ...]
    id: str
    content: str = ""  # a digest of the plan, the request and its arrays. Labs told different things open nothing
    sequence: int = 0  # rises with each round, so that all labs agree on which of two came later


@dataclass(frozen=True)
class Masker:
    """A lab's side of the protocol: its key, and its peers' pinned ones."""

    name: str
    key: X25519PrivateKey
    roster: Mapping[str, bytes]  # the public keys that this lab has pinned, its own among them

    def mask(
        self, answer: Integers, secagg_round: SecAggRound, threshold: int, keep_seed: bool = False
    ) -> dict[str, bytes]:
        """Masks `answer` in place. Returns an envelope for each peer, any `threshold` of which give the own seed.

        With `keep_seed` they give only a decoy.
        """
        seed, envelopes, places = os.urandom(KEY_BYTES), {}, _places(secagg_round.cohort)
        shares = split(seed, threshold, len(places))
        _apply(answer, self.kept_seed(secagg_round) if keep_seed else seed, np.add)
        for peer in self._peers(secagg_round):
            low, high = sorted((self.name, peer))
            _apply(
                answer, self._derive(peer, secagg_round, "mask", low, high), np.add if self.name == low else np.subtract
            )
            nonce = os.urandom(NONCE_BYTES)
            sealer = AESGCM(self._derive(peer, secagg_round, "envelope", self.name, peer))
            envelopes[peer] = nonce + sealer.encrypt(nonce, shares[places[peer]], None)
        return envelopes

    def open(self, envelopes: Mapping[str, bytes], secagg_round: SecAggRound) -> dict[str, bytes]:
        """Decrypts its shares of the peers' seeds. It has none of its own, and so cannot unmask itself."""
        if set(envelopes) != set(self._peers(secagg_round)):
            raise Refusal("it was not shown a reply from every lab of the cohort")
        try:
            return {
                peer: AESGCM(self._derive(peer, secagg_round, "envelope", peer, self.name)).decrypt(
                    sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None
                )
                for peer, sealed in envelopes.items()
            }
        except (InvalidTag, ValueError) as error:
            raise Refusal(
                "an envelope does not fit: the labs were told different things, or should compare fingerprints"
            ) from error

    def kept_seed(self, secagg_round: SecAggRound) -> bytes:
        """The seed of an own mask that no peer holds. It comes from the private key, and so outlives a restart."""
        return _key_for(self.key.private_bytes_raw(), secagg_round, "kept seed")

    def shared_key(self, peer: str, study: str, cohort: tuple[str, ...]) -> bytes:
        """A key that only this lab and one peer have, for one study and cohort."""
        return self._derive(peer, SecAggRound(study, "", cohort, ""), "shared key")

    def _peers(self, secagg_round: SecAggRound) -> list[str]:
        return [lab for lab in secagg_round.cohort if lab != self.name]

    def _derive(self, peer: str, secagg_round: SecAggRound, *purpose: str) -> bytes:
        shared = self.key.exchange(X25519PublicKey.from_public_bytes(self.roster[peer]))
        return _key_for(shared, secagg_round, *purpose)


def _key_for(secret: bytes, secagg_round: SecAggRound, *purpose: str) -> bytes:
    context = ["fedsmear secure sum 2", *vars(secagg_round).values(), *purpose]
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=json.dumps(context).encode()).derive(secret)


def _places(cohort: Iterable[str]) -> dict[str, int]:
    return {lab: place for place, lab in enumerate(sorted(cohort), 1)}


def threshold_for(labs: int, min_cohort: int) -> int:
    """How many peers' shares a lab's seed needs, so that no difference of sums has it among fewer than `min_cohort`.

    Labs that open a round are in no later sum of that question. With the seed's owner they make up half the cohort,
    and either `min_cohort` or all labs but one. docs/privacy.md has the proof.
    """
    return max(1, math.ceil(labs / 2) - 1, min(min_cohort, labs - 1) - 1)


def recover_seed(shares: Mapping[str, bytes], threshold: int, cohort: Iterable[str]) -> bytes | None:
    """A seed from at least `threshold` shares, by holder. It is None if there are more, and they do not agree."""
    places = _places(cohort)
    points = [(places[holder], share) for holder, share in shares.items()]
    return seed if (seed := combine(dict(points))) == combine(dict(points[:threshold])) else None


def unmask(total: Integers, seeds: Iterable[bytes]) -> None:
    """Takes the labs' own masks out of `total`, in place. The pairwise ones have already cancelled."""
    for seed in seeds:
        _apply(total, seed, np.subtract)


def _apply(arrays: Integers, key: bytes, operation: np.ufunc) -> None:
    """Adds or subtracts a key's mask in place. Integer overflow wraps round, which is the ring that masks need."""
    stream = KeyStream(key)
    for name in sorted(arrays):
        for piece, random in stream.alongside(arrays[name], arrays[name].dtype):
            operation(piece, random, out=piece)


class SecAggRounds:
    """A lab's durable record of its rounds, which keeps it from helping to isolate another lab."""

    def __init__(self, file: Path) -> None:
        self._database = Database(file, FORMAT, TABLES)

    def begin(self, secagg_round: SecAggRound) -> None:
        """Records a round, or refuses it. Earlier unopened rounds of the question are abandoned for good."""
        question, cohort = (secagg_round.study, secagg_round.question), json.dumps(secagg_round.cohort)
        with self._database.transaction() as sql:
            opened = "SELECT 1 FROM attempts WHERE (study, question) = (?, ?) AND state = 'opened' AND cohort != ?"
            if sql.execute(opened, (*question, cohort)).fetchone():
                raise Refusal("this question was already summed over other labs, and two such sums give a lab away")
            # If labs took two cohorts in different orders, some would still open the one, and some the other.
            for other, sequence in sql.execute(
                "SELECT cohort, MAX(sequence) FROM attempts JOIN contents USING (study, id) "
                "WHERE (study, question) = (?, ?) AND cohort != ? GROUP BY cohort",
                (*question, cohort),
            ).fetchall():
                if (secagg_round.sequence, set(secagg_round.cohort) < set(json.loads(other))) <= (sequence, False):
                    raise Refusal("it has since been asked this question for other labs")
            sql.execute(
                "UPDATE attempts SET state = 'abandoned' WHERE (study, question) = (?, ?) AND state = 'sent'", question
            )
            try:
                sql.execute(
                    "INSERT INTO attempts VALUES (?, ?, ?, ?, 'sent')",
                    (secagg_round.study, secagg_round.id, secagg_round.question, cohort),
                )
            except sqlite3.IntegrityError as error:
                raise Refusal("this attempt's masks have been used") from error
            sql.execute(
                "INSERT INTO contents VALUES (?, ?, ?, ?)",
                (secagg_round.study, secagg_round.id, secagg_round.content, secagg_round.sequence),
            )

    @contextmanager
    def unmasking(self, study: str, round_id: str) -> Iterator[SecAggRound]:
        """Yields the round, which counts as opened unless the block raises."""
        key = (study, round_id)
        with self._database.transaction() as sql:
            row = sql.execute(
                "SELECT question, cohort, content, sequence FROM attempts JOIN contents USING (study, id) "
                "WHERE (study, id) = (?, ?) AND state != 'abandoned'",
                key,
            ).fetchone()
            if not row:
                raise Refusal("this attempt is unknown, or was abandoned")
            yield SecAggRound(study, row[0], tuple(json.loads(row[1])), round_id, *row[2:])
            sql.execute("UPDATE attempts SET state = 'opened' WHERE (study, id) = (?, ?)", key)

    def joined(self, study: str) -> list[tuple[str, tuple[str, ...], bool]]:
        """Each of a study's rounds: its question, its cohort, and whether it was opened."""
        rows = self._database.rows("SELECT question, cohort, state FROM attempts WHERE study = ?", study)
        return [(question, tuple(json.loads(cohort)), state == "opened") for question, cohort, state in rows]

    def was_opened(self, study: str, content: str) -> bool:
        """Whether the lab helped to open a round with this content digest."""
        query = (
            "SELECT 1 FROM attempts JOIN contents USING (study, id) WHERE (study, content, state) = (?, ?, 'opened')"
        )
        return bool(self._database.rows(query, study, content))
