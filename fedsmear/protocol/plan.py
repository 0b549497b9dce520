"""The whole study, fixed before it starts. Every lab holds a copy, and requests only point into it."""

import hashlib
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, model_validator

from fedsmear import plugins
from fedsmear.configs.base import ADDED, Frozen
from fedsmear.configs.columns import GroupBy
from fedsmear.configs.description import Description
from fedsmear.configs.hooks import AT_LABS
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.configs.schema import StudySettings
from fedsmear.models.architecture import Architecture, DetectorArchitecture
from fedsmear.protocol.part import Part
from fedsmear.strategies import BUILT_IN
from fedsmear.strategies.compression import Compression

FORMAT = 2


class PlannedBackbone(Frozen):
    """One model of a study, with the sizes of the weights that travel in each round."""

    name: str = Field(pattern=r"^\w[\w.@ -]*$", max_length=100)
    architecture: Architecture | DetectorArchitecture
    parameters: int
    buffers: int
    features: int
    lr: PositiveFloat
    freeze_batch_norm: bool
    part: Annotated[Part | None, ADDED] = None  # if not all of it trains

    @property
    def all_parameters(self) -> int:
        """Those of the whole model, whether they train or not."""
        return self.part.whole if self.part else self.parameters

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its flat weights."""
        return {"parameters": (self.parameters,), "buffers": (self.buffers,)}


class Plan(Frozen):
    """What a lab approves: the labs, classes, models and settings of one study."""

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
    alternatives: Annotated[tuple[tuple[PlannedBackbone, ...], ...], ADDED] = ()  # the backbones of each recipe
    description: Annotated[Description, ADDED] = Description()
    group_by: Annotated[GroupBy, ADDED] = {}  # as `subgroups`, but real labs judge the groups and may name the values

    def following(self, choice: RecipeChoice | None) -> Self:
        """The plan that runs once the census has chosen. Raises a ValueError for a choice that it does not allow."""
        if choice is None:
            return self
        settings = self.settings.following(choice)
        backbones = self.alternatives[[recipe.name for recipe in self.settings.recipes].index(choice.name)]
        return self.model_copy(update={"settings": settings, "backbones": backbones, "alternatives": ()})

    def candidates(self) -> list[Self]:
        """Every plan that may come to run: each recipe's with its shortest rounds, or without recipes this one."""
        least = [
            RecipeChoice(name=each.name, steps=self.settings.under(each).train.min_steps)
            for each in self.settings.recipes
        ]
        return [self.following(choice) for choice in least] or [self]

    @property
    def members(self) -> list[str]:
        """The names of all that give probabilities: each backbone unless its heads replace it, and then those."""
        endings = [""] * (not self.settings.heads.replace_backbones) + [
            f"/{kind}" for kind in self.settings.heads.kinds
        ]
        return [backbone.name + ending for backbone in self.backbones for ending in endings]

    @property
    def trained(self) -> tuple[PlannedBackbone, ...]:
        """The backbones whose weights change."""
        return () if self.settings.heads.frozen else self.backbones

    @property
    def parts(self) -> dict[int, Part]:
        """By member, the models whose frozen weights a lab needs. There are none until a recipe is chosen."""
        return {member: own.part for member, own in enumerate(self.backbones) if own.part and not self.alternatives}

    def head_inputs(self, member: int) -> int:
        """The width of what the heads on one backbone see."""
        features = self.backbones[member].features
        return min(features, self.settings.heads.bottleneck or features)

    @property
    def private(self) -> bool:
        """Whether the study has differential privacy."""
        return self.settings.private

    def compression(self, member: int) -> Compression | None:
        """How one backbone's updates are thinned, if they are."""
        ratio, backbone = self.settings.compression, self.backbones[member]
        return Compression(ratio, backbone.parameters, backbone.lr, self.settings.seed) if ratio else None

    def plugins(self) -> list[str]:
        """The names in the plan that would run another package's code at a lab."""
        backbones = list(
            dict.fromkeys(each.architecture.backbone for each in chain(self.backbones, *self.alternatives))
        )
        strategy = [self.settings.strategy.name] * (self.settings.strategy.name not in BUILT_IN)
        hooks = list(dict.fromkeys(name for _, name in self.settings.hooks.named(AT_LABS)))
        installed = plugins.installed("backbones")
        return strategy + hooks + [name for name in backbones if name in installed or name.startswith(plugins.OWN)]

    @model_validator(mode="after")
    def _of_one_task(self) -> Self:
        if len(self.alternatives) != len(self.settings.recipes):
            raise ValueError("each recipe needs its backbones")
        if any(each.architecture.task != self.settings.task for each in chain(self.backbones, *self.alternatives)):
            raise ValueError("the models do not fit the task")
        if self.group_by and (self.private or self.subgroups or not self.secure_sums):
            raise ValueError("scores by column need secure sums, and have no private mechanism")
        return self

    def digest(self) -> str:
        """The plan's SHA-256. Later settings count only where they are used, so approvals outlast an upgrade."""
        return hashlib.sha256(self.model_dump_json(exclude=_unused_additions(self)).encode()).hexdigest()


def _unused_additions(value: object) -> dict[Any, Any]:
    if isinstance(value, tuple):
        return {index: _unused_additions(item) for index, item in enumerate(value) if not isinstance(item, str)}
    if not isinstance(value, BaseModel):
        return {}
    fields = type(value).model_fields
    return {
        name: (ADDED in fields[name].metadata and part == fields[name].default) or _unused_additions(part)
        for name, part in value
    }
