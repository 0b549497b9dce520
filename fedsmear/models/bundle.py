"""The saved classifier in torch (safetensors, XGBoost JSON, ONNX and a manifest), and loading a bundle of any task."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch

from fedsmear.errors import UserError
from fedsmear.models import compute
from fedsmear.models.classifier import GRAPH, Classifier, Reading
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.drift import folded
from fedsmear.models.manifest import GRAPHS, INT8, damaged, opened_manifest, task_in, write_manifest
from fedsmear.models.members import Ensemble, Pixels, Shared
from fedsmear.models.recall import recalled, remember
from fedsmear.models.tracing import Axes, Untraceable, write_graph
from fedsmear.plugins import OWN
from fedsmear.progress import say


@dataclass(frozen=True)
class Bundle(Classifier[Ensemble]):
    """A classifier with its networks, which can also be trained further, adapted and explained."""

    @property
    def device(self) -> torch.device:
        """Where its networks are."""
        return self.model.backbones[0].network.device

    @property
    def batch_scale(self) -> int:
        return compute.batch_scale(self.device)

    def modules(self) -> dict[str, torch.nn.Module]:
        """Each backbone's network, by the name that its user gave."""
        return {each.name.removeprefix(OWN): each.network.module() for each in self.model.backbones}

    def predict(self, pixels: np.ndarray, shared: Shared | None = None) -> np.ndarray:
        """Probabilities (images, classes). A model that gives what is not finite is refused."""
        shared = {} if shared is None else shared
        with np.errstate(invalid="ignore", over="ignore"):
            probabilities = self.model.predict(pixels, shared)
        for backbone in self.model.backbones:  # trees would turn such features into an ordinary answer
            if not all(view.isfinite().all() for view in shared.get(backbone.network, ())):
                raise damaged(self.folder, f"{backbone.file} gives values that are not finite")
        return self._finite(probabilities)

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[Reading]:
        for pixels in batches:
            probabilities = self.predict(pixels, shared := Shared())
            yield probabilities, self.drift_features(pixels, shared) if self.usual else probabilities[:, :0]

    def unfamiliar(self, pixels: np.ndarray, shared: Shared) -> np.ndarray:
        """Whether each image is unlike the training images. Without a drift reference, none is."""
        if not self.usual:
            return np.zeros(len(pixels), bool)
        return self.usual.scores(self.drift_features(pixels, shared)) > self.usual.limit

    def drift_features(self, pixels: np.ndarray, shared: Shared) -> np.ndarray:
        """What `usual` describes, (images, WIDTH). It is free if `shared` has been through `predict`."""
        return folded(self.watched(pixels, shared).cpu().numpy())

    def watched(self, pixels: Pixels, shared: Shared) -> torch.Tensor:
        """The features (images, any number) in which drift is sought, before they are folded."""
        assert self.usual
        if self.usual.early is None:
            return self.model.backbones[0].features(pixels, shared)[0]
        for backbone in self.model.backbones:
            if backbone.name == self.usual.early:
                return backbone.early(pixels, shared)
        raise damaged(self.folder, "its drift reference is of a backbone that it lacks")

    def save(self, folder: Path) -> None:
        """Writes every member's files into `folder`, then the graph, and last the manifest."""
        written: Shared = {}
        manifest = self.facts() | {"model": self.model.save(folder, written)} | self._save_graph(folder)
        is_own = any(each.network.architecture.own for each in self.model.backbones)
        write_manifest(folder, manifest, written, ordinary=not (is_own or self.image.values))
        if is_own:
            remember(folder)

    def _save_graph(self, folder: Path) -> dict[str, Any]:
        """Writes the graph if there can be one, and returns what the manifest says of it."""
        module, pixels = Traced(self), made_up_images(5, self.image.size)
        saved = {each.file: each.network for each in module.bundle.model.backbones}
        try:
            return {GRAPHS: {GRAPH: write_graph(folder / GRAPH, module, saved, module.axes, [pixels[:2], pixels[2:]])}}
        except Untraceable as reason:
            say(f"This model gets no ONNX graph ({reason}), so `predict` runs it through torch.")
            return {}

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        """Reads what `save` wrote. Damage is a UserError that names the file."""
        with opened_manifest(folder) as manifest, recalled(folder):
            if INT8 in manifest:
                raise UserError(
                    f"{folder} holds only an int8 graph, which predicts and is evaluated on a CPU. "
                    "For anything else, use the model that it was exported from."
                )
            return cls.of(manifest, Ensemble.load(folder, manifest["model"], device, {}), folder)


class Traced(torch.nn.Module):
    """A bundle as one module on the CPU, from pixels to probabilities and, with a drift reference, its features."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.bundle = bundle if bundle.device == compute.CPU else replace(bundle, model=deepcopy(bundle.model))
        self.networks = torch.nn.ModuleList(each.network for each in self.bundle.model.backbones).cpu()
        self.axes: Axes = {
            name: {0: "images"} for name in ("pixels", "probabilities", *["watched"] * bool(bundle.usual))
        }

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The outputs that `axes` names, for uint8 pixels (images, size, size, 3)."""
        probabilities = self.bundle.model.forward(pixels, shared := Shared())
        for network in filter(shared.__contains__, self.networks):  # so that trees cannot hide what is not finite
            probabilities = probabilities + 0 * torch.cat(list(shared[network]), 1).sum(1, keepdim=True)
        return (probabilities, self.bundle.watched(pixels, shared)) if self.bundle.usual else (probabilities,)


def made_up_images(count: int, size: int) -> np.ndarray:
    """Grainy squares of pale colours, as uint8 pixels, on which a graph is compared with its model."""
    rng = np.random.default_rng(0)
    return rng.normal(rng.uniform(120, 200, (count, 1, 1, 3)), 5, (count, size, size, 3)).astype(np.uint8)


AnyBundle = Bundle | DetectorBundle
BUNDLES: dict[str, type[AnyBundle]] = {kind.task: kind for kind in get_args(AnyBundle)}


def bundle_type(folder: Path) -> type[AnyBundle]:
    """The class of the bundle in `folder`, without loading its weights."""
    with opened_manifest(folder, verify=False) as manifest:
        return BUNDLES[task_in(manifest)]


def load_bundle(folder: Path, device: torch.device) -> AnyBundle:
    """The bundle in `folder`, of whichever task."""
    return bundle_type(folder).load(folder, device)
