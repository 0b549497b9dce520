"""The whole study, fixed before it starts. Every lab holds a copy, and requests only point into it."""

import hashlib
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, model_validator

from fedsmear import plugins
from fedsmear.configs.base import ADDED, Frozen
from fedsmear.configs.schema import StudySettings
from fedsmear.models.architecture import Architecture, DetectorArchitecture
from fedsmear.models.network import Network
from fedsmear.strategies import BUILT_IN
from fedsmear.strategies.compression import Compression

FORMAT = 2
SPLITS = ("train", "validation", "test")


class PlannedBackbone(Frozen):
    name: str = Field(pattern=r"^\w[\w.@ -]*$", max_length=100)
    architecture: Architecture | DetectorArchitecture
    parameters: int
    buffers: int
    features: int
    lr: PositiveFloat
    freeze_batch_norm: bool

    def network(self) -> Network:
        """With random weights."""
        assert isinstance(self.architecture, Architecture)
        return Network(self.architecture)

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
        """All that give probabilities: each backbone unless its heads replace it, and then those."""
        endings = [""] * (not self.settings.heads.replace_backbones) + [
            f"/{kind}" for kind in self.settings.heads.kinds
        ]
        return [backbone.name + ending for backbone in self.backbones for ending in endings]

    @property
    def trained(self) -> tuple[PlannedBackbone, ...]:
        return () if self.settings.heads.frozen else self.backbones

    def head_inputs(self, member: int) -> int:
        features = self.backbones[member].features
        return min(features, self.settings.heads.bottleneck or features)

    @property
    def private(self) -> bool:
        return self.settings.privacy.epsilon is not None

    @property
    def detects(self) -> bool:
        return self.settings.detects

    @property
    def measures_drift(self) -> bool:
        return self.settings.drift and self.task == "train" and not (self.private or self.detects)

    def compression(self, member: int) -> Compression | None:
        ratio, backbone = self.settings.compression, self.backbones[member]
        return Compression(ratio, backbone.parameters, backbone.lr, self.settings.seed) if ratio else None

    def plugins(self) -> list[str]:
        """The names in the plan that would run another package's code."""
        backbones = [each.architecture.backbone for each in self.backbones]
        strategy = [self.settings.strategy.name] * (self.settings.strategy.name not in BUILT_IN)
        return strategy + [name for name in backbones if name in plugins.installed("backbones")]

    @model_validator(mode="after")
    def _of_one_task(self) -> Self:
        if any(isinstance(each.architecture, DetectorArchitecture) != self.detects for each in self.backbones):
            raise ValueError("the models do not fit the task")
        return self

    def digest(self) -> str:
        """Later settings count only where they are used, so an upgrade leaves approvals and charges valid."""
        return hashlib.sha256(self.model_dump_json(exclude=_unused_additions(self)).encode()).hexdigest()


def _unused_additions(value: object) -> dict[Any, Any]:
    if isinstance(value, tuple):
        return {index: _unused_additions(item) for index, item in enumerate(value)}
    if not isinstance(value, BaseModel):
        return {}
    fields = type(value).model_fields
    return {
        name: (ADDED in fields[name].metadata and part == fields[name].default) or _unused_additions(part)
        for name, part in value
    }
