"""Fixing a study's plan and starting weights. Each task has a `Planner` for its own models."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedsmear.configs.description import Description
from fedsmear.configs.schema import StudySettings
from fedsmear.models.bundle import Bundle
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.members import Head
from fedsmear.models.weights import Weights
from fedsmear.plugins import require
from fedsmear.protocol.part import Part
from fedsmear.protocol.plan import Plan, PlannedBackbone
from fedsmear.protocol.rules import check_feasible, try_planned_hooks
from fedsmear.registry import Registry
from fedsmear.server.checkpoint import Checkpoint, TrainingState
from fedsmear.server.delivery import Parcel

# The rate that suits a few early stages wrecks a whole pretrained network.
CUT_LR, WHOLE_LR = 2e-3, 3e-4


@dataclass(frozen=True)
class StudySpec:
    """What a plan needs besides the settings."""

    labs: tuple[str, ...]
    classes: tuple[str, ...]
    positive: int | None
    subgroups: dict[str, tuple[str, ...]]
    secure_sums: bool
    description: Description = field(default_factory=Description)
    group_by: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def plan(self, settings: StudySettings, backbones: Sequence[PlannedBackbone], **more: Any) -> Plan:
        """A new study's plan. `settings` must name no file of this machine."""
        return Plan(study=secrets.token_hex(8), **vars(self), backbones=tuple(backbones), settings=settings, **more)

    def check(self, settings: StudySettings) -> None:
        """Raises a UserError for settings that cannot hold, before any model is built."""
        check_feasible(settings, len(self.labs), self.secure_sums)
        if settings.tensorboard:
            require("tensorboard", "tensorboard")


@dataclass(frozen=True)
class InitialState:
    """All that a new run starts from."""

    plan: Plan
    weights: list[Weights]
    notes: dict[str, Any]  # for the report
    done: dict[str, Any] = field(default_factory=dict)  # the results of stages that need not run
    heads: Sequence[Head] = ()  # already fitted
    last: Weights | None = None  # of a model that is evaluated with two checkpoints
    alternatives: Mapping[str | None, list[Weights]] = field(default_factory=dict)  # the weights of each recipe
    frozen: Mapping[Part, np.ndarray] = field(default_factory=dict)  # of the models of which only a part trains

    def keep(self, checkpoint: Checkpoint) -> None:
        """Writes it as the checkpoint of a study that has yet to begin."""
        for recipe, each in (self.alternatives or {None: self.weights}).items():
            for member, weights in enumerate(each):
                checkpoint.keep_state(member, TrainingState(self.last or weights, weights), recipe)
        for part, frozen in self.frozen.items():
            checkpoint.keep_frozen(part, frozen)
        for head in self.heads:
            member = [backbone.name for backbone in self.plan.backbones].index(head.backbone.name)
            checkpoint.keep_head(member, head.fitted.kind, head.fitted.arrays())
        for stage, result in (self.done | {"notes": self.notes}).items():
            checkpoint.stage(stage, result.copy)
        checkpoint.keep_plan(self.plan)


class Planner(Protocol):
    """A task's ways into and out of a study, other than its stages."""

    def open(self, settings: StudySettings, spec: StudySpec) -> InitialState:
        """From the models that the settings name."""

    def reopen(self, settings: StudySettings, spec: StudySpec, bundle: Any, evaluate_only: bool) -> InitialState:
        """From a bundle of this task, which decides the models and their preprocessing."""

    def salvage(self, checkpoint: Checkpoint) -> Parcel:
        """The models as far as a failed study has trained them, with nothing chosen."""


PLANNERS = Registry[str, type[Planner]]("fedsmear.tasks", "coordinator")


def open_study(settings: StudySettings, spec: StudySpec) -> InitialState:
    """A new study's plan and starting weights."""
    initial = PLANNERS[settings.task]().open(settings, spec)
    try_planned_hooks(initial.plan)
    return initial


def open_from_bundle(
    settings: StudySettings, spec: StudySpec, bundle: Bundle | DetectorBundle, evaluate_only: bool
) -> InitialState:
    """A study that trains an earlier model further, or only tests it."""
    initial = PLANNERS[bundle.task]().reopen(settings, spec, bundle, evaluate_only)
    try_planned_hooks(initial.plan)
    origin = {"started_from": bundle.privacy["statement"], "task": "evaluate" if evaluate_only else "train"}
    notes = initial.notes | {"synthetic": bundle.synthetic and evaluate_only}
    return replace(initial, plan=initial.plan.model_copy(update=origin), notes=notes)


def salvage(checkpoint: Checkpoint, folder: Path) -> bool:
    """Saves what a failed study has trained, if anything, so that another can start from it."""
    if trained := not checkpoint.plan().alternatives and checkpoint.state(0).best_round > 0:
        PLANNERS[checkpoint.plan().settings.task]().salvage(checkpoint).bundle.save(folder)
    return trained
