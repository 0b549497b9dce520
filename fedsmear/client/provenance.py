"""The digest of all that a lab was told on the way to one answer. Masks are bound to it."""

import hashlib
import json
from dataclasses import dataclass, field


@dataclass
class Provenance:
    """Kept features and scores come from earlier requests, so a task that reads them takes on their digests."""

    asked: str = ""  # the digests of the plan and the request
    read: set[str] = field(default_factory=set)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.asked, sorted(self.read)]).encode()).hexdigest()
