"""The fewest images and patients that may stand behind an answer without differential privacy."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsmear.errors import Refusal
from fedsmear.protocol.plan import Plan

MOST_SHARE = 0.06  # of a split, that blurring leaves out
GROUP_PATIENTS = 2
LEAST_BATCH = 8
# Beyond these, one step can undo or drown all others, and the update is then that step's images alone.
MOST_RATE, MOST_DECAY = 0.1, 0.01


@dataclass(frozen=True)
class Floor:
    """The fewest images and patients behind an answer. Without ids, each image counts as a patient."""

    images: int = 0
    patients: int = 0

    def __bool__(self) -> bool:
        return bool(self.images or self.patients)

    def __str__(self) -> str:
        return f"{self.images} images of {self.patients} patients"

    def is_met(self, patients: np.ndarray) -> bool:
        """Whether there are enough of both. `patients` has an entry for each distinct image."""
        return len(patients) >= self.images and len(np.unique(patients)) >= self.patients

    def check_training(self, plan: Plan) -> None:
        """Refuses training settings that would put too few images behind an update.

        It reads the plan alone: a refusal that turned on the lab's size would let the coordinator measure that.
        """
        train, rate = plan.settings.train, max(backbone.lr for backbone in plan.backbones)
        if train.min_steps * train.batch_size < max(self.images, self.patients) and train.local_epochs < 1:
            raise Refusal(
                f"its policy requires {self} behind each update. "
                f"Raise train.min_steps to {train.steps_for(max(self.images, self.patients))}"
            )
        if train.batch_size < min(LEAST_BATCH, self.images):
            raise Refusal(f"its policy's floor requires a train.batch_size of at least {LEAST_BATCH}")
        limits = {
            "train.lr": (rate, MOST_RATE),
            "train.lr times train.head_lr_scale": (rate * train.head_lr_scale, MOST_RATE),
            "the highest rate times train.weight_decay": (
                rate * max(1, train.head_lr_scale) * train.weight_decay,
                MOST_DECAY,
            ),
            "strategy.mu": (plan.settings.strategy.mu, 1),
        }
        self._check(limits)

    def check_optimiser(self, groups: Iterable[Mapping[str, Any]]) -> None:
        """Holds the parameter groups of a hook's optimiser to the same limits."""
        for group in groups:
            rate, decay = group["lr"], group.get("weight_decay", 0)
            self._check(
                {
                    "the optimiser's rate": (rate, MOST_RATE),
                    "the optimiser's rate times its weight decay": (rate * decay, MOST_DECAY),
                }
            )

    def _check(self, limits: Mapping[str, tuple[float, float]]) -> None:
        for name, (value, most) in limits.items():
            if self and value > most:
                raise Refusal(f"its policy's floor requires {name} to be at most {most}")

    def large_groups(self, groups: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """For each image, whether its group may be summed: a class, a node of a tree or a neighbourhood.

        A group needs as many images as an update needs patients, and they must not all be one patient's.
        """
        _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        span = patients.max(initial=0) + 1
        people = np.bincount(np.unique(group * span + patients) // span, minlength=len(sizes))
        return ((sizes >= self.patients) & (people >= min(self.patients, GROUP_PATIENTS)))[group]


def most_left_out(images: int) -> int:
    """The most images that blurring leaves out of a split of this size."""
    return min(images // 2, 2 + math.ceil(MOST_SHARE * images))
