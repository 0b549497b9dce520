"""The digest of all that a lab was told on the way to one answer. Masks are bound to it."""

import hashlib
import json
from dataclasses import dataclass, field

from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Request


@dataclass
class Provenance:
    """Kept features and scores come from earlier requests, so a task that reads them takes on their digests."""

    asked: str = ""
    read: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, plan_digest: str, request: Request, attached: Arrays) -> "Provenance":
        layout = {name: (array.dtype.str, array.shape) for name, array in attached.items()}
        told = [plan_digest, request.model_dump(mode="json"), layout]
        digest = hashlib.sha256(json.dumps(told, sort_keys=True).encode())
        for name in sorted(attached):
            digest.update(attached[name].reshape(-1).view("u1").data)
        return cls(digest.hexdigest())

    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.asked, sorted(self.read)]).encode()).hexdigest()
