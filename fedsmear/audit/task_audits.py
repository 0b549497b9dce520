"""What the audits need to know of each task: which attacks fit its models, and what its made-up data looks like."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedsmear.audit.bench import Bench, Population
from fedsmear.audit.black_box import black_box
from fedsmear.audit.membership import infer_membership
from fedsmear.audit.reconstruction import reconstruct
from fedsmear.audit.validation_round import attack_validation
from fedsmear.configs.base import Frozen
from fedsmear.configs.schema import Settings
from fedsmear.protocol.plan import Plan
from fedsmear.simulation.synthetic import write_fields, write_smears
from fedsmear.tasks.classification.noised_requests import NetworkGradient
from fedsmear.tasks.detection.requests import DetectorGradient

MOST_IMAGES = 12  # of one made-up patient
BOXES_A_CLASS = 2
SMALL_ROUNDS, NETWORK_ROUNDS = 64, 3  # of a head or trees, and of a whole network, in a rehearsal
UNFIT = "it is built for classifiers only"  # why an attack that a task lacks is skipped
Attack = Callable[[Any, Population, Bench], Any]  # on a bundle
Section = TypeVar("Section", bound=Frozen)


class TaskAudit(ABC):
    """One task's part of the audits. They lie above the tasks, so each task's subclass stands here."""

    attacks: ClassVar[Mapping[str, Attack]] = {}  # the audits that need the run's images, by name
    gradient: type[NetworkGradient | DetectorGradient]  # the request for a whole network's noised gradient
    rounds_setting: str  # how many private rounds come first
    different_pictures: int  # the most that one made-up patient has
    loud_classes: int  # how many labels to try on one picture, so that a model gets at least one wrong

    @abstractmethod
    def write_images(self, folder: Path, patients: int) -> None:
        """Writes a small synthetic data set."""

    @abstractmethod
    def shortened(self, settings: Settings) -> dict[str, Any]:
        """`privacy` and other sections for a rehearsal: few rounds, and nothing random in what one unit adds."""

    def boxes(self, plan: Plan, pictures: Sequence[int]) -> Sequence[np.ndarray]:
        """The labelled boxes (boxes, 5) of each made-up picture, if the task has any."""
        return ()


class ClassificationAudit(TaskAudit):
    """Every audit fits a classifier."""

    attacks: ClassVar[Mapping[str, Attack]] = {
        "black_box": black_box,
        "membership": infer_membership,
        "reconstruction": reconstruct,
        "validation_round": attack_validation,
    }
    gradient, rounds_setting, different_pictures, loud_classes = NetworkGradient, "privacy.head_rounds", MOST_IMAGES, 2

    def write_images(self, folder: Path, patients: int) -> None:
        write_smears(folder, patients, cells=3, size=16)

    def shortened(self, settings: Settings) -> dict[str, Any]:
        rounds = {"finetune_rounds": NETWORK_ROUNDS, "head_rounds": SMALL_ROUNDS, "tree_rounds": SMALL_ROUNDS}
        privacy = capped(settings.privacy, finetune_lr=1e-6, **rounds)  # steps of pure noise would wreck the network
        return {"privacy": privacy.model_copy(update={"images_a_patient": MOST_IMAGES})}


class DetectionAudit(TaskAudit):
    """A patient's fields are all one picture, since a crop is cut from any of them at random."""

    gradient, rounds_setting, different_pictures, loud_classes = DetectorGradient, "detect.private_rounds", 1, 1

    def write_images(self, folder: Path, patients: int) -> None:
        write_fields(folder, patients, fields=2, across=3)

    def shortened(self, settings: Settings) -> dict[str, Any]:
        detect = capped(settings.detect, private_rounds=NETWORK_ROUNDS, private_crops=2)
        return {"privacy": settings.privacy, "detect": detect}

    def boxes(self, plan: Plan, pictures: Sequence[int]) -> Sequence[np.ndarray]:
        size, classes = plan.settings.image.size, np.arange(len(plan.classes)).repeat(BOXES_A_CLASS)
        corners = (np.random.default_rng(picture).uniform(0, size / 2, (len(classes), 2)) for picture in pictures)
        return [np.column_stack([own, own + size / 3, classes]) for own in corners]


TASK_AUDITS: dict[str, TaskAudit] = {"classify": ClassificationAudit(), "detect": DetectionAudit()}


def capped(settings: Section, **most: float) -> Section:
    """The same settings, with each one named lowered to its cap."""
    return settings.model_copy(update={name: min(getattr(settings, name), cap) for name, cap in most.items()})
