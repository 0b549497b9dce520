"""A saved detector, whatever runs it, and the kind that runs its ONNX graphs. Neither needs torch."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from fedsmear.configs.images import ImageSettings
from fedsmear.machine import usable_cores
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.models.detector.combination import Combination, Source
from fedsmear.models.detector.matching import Found
from fedsmear.models.detector.proposals import propose
from fedsmear.models.detector.roles import Roles
from fedsmear.models.detector.scanning import scan
from fedsmear.models.graph import Graph
from fedsmear.models.manifest import damaged, opened_manifest
from fedsmear.models.patient_rule import PatientRule
from fedsmear.threads import Item, Result, in_threads

KNOWS_STAGES = "knows_stages"  # the manifest's key for what only the weights would tell
THREADS = min(usable_cores(), 16)  # each holds a field, or a tile's maps
_running = threading.Semaphore(THREADS)  # fields run side by side, and so do the tiles and views of each


class Finder(Protocol):
    """One checkpoint, ready to run."""

    @property
    def architecture(self) -> DetectorArchitecture: ...

    def find(self, field: np.ndarray, strict: bool) -> np.ndarray: ...

    def knows_stages(self) -> bool: ...


Network = TypeVar("Network", bound=Finder)


@dataclass(frozen=True)
class SavedDetector(Generic[Network]):
    """A finished detector, with its classes, thresholds and privacy statement."""

    task: ClassVar[str] = DetectorArchitecture.task
    positive: ClassVar[None] = None
    positive_name: ClassVar[None] = None
    classes: tuple[str, ...]
    networks: Mapping[Source, Network]  # those that the combination uses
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
                raise damaged(self.folder, f"{weights_file(source)} gives values that are not finite") from error
        return found

    @property
    def device(self) -> str:
        """The name of the device that runs it."""
        return "cpu"

    def knows_stages(self) -> bool:
        """Whether labels have taught it any stage."""
        return any(network.knows_stages() for network in self.networks.values())

    def each(self, work: Callable[[Item], Result], fields: Iterable[Item]) -> Iterator[Result]:
        """`map`, for work that calls `find`."""
        return map(work, fields)

    @classmethod
    def of(
        cls, manifest: dict[str, Any], build: Callable[[DetectorArchitecture, Source], Network], folder: Path
    ) -> Self:
        """The detector that a manifest describes. `build` gives each of its checkpoints."""
        combination = Combination.model_validate(manifest["combination"])
        architecture = DetectorArchitecture.model_validate(manifest["architecture"])
        networks = {source: build(architecture, source) for source in combination.sources}
        classes, roles = tuple(manifest["classes"]), Roles.model_validate(manifest["roles"])
        if len(combination.thresholds) != len(classes):
            raise ValueError("it needs one threshold a class")
        facts = manifest["privacy"], manifest["synthetic"], folder, PatientRule.of(manifest)
        return cls(classes, networks, combination, roles, *facts)


@dataclass(frozen=True)
class GraphFinder:
    """A checkpoint's graph, which is the `forward` of a `Detector` or of a `ProposalHead`."""

    architecture: DetectorArchitecture
    graph: Graph
    taught_stages: bool

    def find(self, field: np.ndarray, strict: bool) -> np.ndarray:
        """The boxes in a field (height, width, 3)."""
        if not self.architecture.proposes:
            return scan(field, self.architecture, self._run, strict, quick=False)
        proposals = propose(field, self.architecture.image.cell)
        logits, calibration = self.graph(proposals.features())
        return proposals.scored(logits, calibration, strict)

    def knows_stages(self) -> bool:
        """Whether labels have taught it any stage."""
        return self.taught_stages

    def _run(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return in_threads(self._rows, images, THREADS, 2 * THREADS)

    def _rows(self, pixels: np.ndarray) -> np.ndarray:
        with _running:
            return self.graph(pixels)[0]


class GraphDetector(SavedDetector[GraphFinder]):
    """A detector whose checkpoints run in ONNX Runtime."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The bundle in `folder`, once every one of its files is found whole."""
        with opened_manifest(folder) as manifest:

            def build(architecture: DetectorArchitecture, source: Source) -> GraphFinder:
                graph = Graph.load(folder, manifest, graph_file(source))
                return GraphFinder(architecture, graph, manifest[KNOWS_STAGES])

            return cls.of(manifest, build, folder)

    def each(self, work: Callable[[Item], Result], fields: Iterable[Item]) -> Iterator[Result]:
        return in_threads(work, fields, THREADS, THREADS + 1)


def weights_file(source: Source) -> str:
    """The name of a checkpoint's weights in a bundle."""
    return f"{source}.safetensors"


def graph_file(source: Source) -> str:
    """The name of its graph."""
    return f"{source}.onnx"
