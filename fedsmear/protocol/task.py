"""A task as a row of stages. The budget, the approval page and the gate's limits are all derived from those."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from fedsmear.models.generators import GLOBAL_RANDOM
from fedsmear.models.part import load_frozen, restrict
from fedsmear.models.weights import FlatModule
from fedsmear.protocol.part import Part
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Broadcast, Noised, Request
from fedsmear.protocol.training import FrozenWeights
from fedsmear.registry import Registry

Result = TypeVar("Result")
Releases = Mapping[type[Request], int]  # the most answers to each. Requests of the same content count once
FrozenSource = Callable[[Part], np.ndarray]  # reads a model's frozen weights from where one side keeps them
RECIPE_STAGE = "recipe"  # its result holds a `RecipeChoice`, which the rest of the study follows
BROADCASTS_A_BACKBONE = 8  # of one kind. A study needs at most 6


@dataclass(frozen=True, eq=False)
class Stage(Generic[Result]):
    """One step of a study. Its result is kept in the checkpoint and in metrics.json under its name."""

    name: str
    result: type[Result]  # a TypedDict or a pydantic model
    releases: Callable[[Plan], Releases] = lambda _: {}
    broadcasts: tuple[type[Broadcast], ...] = ()
    evaluates: bool = False  # it also asks in a study that only evaluates
    unreported: tuple[str, ...] = ()  # keys of its result that stay out of metrics.json
    position: int = 0  # a greater one is listed later. An approval code hashes the page's rows in their order


@dataclass(frozen=True)
class Task:
    """A kind of study. Defining one, in a task's `task.py`, registers it."""

    name: str  # as in its `TaskRules`
    model: Callable[[Any], FlatModule]  # from a planned architecture
    plain: tuple[Stage[Any], ...]
    private: tuple[Stage[Any], ...]
    is_installed: Callable[[], bool] = lambda: True

    def __post_init__(self) -> None:
        TASKS.add(self.name, self)


TASKS = Registry[str, Task]("fedsmear.tasks", "task")
ADDED_STAGES = Registry[Stage[Any], Callable[[Plan], bool]]("fedsmear.tasks", "task")


def model_of(plan: Plan, member: int, frozen: FrozenSource | None = None) -> FlatModule:
    """One of the plan's models as it trains. Its weights are random, except for those that `frozen` gives."""
    backbone = plan.backbones[member]
    with GLOBAL_RANDOM if plan.settings.hooks.named() else nullcontext():  # another lab's hook may be drawing
        model = TASKS[plan.settings.task].model(backbone.architecture)
    if part := backbone.part:
        restrict(model, part.trained, part.adapted, part.rank)
        if frozen:
            load_frozen(model, frozen(part))
    return model


def add_stage(stage: Stage[Any], when: Callable[[Plan], bool]) -> None:
    """Puts a stage after the task's own, in every study whose plan `when` accepts."""
    ADDED_STAGES.add(stage, when)


def stages_of(plan: Plan) -> list[Stage[Any]]:
    """The study's stages, in the order in which they run."""
    task = TASKS[plan.settings.task]
    return [*(task.private if plan.private else task.plain), *(new for new, when in ADDED_STAGES.items() if when(plan))]


def _asking(plan: Plan) -> list[Stage[Any]]:
    stages = [stage for stage in stages_of(plan) if plan.task == "train" or stage.evaluates]
    return sorted(stages, key=lambda stage: stage.position)


def planned_releases(plan: Plan) -> Releases:
    """All that a lab may send, and how often. A private study has only noised releases, and any other has none."""
    releases = Counter[type[Request]]()
    for stage in _asking(plan):
        releases.update(stage.releases(plan))
    for candidate in plan.candidates() if plan.alternatives else ():
        releases |= Counter(planned_releases(candidate))  # the most of each
    return {kind: int(times) for kind, times in releases.items() if times and issubclass(kind, Noised) == plan.private}


def planned_broadcasts(plan: Plan) -> Releases:
    """All that a lab may be asked to keep. It is counted too, since the time that it takes could be a slow answer."""
    kinds = [kind for stage in _asking(plan) for kind in stage.broadcasts]
    kinds += [FrozenWeights] * any(candidate.parts for candidate in plan.candidates())
    return dict.fromkeys(kinds, BROADCASTS_A_BACKBONE * len(plan.backbones))


def most_answers(plan: Plan, request: Request) -> int:
    """How often a lab answers requests of this kind just now, which is 0 for all that it refuses."""
    if plan.alternatives:  # else the same question before and after the choice could differ by exactly one lab
        stages = stages_of(plan)
        early = stages[: [stage.name for stage in stages].index(RECIPE_STAGE) + 1]
        if not any(type(request) in stage.releases(plan) for stage in early):
            return 0
    return (planned_broadcasts if isinstance(request, Broadcast) else planned_releases)(plan).get(type(request), 0)
