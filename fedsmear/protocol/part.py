"""The part of a model that trains, as a plan states it."""

import hashlib

import numpy as np
from pydantic import Field, NonNegativeInt

from fedsmear.configs.base import Frozen
from fedsmear.configs.lora import Rank


class Part(Frozen):
    """What trains in a model, and a digest of the frozen rest, which a lab approves with the plan."""

    trained: tuple[str, ...]  # the names of parameters and statistics
    adapted: tuple[str, ...]  # the names of the layers that have LoRA
    rank: Rank | None
    whole: NonNegativeInt  # the parameters of the whole model
    frozen: NonNegativeInt  # the length of the frozen weights' flat vector
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")

    @property
    def file(self) -> str:
        """The name under which the frozen weights are kept, at the coordinator and at a lab."""
        return f"frozen-{self.digest}"


def digest_of(frozen: np.ndarray) -> str:
    """The SHA-256 of a flat vector's bytes."""
    return hashlib.sha256(np.ascontiguousarray(frozen).view(np.uint8).data).hexdigest()
