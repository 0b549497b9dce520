"""Every setting, with its type and default. docs/settings.md explains them."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsmear import plugins
from fedsmear.configs.base import (
    ADDED,
    MOST_NOISED_STEPS,
    AbsolutePath,
    Count,
    Frozen,
    NoisedSteps,
    Positive,
    Share,
    Size,
    Steps,
)
from fedsmear.configs.detect import DetectSettings
from fedsmear.configs.federation import RaySettings, SelectionSettings, ShiftSettings, StrategySettings
from fedsmear.configs.heads import HeadSettings
from fedsmear.configs.task_rules import TASK_RULES, TaskRules

Fitness = Literal["accuracy", "f1", "roc_auc", "f1_auc", "balanced_accuracy"]
PARTITIONS = ("iid", "label", "quantity", "stain", "site")
MOST_CANDIDATES = 10**8  # that either half of the fusion search scores. The paper's sizes give 10**5
MIN_IMAGES, MIN_PATIENTS = 50, 5  # a real lab's default floor for one update. Some 100 images reach it


class DataSettings(Frozen):
    root: AbsolutePath | None = None
    manifest: AbsolutePath | None = None
    boxes: AbsolutePath | None = None
    class_map: dict[str, str | None] | None = None
    class_level: Count | None = None
    positive: str | None = None
    patient_pattern: str | None = None
    patient_column: str | None = None
    ids_per_lab: bool = False
    own_split: bool = True
    group_by: tuple[str, ...] = ()
    validation_share: Share = 0.1
    test_share: Share = 0.2

    @field_validator("group_by", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("patient_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from error
        return pattern

    @property
    def validation_share_of_rest(self) -> float:
        return self.validation_share / (1 - self.test_share)

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share must leave something to train on")
        return self


class ImageSettings(Frozen):
    size: int = Field(64, ge=16, le=2048)
    colour: Literal["relative", "plain", "reinhard"] = "relative"
    crop: Annotated[bool, ADDED] = False
    scale: Annotated[float | None, Field(ge=0.01, le=4), ADDED] = None


class BackboneSettings(Frozen):
    """Written in full, or as `NAME` or `NAME@STRIDE`."""

    name: str
    stride: Literal[2, 4, 8, 16, 32] | None = None
    weights: AbsolutePath | None = None
    lr_scale: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, _, stride = value.partition("@")
        return {"name": name, "stride": int(stride) if stride.isdigit() else stride or None}

    @property
    def label(self) -> str:
        return f"{self.name}@{self.stride}" if self.stride else self.name


class AugmentSettings(Frozen):
    enabled: bool = True
    flips: bool = True
    rotation: float = Field(180, ge=0, le=180)
    affine: float = Field(0.1, ge=0, le=0.5)
    colour: float = Field(0.25, ge=0, le=1)
    noise: float = Field(0.05, ge=0, le=1)
    erasing: float = Field(0.1, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value


class TrainSettings(Frozen):
    rounds: Steps = 16
    local_epochs: float = Field(0.2, gt=0, le=10_000)
    min_steps: Steps = 8
    batch_size: Size = 32
    lr: Positive | None = None
    weight_decay: float = Field(0.01, ge=0)
    warmup: float = Field(0.08, ge=0, lt=1)
    patience: Count | None = 8
    freeze_batch_norm: bool = True
    mixed_precision: bool = True
    balance: Annotated[bool, ADDED] = False
    head_lr_scale: Annotated[Positive, ADDED] = 1.0
    rare_classes: Annotated[bool, ADDED] = False

    def steps_asked(self, images: int) -> int:
        """In a round, by `local_epochs` alone."""
        return round(images * self.local_epochs / self.batch_size)

    def steps_for(self, images: int) -> int:
        """The steps in which so many images are seen."""
        return -(-images // self.batch_size)

    def schedule(self, done: float) -> float:
        """The share of the peak rate when `done` of the study is over: a linear warm-up, then a cosine down to zero."""
        return min(done / self.warmup if self.warmup else 1.0, (1 + math.cos(math.pi * done)) / 2)


class SearchSettings(Frozen):
    """The sizes in Algorithm 1 of the fusion paper."""

    whales: int = Field(2000, ge=2, le=500_000)
    woa_iterations: int = Field(20, ge=1, le=100_000)
    spiral_probability: float = Field(0.5, ge=0, le=1)
    population: int = Field(2000, ge=2, le=500_000)
    generations: int = Field(50, ge=1, le=100_000)
    elite: Count = 8
    mutation: float = Field(0.5, gt=0, le=1000)

    @model_validator(mode="after")
    def _ends(self) -> Self:
        for size, steps in (("whales", "woa_iterations"), ("population", "generations")):
            if getattr(self, size) * getattr(self, steps) > MOST_CANDIDATES:
                raise ValueError(f"{size} times {steps} can be at most {MOST_CANDIDATES:,}. Lower either")
        return self


class FusionSettings(Frozen):
    fitness: Fitness = "accuracy"
    guard: bool = True
    target_sensitivity: float | None = Field(None, gt=0, le=1)
    tta: bool = False
    search: SearchSettings = SearchSettings()


class PrivacySettings(Frozen):
    epsilon: float | None = Field(None, ge=0.01, le=50)
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    unit: Literal["patient", "image"] = "patient"
    secure_sums: bool | None = None
    skip_spent: bool = False
    head_rounds: NoisedSteps = 40
    head_lr: Positive = 0.25
    finetune_rounds: int = Field(0, ge=0, le=MOST_NOISED_STEPS)
    finetune_lr: Positive = 0.02
    sample_rate: float = Field(0.25, gt=0, le=1)
    images_a_patient: Steps = 16
    clip: float = Field(0.05, ge=1e-3, le=1e3)  # far smaller, and a length could underflow unclipped
    tree_rounds: Annotated[NoisedSteps, ADDED] = 16


class SimulatedLabSettings(Frozen):
    """What real labs would each set in their policy."""

    stores: AbsolutePath | None = None
    cap_epsilon: Positive | None = None
    cap_delta: Positive | None = None
    min_cohort: int = Field(3, ge=2)
    min_images: int = Field(0, ge=0)
    min_patients: int = Field(0, ge=0)
    give_up_bounds: bool = False
    exact_scores: bool = True


class StudySettings(Frozen):
    """What the coordinator needs, wherever the labs are."""

    seed: int = Field(0, ge=0, le=2**128)
    image: ImageSettings = ImageSettings()
    backbones: tuple[BackboneSettings, ...] = Field((BackboneSettings(name="resnet18"),), min_length=1)
    pretrained: bool = True
    train: TrainSettings = TrainSettings()
    augment: AugmentSettings = AugmentSettings()
    validation: Literal["probabilities", "counts"] | None = None
    fusion: FusionSettings = FusionSettings()
    privacy: PrivacySettings = PrivacySettings()
    heads: Annotated[HeadSettings, ADDED] = HeadSettings()
    folds: Annotated[int | None, Field(ge=2, le=100), ADDED] = None
    fold: Annotated[Count | None, ADDED] = None
    task: Annotated[Literal["classify", "detect"], ADDED] = "classify"
    detect: Annotated[DetectSettings, ADDED] = DetectSettings()
    strategy: Annotated[StrategySettings, ADDED] = StrategySettings()
    selection: Annotated[SelectionSettings, ADDED] = SelectionSettings()
    personal: Annotated[Literal["fedbn", "head", "finetune"] | None, ADDED] = None
    compression: Annotated[float | None, Field(ge=2, le=1000), ADDED] = None
    drift: Annotated[bool, ADDED] = False
    tensorboard: Annotated[bool, ADDED] = False

    @property
    def rules(self) -> TaskRules:
        """Those of the study's task."""
        return TASK_RULES[self.task]

    @property
    def private(self) -> bool:
        """Whether the study has differential privacy."""
        return self.privacy.epsilon is not None

    @field_validator("backbones", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("backbones")
    @classmethod
    def _distinct(cls, backbones: tuple[BackboneSettings, ...]) -> tuple[BackboneSettings, ...]:
        if len({backbone.label.casefold() for backbone in backbones}) < len(backbones):
            raise ValueError("a backbone is listed twice")
        return backbones

    def study(self) -> "StudySettings":
        """Without what a subclass adds."""
        return StudySettings(**{name: getattr(self, name) for name in StudySettings.model_fields})

    @model_validator(mode="after")
    def _fits_the_guarantee(self) -> Self:
        if self.private and self.validation == "probabilities":
            raise ValueError("Rows of probabilities cannot be made private. Drop validation=probabilities")
        if self.private and self.fusion.fitness != "accuracy":
            raise ValueError("A private study can fuse by accuracy only. Drop fusion.fitness")
        return self

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        self.rules.check(self)
        return self

    @model_validator(mode="after")
    def _fits_the_training(self) -> Self:
        for name in ("strategy", "selection", "personal", "compression"):
            if self.private and getattr(self, name) != StudySettings.model_fields[name].default:
                mend = "Use strategy=fedavg" if name == "strategy" else f"Drop {name}"
                raise ValueError(f"Under DP labs send one noised gradient a step and keep no state. {mend}")
        return self

    @model_validator(mode="after")
    def _has_this_fold(self) -> Self:
        if (self.fold or 0) > (self.folds or 0):
            raise ValueError(f"fold={self.fold} needs at least that many folds=")
        return self


class Settings(StudySettings):
    """A study on simulated labs."""

    data: DataSettings = DataSettings()
    labs: Size | None = None
    partition: str = "iid"
    alpha: Positive = 0.5
    lab: SimulatedLabSettings = SimulatedLabSettings()
    split: Literal["patient", "image"] = "patient"
    shift: ShiftSettings = ShiftSettings()
    train_at: tuple[Count, ...] = ()
    pooled: bool = False
    runtime: Literal["embedded", "ray"] = "embedded"
    ray: RaySettings = RaySettings()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    out: AbsolutePath | None = None

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, name: str) -> str:
        if name not in PARTITIONS and name not in plugins.installed("partitioners"):
            raise ValueError(f"it must be one of {', '.join([*PARTITIONS, *plugins.installed('partitioners')])}")
        return name

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.private:
            self.heads.check_private()
        if self.folds and self.lab.stores:
            raise ValueError("Labs with lab.stores keep each patient's split for good. Drop it, or folds")
        shift = self.shift
        if self.private and (shift.dropout or shift.slow or shift.poisoned):
            raise ValueError("Dropouts, slow labs and poisoning are simulated without DP only. Drop them")
        if self.split == "image" and self.private and self.privacy.unit == "patient":
            raise ValueError("split=image parts a patient's images, so patients cannot be protected. Drop it")
        return self


class DeployedSettings(StudySettings):
    """A study on real labs."""

    labs: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    positive: str | None = None
    start_from: AbsolutePath | None = None
    evaluate_only: bool = False
    quorum: Count | None = None
    deadline: Positive = 3600
    patience: Positive = 86400
    out: AbsolutePath | None = None

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.private:
            self.heads.check_private()
        if self.evaluate_only and self.heads.kinds:
            raise ValueError("evaluate_only fits no heads. Drop heads")
        if self.evaluate_only and not self.start_from:
            raise ValueError("evaluate_only needs a model. Add start_from=RUN/model")
        if self.folds and self.start_from:
            raise ValueError("The model in start_from may have seen any fold. Drop it, or folds")
        return self
