"""Anything that gives probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import safetensors.torch
import torch

from fedsmear.files import write_atomically
from fedsmear.fusion.calibration import with_temperature
from fedsmear.models.architecture import Architecture
from fedsmear.models.network import Network


class Member(Protocol):
    @property
    def name(self) -> str: ...

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        """Probabilities (images, classes) for uint8 pixels (images, size, size, 3)."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the member's files, and returns its entry in the bundle's manifest."""


@dataclass(frozen=True)
class Backbone:
    name: str
    network: Network
    temperature: float = 1.0
    tta: bool = False

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            images = self.network.eval().standardise(pixels)
            views = [images]
            if self.tta:
                views = [side.rot90(turn, (2, 3)) for side in (images, images.flip(3)) for turn in range(4)]
            probabilities = torch.stack([self.network(view).double().softmax(1) for view in views]).mean(0)
        return with_temperature(probabilities.cpu().numpy(), self.temperature)

    def save(self, folder: Path) -> dict[str, Any]:
        file = f"{self.name}.safetensors"
        state = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
        write_atomically(folder / file, safetensors.torch.save(state))
        return {
            "kind": "backbone",
            "name": self.name,
            "file": file,
            "architecture": self.network.architecture.model_dump(mode="json"),
            "temperature": self.temperature,
            "tta": self.tta,
        }

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], device: torch.device) -> Self:
        network = Network(Architecture.model_validate(entry["architecture"]))
        network.load_state_dict(safetensors.torch.load_file(folder / Path(entry["file"]).name))
        return cls(entry["name"], network.to(device), entry["temperature"], entry["tta"])


@dataclass(frozen=True)
class Blend:
    name: str
    members: Sequence[Member]
    weights: Sequence[float]

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        parts = zip(self.weights, self.members, strict=True)
        return np.sum([weight * member.predict(pixels) for weight, member in parts if weight], axis=0)

    def save(self, folder: Path) -> dict[str, Any]:
        members = [member.save(folder) for member in self.members]
        return {"kind": "blend", "name": self.name, "weights": list(self.weights), "members": members}

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], device: torch.device) -> Self:
        return cls(entry["name"], [load_member(folder, part, device) for part in entry["members"]], entry["weights"])


KINDS: dict[str, type[Backbone] | type[Blend]] = {"backbone": Backbone, "blend": Blend}


def load_member(folder: Path, entry: dict[str, Any], device: torch.device) -> Member:
    return KINDS[entry["kind"]].load(folder, entry, device)
