"""The saved detector: one safetensors file a checkpoint, and one JSON manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.torch
import torch

from fedsmear.configs.images import ImageSettings
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.models.detector.combination import Combination, Source
from fedsmear.models.detector.matching import Found
from fedsmear.models.detector.proposal_head import AnyDetector, build_detector
from fedsmear.models.detector.roles import Roles
from fedsmear.models.manifest import damaged, opened_manifest, write_manifest
from fedsmear.models.patient_rule import PatientRule
from fedsmear.models.weights import load_weights


@dataclass(frozen=True)
class DetectorBundle:
    """A finished detector, with its classes, thresholds and privacy statement."""

    task: ClassVar[str] = DetectorArchitecture.task
    positive: ClassVar[None] = None
    positive_name: ClassVar[None] = None
    classes: tuple[str, ...]
    networks: Mapping[Source, AnyDetector]  # those that the combination uses
    combination: Combination
    roles: Roles
    privacy: dict[str, Any]
    synthetic: bool = False
    folder: Path | None = None  # that it was loaded from
    rule: PatientRule | None = None

    @property
    def architecture(self) -> DetectorArchitecture:
        """The architecture that all its checkpoints share."""
        return next(iter(self.networks.values())).architecture

    @property
    def image(self) -> ImageSettings:
        """How fields are prepared for it."""
        return self.architecture.image

    def find(self, field: np.ndarray) -> Found:
        """Each checkpoint's boxes in one field (height, width, 3). Values that are not finite are refused."""
        found = {}
        for source, network in self.networks.items():
            try:
                found[source] = network.find(field, strict=True)
            except FloatingPointError as error:
                raise damaged(self.folder, f"{_file(source)} gives values that are not finite") from error
        return found

    def modules(self) -> dict[str, torch.nn.Module]:
        """Refuses: a detector's networks are of no use without its tiling and merging."""
        raise UserError("Only a classifier gives its networks back. Use a detector through `predict`.")

    def save(self, folder: Path) -> None:
        """Writes each checkpoint into `folder`, and last the manifest."""
        for source, network in self.networks.items():
            weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
            write_atomically(folder / _file(source), safetensors.torch.save(weights))
        parts = {name: getattr(self, name).model_dump(mode="json") for name in ("architecture", "combination", "roles")}
        facts = {"task": self.task, "classes": self.classes, "privacy": self.privacy, "synthetic": self.synthetic}
        parts |= {"rule": self.rule.model_dump(mode="json")} if self.rule else {}
        write_manifest(folder, facts | parts, map(_file, self.networks), ordinary=not self.architecture.image.values)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        """Reads what `save` wrote. Damage is a UserError that names the file."""
        with opened_manifest(folder) as manifest:
            combination, networks = Combination.model_validate(manifest["combination"]), {}
            for source in combination.sources:
                architecture = DetectorArchitecture.model_validate(manifest["architecture"])
                networks[source] = build_detector(architecture).to(device)
                load_weights(networks[source], folder / _file(source))
            classes, roles = tuple(manifest["classes"]), Roles.model_validate(manifest["roles"])
            if len(combination.thresholds) != len(classes):
                raise ValueError("it needs one threshold a class")
            facts = manifest["privacy"], manifest["synthetic"], folder, PatientRule.of(manifest)
            return cls(classes, networks, combination, roles, *facts)


def _file(source: Source) -> str:
    return f"{source}.safetensors"
