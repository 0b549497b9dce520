"""A saved classifier, whatever runs it, and the kind that runs its ONNX graph. Neither needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from fedsmear.configs.images import ImageSettings
from fedsmear.models.architecture import Architecture
from fedsmear.models.drift import FEWEST_IMAGES, DriftReference, folded
from fedsmear.models.graph import Graph
from fedsmear.models.manifest import damaged, opened_manifest
from fedsmear.models.patient_rule import PatientRule

GRAPH = "model.onnx"
PIXELS_A_RUN = 16 * 64 * 64  # of all views. With more, the maps no longer stay in a core's cache
Model = TypeVar("Model")
Reading = tuple[np.ndarray, np.ndarray]  # probabilities, and the features that `usual` describes, if there is one


@dataclass(frozen=True)
class Classifier(ABC, Generic[Model]):
    """A finished classifier, with its classes, preprocessing and privacy statement."""

    task: ClassVar[str] = Architecture.task
    classes: tuple[str, ...]
    positive: int | None
    image: ImageSettings
    model: Model
    threshold: float | None
    privacy: dict[str, Any]
    synthetic: bool = False
    usual: DriftReference | None = None
    folder: Path | None = None  # that it was loaded from
    adapted: dict[str, int] | None = None  # how many `labelled` and `unlabelled` images `adapt` has fitted it to
    rule: PatientRule | None = None

    @property
    def positive_name(self) -> str | None:
        """The name of the diseased class, if there is one."""
        return None if self.positive is None else self.classes[self.positive]

    @property
    def batch_scale(self) -> int:
        """How many of a CPU's batches it takes at once."""
        return 1

    @abstractmethod
    def read(self, batches: Iterable[np.ndarray]) -> Iterator[Reading]:
        """What it makes of batches of uint8 pixels, in order, though not always in the same batches."""

    def judge(self, batches: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None, float | None]:
        """Each image's probabilities and whether it is unfamiliar, and the drift score of all together."""
        probabilities, features = map(np.concatenate, zip(*self.read(batches), strict=True))
        if not (usual := self.usual):
            return probabilities, None, None
        drift = usual.score(features.mean(axis=0), len(features)) if len(features) >= FEWEST_IMAGES else None
        return probabilities, usual.scores(features) > usual.limit, drift

    def facts(self) -> dict[str, Any]:
        """All that its manifest holds but the model."""
        facts = {
            "classes": self.classes,
            "positive": self.positive_name,
            "preprocessing": self.image.model_dump(mode="json"),
            "threshold": self.threshold,
            "privacy": self.privacy,
            "synthetic": self.synthetic,
            "drift": self.usual and self.usual.model_dump(mode="json"),
        }
        facts |= {"rule": self.rule.model_dump(mode="json")} if self.rule else {}
        return facts | ({"adapted": self.adapted} if self.adapted else {})

    @classmethod
    def of(cls, manifest: Mapping[str, Any], model: Model, folder: Path | None) -> Self:
        """The classifier with these `facts`."""
        classes = tuple(manifest["classes"])
        return cls(
            classes=classes,
            positive=None if manifest["positive"] is None else classes.index(manifest["positive"]),
            image=ImageSettings.model_validate(manifest["preprocessing"]),
            model=model,
            threshold=manifest["threshold"],
            privacy=manifest["privacy"],
            synthetic=manifest["synthetic"],
            usual=DriftReference.model_validate(manifest["drift"]) if manifest.get("drift") else None,
            folder=folder,
            adapted=manifest.get("adapted"),
            rule=PatientRule.of(dict(manifest)),
        )

    def _finite(self, probabilities: np.ndarray) -> np.ndarray:
        if not np.isfinite(probabilities).all():
            raise damaged(self.folder, "it gives probabilities that are not finite")
        return probabilities


class GraphBundle(Classifier[Graph]):
    """A classifier whose graph goes from pixels to probabilities and, if it has a drift reference, its features."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The bundle in `folder`, once every one of its files is found whole."""
        with opened_manifest(folder) as manifest:
            return cls.of(manifest, Graph.load(folder, manifest, GRAPH), folder)

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[Reading]:
        step = max(1, PIXELS_A_RUN // (self.image.size**2 * (len(self.image.views) or 1)))
        runs = (pixels[start : start + step] for pixels in batches for start in range(0, len(pixels), step))
        for narrow, *features in self.model.map(runs):
            # Near 1, float32 has run out of digits that the small probabilities still have.
            wide = self._finite(narrow).astype(np.float64)
            yield wide / wide.sum(axis=1, keepdims=True), folded(features[0]) if features else wide[:, :0]
