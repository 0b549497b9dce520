"""The whole study, fixed before it starts. Every lab holds a copy, and requests only point into it."""

import hashlib
from typing import Literal

from pydantic import Field

from fedsmear.configs.schema import Frozen, StudySettings
from fedsmear.models.architecture import Architecture

FORMAT = 1
SPLITS = ("train", "validation", "test")


class PlannedBackbone(Frozen):
    name: str = Field(pattern=r"^\w[\w.@ -]*$", max_length=100)
    architecture: Architecture
    parameters: int
    buffers: int
    features: int
    lr: float
    freeze_batch_norm: bool

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"parameters": (self.parameters,), "buffers": (self.buffers,)}


class Plan(Frozen):
    format: int = FORMAT
    study: str = Field(pattern=r"^[0-9a-f]{16}$")
    labs: tuple[str, ...]
    classes: tuple[str, ...]
    positive: int | None
    backbones: tuple[PlannedBackbone, ...]
    subgroups: dict[str, tuple[str, ...]] = {}  # manifest columns, and their values, to report scores for
    secure_sums: bool
    task: Literal["train", "evaluate"] = "train"
    started_from: str | None = None  # the privacy statement of an earlier bundle
    settings: StudySettings

    @property
    def members(self) -> list[str]:
        return [backbone.name for backbone in self.backbones]

    @property
    def private(self) -> bool:
        return self.settings.privacy.epsilon is not None

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()
