"""What a task does with a saved bundle: predict, score and export."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from fedsmear.configs.images import ImageSettings
from fedsmear.configs.patients import PatientSettings
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.devices import may_have_gpu
from fedsmear.errors import UserError
from fedsmear.models.manifest import GRAPHS, INT8, opened_manifest, task_in
from fedsmear.registry import Registry
from fedsmear.report.metrics import FUSED
from fedsmear.report.table import Table

if TYPE_CHECKING:
    from fedsmear.data.imageset import ImageSet
    from fedsmear.data.inventory import Inventory
    from fedsmear.models.bundle import AnyBundle, Bundle
    from fedsmear.models.classifier import Classifier
    from fedsmear.models.detector.saved import SavedDetector

Summary = dict[str, Any]  # `images`, `patients` and each model's scores, as metrics.json holds them
Scorer = Callable[[np.ndarray, bool], Summary]  # of the images that a mask picks, with or without curves
Loaded = TypeVar("Loaded", bound="Classifier[Any] | SavedDetector[Any]")
OwnBundle = TypeVar("OwnBundle", bound="AnyBundle")


@dataclass(frozen=True)
class Options:
    """What `predict` is asked for, besides the images."""

    explain: Path | None = None  # a new folder, for a picture of the evidence in each image
    min_score: float | None = None
    patient_pattern: str | None = None
    microns_per_pixel: float | None = None
    white_cells: str | float | None = None
    classifier: Path | None = None  # to judge the cells that a detector finds
    as_patient: str | None = None  # whose all the images are


@dataclass(frozen=True)
class Output(ABC):
    """What a model says of some unlabelled images."""

    paths: list[Path]
    classes: tuple[str, ...]

    @abstractmethod
    def write_csv(self, file: str | Path, pages: bool = False) -> None:
        """Writes `file` and the tables that go beside it. With `pages`, each patient also gets a page."""

    @abstractmethod
    def counts(self) -> list[int]:
        """How many of the file's rows are of each class."""

    def remarks(self, file: Path) -> list[str]:
        """What else to tell the user, once `file` is written."""
        return []

    def warnings(self) -> list[str]:
        """Reasons to doubt the predictions."""
        return []


@dataclass(frozen=True)
class Adapted:
    """A bundle after fitting it to a lab, and the images that were tried."""

    bundle: Bundle
    images: ImageSet
    labels: np.ndarray  # negative where there was none to use
    declined: str | None = None  # why the bundle is unchanged, if it is


@dataclass(frozen=True)
class Predictor(ABC, Generic[Loaded]):
    """A loaded bundle, and the uses that need no torch. A task's subclass is in its `predict.py`."""

    bundle: Loaded
    few: ClassVar[int] = 64  # its graphs are done with so many images before torch has started on a GPU
    explains: ClassVar[bool] = False  # whether its graphs are enough for `Options.explain`

    @classmethod
    def of_graphs(cls, folder: Path) -> Self:
        """The one that runs a bundle's ONNX graphs. A subclass that has it is entered in `GRAPH_PREDICTORS`."""
        raise NotImplementedError

    @staticmethod
    def files(out: Path) -> list[Path]:
        """All that writing predictions to `out` may replace."""
        return [out]

    @abstractmethod
    def predict(self, sources: Sequence[Path], options: Options) -> Output:
        """Predicts for the images of files, folders and manifests, and for their patients."""

    @abstractmethod
    def scorer(self, images: ImageSet) -> Scorer:
        """Runs the model once on labelled images, so that any subset of them can be scored."""

    def score(self, images: ImageSet) -> Summary:
        """The scores on all of `images`."""
        return self.scorer(images)(np.ones(len(images), bool), False)

    @abstractmethod
    def evaluate(self, images: ImageSet, inventory: Inventory) -> dict[str, Any]:
        """The task's part of what `fedsmear.evaluate` returns."""

    def exported_input(self) -> ImageSettings:
        """How images are prepared for the exported graph, if there can be one."""
        raise self._not_exportable()

    def _not_exportable(self) -> UserError:
        return UserError(f"Only classifiers can be exported, and this is a {TASK_RULES[self.bundle.task].noun}.")


class TorchPredictor(Predictor[OwnBundle]):
    """All uses of a bundle in torch. Each task's subclass, in its `inference.py`, is entered in `PREDICTORS`."""

    @abstractmethod
    def examine(self, images: ImageSet) -> tuple[Scorer, Table, dict[str, Any]]:
        """From one pass: `scorer`, a row for each image, and under `members` the scores of any members alone."""

    @abstractmethod
    def calibrated(self, images: ImageSet, wanted: PatientSettings) -> OwnBundle:
        """The bundle with a rule for patients that is chosen on these labelled images."""

    def adapter(self) -> Callable[[ImageSet, np.ndarray], Adapted]:
        """What fits the bundle to images, given which of them are labelled."""
        raise UserError(f"Only classifiers can be adapted, and this is a {TASK_RULES[self.bundle.task].noun}.")

    def exportable(self) -> Bundle:
        """The bundle, if it can be written as ONNX."""
        raise self._not_exportable()


GRAPH_PREDICTORS = Registry[str, type[Predictor[Any]]]("fedsmear.tasks", "predict")
PREDICTORS = Registry[str, type[TorchPredictor[Any]]]("fedsmear.tasks", "inference")


def load_predictor(folder: str | Path, device: str, module: Any = None) -> TorchPredictor[Any]:
    """The bundle in `folder`, in torch. `device` is as in the settings, and `module` a study's `model=`."""
    from fedsmear.models.bundle import load_bundle
    from fedsmear.models.compute import choose_device
    from fedsmear.models.recall import recalled

    with recalled(Path(folder), module):
        bundle = load_bundle(Path(folder), choose_device(device))
    return PREDICTORS[bundle.task](bundle)


def quickest_predictor(
    folder: str | Path, device: str, module: Any = None, images: float = math.inf, explain: bool = False
) -> Predictor[Any]:
    """The same, but on a CPU it runs the bundle's graphs if it has any. For a few `images`, `auto` means the CPU."""
    with opened_manifest(Path(folder), verify=False) as manifest:
        kind = GRAPH_PREDICTORS[task_in(manifest)] if GRAPHS in manifest and module is None else None
    kind = kind if kind and (kind.explains or not explain) else None
    if kind and (device == "cpu" or (device == "auto" and (images <= kind.few or INT8 in manifest or not _has_gpu()))):
        return kind.of_graphs(Path(folder))
    if not kind and not find_spec("torch"):
        raise UserError(
            f"{folder} has no ONNX graph, and torch is not installed here. On a full install `fedsmear convert` gives "
            "it one. Or, in the clone, run: pip install ."
        )
    return load_predictor(folder, device, module)


def files_written(folder: Path, out: Path) -> list[Path]:
    """All that writing the predictions of the bundle in `folder` to `out` may replace."""
    with opened_manifest(folder, verify=False) as manifest:
        kind = GRAPH_PREDICTORS.get(task := task_in(manifest)) or PREDICTORS[task]
    return kind.files(out)


def _has_gpu() -> bool:
    if not may_have_gpu():
        return False
    from fedsmear.models.compute import CPU, choose_device

    return choose_device("auto") != CPU


def fused_scores(summary: Summary, has_patients: bool) -> dict[str, Any]:
    """The shipped model's scores beside the numbers of images and patients, in one flat table."""
    patients = summary["patients"] if has_patients else None
    by_patient = {key: summary[key] for key in summary.keys() & {"patient_test"}}
    return {"images": summary["images"], "patients": patients, **summary["models"][FUSED], **by_patient}
