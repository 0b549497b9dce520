"""The saved detector in torch: a safetensors file and an ONNX graph for each checkpoint, and one JSON manifest."""

from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.models.detector.combination import Source
from fedsmear.models.detector.proposal_head import AnyDetector, build_detector
from fedsmear.models.detector.saved import KNOWS_STAGES, SavedDetector, graph_file, weights_file
from fedsmear.models.manifest import GRAPHS, opened_manifest, write_manifest
from fedsmear.models.tracing import Untraceable, copy_graph, write_graph
from fedsmear.models.weights import load_weights
from fedsmear.progress import say


class DetectorBundle(SavedDetector[AnyDetector]):
    """A detector with its networks, which can also be trained further and run on a GPU."""

    @property
    def device(self) -> str:
        device = next(iter(self.networks.values())).device
        return str(device) if device.type == "cuda" else device.type

    def modules(self) -> dict[str, torch.nn.Module]:
        """Refuses: a detector's networks are of no use without its tiling and merging."""
        raise UserError("Only a classifier gives its networks back. Use a detector through `predict`.")

    def save(self, folder: Path) -> None:
        """Writes each checkpoint into `folder`, then the graphs, and last the manifest."""
        for source, network in self.networks.items():
            weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
            write_atomically(folder / weights_file(source), safetensors.torch.save(weights))
        parts = {name: getattr(self, name).model_dump(mode="json") for name in ("architecture", "combination", "roles")}
        facts = {"task": self.task, "classes": self.classes, "privacy": self.privacy, "synthetic": self.synthetic}
        parts |= {"rule": self.rule.model_dump(mode="json")} if self.rule else {}
        parts |= self._save_graphs(folder)
        write_manifest(
            folder, facts | parts, map(weights_file, self.networks), ordinary=not self.architecture.image.values
        )

    def _save_graphs(self, folder: Path) -> dict[str, Any]:
        """Writes the graphs if there can be any, and returns what the manifest says of them."""
        (first, network), *others = self.networks.items()
        network = network if self.device == "cpu" else deepcopy(network).cpu()
        graph = folder / graph_file(first)
        try:
            write_graph(graph, network, {weights_file(first): network}, network.axes, network.examples())
        except Untraceable as reason:
            say(f"This model gets no ONNX graph ({reason}), so `predict` runs it through torch.")
            return {}
        for source, _ in others:
            copy_graph(graph, folder / graph_file(source), weights_file(source))
        graphs = {graph_file(source): [weights_file(source)] for source in self.networks}
        return {GRAPHS: graphs, KNOWS_STAGES: self.knows_stages()}

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        """Reads what `save` wrote. Damage is a UserError that names the file."""

        def build(architecture: DetectorArchitecture, source: Source) -> AnyDetector:
            load_weights(network := build_detector(architecture).to(device), folder / weights_file(source))
            return network

        with opened_manifest(folder) as manifest:
            return cls.of(manifest, build, folder)
