"""Anything that gives probabilities."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from fedsmear.arrays import prefixed
from fedsmear.files import write_atomically
from fedsmear.fusion.histograms import FLOOR
from fedsmear.heads.fitted import Fitted
from fedsmear.heads.forest import Forest
from fedsmear.heads.kind import HEAD_KINDS
from fedsmear.heads.model import exporting, precise
from fedsmear.heads.xgboost_json import from_xgboost, to_xgboost
from fedsmear.models.architecture import Architecture
from fedsmear.models.cpu_kernels import kernels_for
from fedsmear.models.manifest import check_finite, reading
from fedsmear.models.network import Network
from fedsmear.models.weights import load_weights

# Several members may stand on one network. In here they leave for each other what they computed, wrote or read.
Shared = dict[Any, Any]
Pixels = np.ndarray | torch.Tensor  # uint8, (images, size, size, 3)


class Member(ABC):
    """Anything that gives probabilities and can be saved in a bundle."""

    @abstractmethod
    def forward(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        """Probabilities (images, classes), on the CPU. This one pass serves both torch and the ONNX graph."""

    @torch.no_grad()
    def predict(self, pixels: np.ndarray, shared: Shared | None = None) -> np.ndarray:
        """`forward`, on arrays."""
        return self.forward(pixels, {} if shared is None else shared).numpy()

    @abstractmethod
    def save(self, folder: Path, shared: Shared) -> dict[str, Any]:
        """Writes the member's files, notes their names in `shared`, and returns its entry in the bundle's manifest."""


@dataclass(frozen=True)
class Backbone(Member):
    """A network with its own linear head, as a member."""

    name: str
    network: Network
    temperature: float = 1.0
    tta: bool = False

    @property
    def file(self) -> str:
        """The name of its weights in a bundle."""
        return f"{self.name}.safetensors"

    @torch.no_grad()
    def features(self, pixels: Pixels, shared: Shared | None) -> list[torch.Tensor]:
        """What heads see, (images, features), for each view of the images."""
        network, shared = self.network.eval(), {} if shared is None else shared
        if network not in shared:
            given = torch.tensor(pixels, device=network.device) if isinstance(pixels, np.ndarray) else pixels
            views = network.views(given, self.tta)
            if exporting():  # as one batch, so that the network stands in the graph once
                parts = [_by_view(each, len(views)) for each in network.pooled_and_early(torch.cat(views))]
                shared[network], shared[network, "early"] = ([each[n] for n in range(len(views))] for each in parts)
            else:
                with kernels_for(network.device):
                    passes = zip(*map(network.pooled_and_early, views), strict=True)
                    shared[network], shared[network, "early"] = passes
        return list(shared[network])

    def early(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        """The first view's early features, (images, channels), which the pass for `features` leaves behind."""
        self.features(pixels, shared)
        return shared[self.network, "early"][0]

    def forward(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        views = self.features(pixels, shared)
        return _tempered(precise(self.network.head(torch.cat(views)).cpu()).softmax(1), len(views), self.temperature)

    def save(self, folder: Path, shared: Shared) -> dict[str, Any]:
        if self.file not in shared:
            shared[self.file] = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
            write_atomically(folder / self.file, safetensors.torch.save(shared[self.file]))
        return {
            "kind": "backbone",
            "name": self.name,
            "file": self.file,
            "architecture": self.network.architecture.model_dump(mode="json"),
            "temperature": self.temperature,
            "tta": self.tta,
        }

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], device: torch.device, shared: Shared) -> Self:
        """The member that a manifest entry describes."""
        file = Path(entry["file"]).name
        if file not in shared:
            shared[file] = Network(Architecture.model_validate(entry["architecture"]))
            load_weights(shared[file], folder / file)
        return cls(entry["name"], shared[file].to(device), entry["temperature"], entry["tta"])


@dataclass(frozen=True)
class Head(Member):
    """A classical classifier on a backbone's features."""

    backbone: Backbone
    fitted: Fitted
    temperature: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.backbone.name}/{self.fitted.kind}"

    def forward(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        views = self.backbone.features(pixels, shared)
        return _tempered(precise(self.fitted.forward(torch.cat(views).cpu())), len(views), self.temperature)

    def save(self, folder: Path, shared: Shared) -> dict[str, Any]:
        kind, model, arrays = self.fitted.kind, self.fitted.model, self.fitted.arrays()
        files = {"file": f"{self.backbone.name}.{kind}.safetensors"}
        if HEAD_KINDS[kind].as_xgboost_json:
            assert isinstance(model, Forest)
            files["trees"] = f"{self.backbone.name}.{kind}.json"
            write_atomically(folder / files["trees"], json.dumps(to_xgboost(model, self.fitted.scaler.width)).encode())
            arrays = {name: array for name, array in arrays.items() if "/model/" not in name}
        write_atomically(folder / files["file"], safetensors.numpy.save(arrays))
        shared.update(dict.fromkeys(files.values()))
        backbone = Backbone(self.backbone.name, self.backbone.network, tta=self.backbone.tta).save(folder, shared)
        entry = {"kind": "head", "name": self.name, "head": kind, "temperature": self.temperature}
        return entry | files | {"backbone": backbone}

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], device: torch.device, shared: Shared) -> Self:
        """Reads what `save` wrote."""
        backbone = Backbone.load(folder, entry["backbone"], device, shared)
        with reading(folder / Path(entry["file"]).name) as file:
            arrays = safetensors.numpy.load_file(file)
            check_finite(arrays.values())
        with reading(folder / Path(entry.get("trees", file)).name) as file:
            if "trees" in entry:
                arrays |= prefixed(f"{entry['head']}/model/", vars(from_xgboost(json.loads(file.read_bytes()))))
                check_finite(arrays.values())
            linear = backbone.network.head
            fitted = Fitted.of(entry["head"], arrays, linear.in_features, linear.out_features)
        return cls(backbone, fitted, entry["temperature"])


@dataclass(frozen=True)
class Ensemble(Member):
    """A weighted mean of members' probabilities."""

    name: str
    members: Sequence[Backbone | Head]
    weights: Sequence[float]

    @property
    def heads(self) -> list[Head]:
        """Its members that are heads."""
        return [member for member in self.members if isinstance(member, Head)]

    @property
    def backbones(self) -> list[Backbone]:
        """The distinct backbones under its members."""
        under = [member.backbone if isinstance(member, Head) else member for member in self.members]
        return list({backbone.name: backbone for backbone in under}.values())

    def forward(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        """Probabilities (images, classes). A member without weight is not run."""
        parts = zip(self.weights, self.members, strict=True)
        return torch.stack([weight * member.forward(pixels, shared) for weight, member in parts if weight]).sum(0)

    def save(self, folder: Path, shared: Shared) -> dict[str, Any]:
        """Writes every member's files, and returns the manifest's entry."""
        members = [member.save(folder, shared) for member in self.members]
        return {"kind": "blend", "name": self.name, "weights": list(self.weights), "members": members}

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], device: torch.device, shared: Shared) -> Self:
        """The ensemble that a manifest entry describes."""
        members = [KINDS[part["kind"]].load(folder, part, device, shared) for part in entry["members"]]
        return cls(entry["name"], members, entry["weights"])


KINDS: dict[str, type[Backbone] | type[Head]] = {"backbone": Backbone, "head": Head}


def predict_each(members: Sequence[Member], pixels: np.ndarray) -> np.ndarray:
    """Every member's probabilities, (images, members, classes)."""
    shared: Shared = {}
    return np.stack([member.predict(pixels, shared) for member in members], axis=1)


def _by_view(rows: torch.Tensor, views: int) -> torch.Tensor:
    return rows.reshape(views, rows.shape[0] // views, rows.shape[1])


def _tempered(probabilities: torch.Tensor, views: int, temperature: float) -> torch.Tensor:
    """The mean of the views' probabilities (views x images, classes), with its logits divided by `temperature`."""
    return (_by_view(probabilities, views).mean(0).clamp(min=FLOOR).log() / temperature).softmax(1)
