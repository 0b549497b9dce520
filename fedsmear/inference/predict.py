"""Predictions for unlabelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fedsmear.configs.compose import validated
from fedsmear.configs.schema import DataSettings
from fedsmear.data.decoding import decode_all
from fedsmear.data.folders import find_files
from fedsmear.data.imageset import inference_batch
from fedsmear.data.listing import identify_patients, join_spellings
from fedsmear.data.manifest import read_manifest
from fedsmear.data.npz import read_arrays
from fedsmear.data.records import Record
from fedsmear.data.tables import TABLE_SUFFIXES
from fedsmear.errors import UserError
from fedsmear.files import write_csv
from fedsmear.folders import check_unused, filling
from fedsmear.fusion.calibration import decide
from fedsmear.inference.annotate import write_annotated
from fedsmear.inference.detect import Detections, detect
from fedsmear.inference.explain import write_overlays
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.detector.bundle import DetectorBundle, load_bundle
from fedsmear.models.drift import FEWEST_IMAGES, LIMIT, folded
from fedsmear.models.members import Shared


@dataclass(frozen=True)
class Predictions:
    paths: list[Path]
    labels: list[str]
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (images, classes)
    drift: float | None = None  # of the batch as a whole, where the model and the batch allow

    @property
    def unlike_training(self) -> bool:
        return (self.drift or 0) > LIMIT

    def write_csv(self, file: str | Path) -> None:
        rows = zip(self.paths, self.labels, self.probabilities.round(8).tolist(), strict=True)
        header = ["path", "label", *(f"p_{name}" for name in self.classes)]
        write_csv(Path(file), header, ([path, label, *scores] for path, label, scores in rows))


def predict(
    model: str | Path,
    *images: str | Path,
    explain: str | Path | None = None,
    device: str = "auto",
    min_score: float | None = None,
    patient_pattern: str | None = None,
) -> Predictions | Detections:
    """`images` are files, folders or manifests. `explain` names a new folder for Grad-CAM overlays or drawn boxes."""
    bundle = load_bundle(Path(model), choose_device(device))
    sources = [Path(source) for source in images]
    listed = (record for source in sources for record in _images_in(source, isinstance(bundle, DetectorBundle)))
    records = list({record.path: record for record in listed}.values())
    paths = [record.path for record in records]
    if not paths:
        raise UserError("Name at least one image or folder.")
    if explain is not None:
        _check_overlay_folder(Path(explain), sources)
    if isinstance(bundle, DetectorBundle):
        if min_score is not None and not 0 <= min_score <= 1:
            raise UserError("--min-score must be from 0 to 1.")
        found = detect(bundle, _with_patients(records, patient_pattern), min_score)
        if explain is not None:
            with filling(Path(explain)) as draft:
                write_annotated(found, bundle.roles, draft)
        return found
    if min_score is not None or patient_pattern:
        raise UserError("--min-score and --patient-pattern are for a detector, and this model is a classifier.")
    probabilities, drift = _classify(bundle, paths)
    decided = decide(probabilities, bundle.positive, bundle.threshold)
    if explain is not None:
        with filling(Path(explain)) as draft:
            write_overlays(bundle, paths, decided, draft)
    return Predictions(paths, [bundle.classes[index] for index in decided], bundle.classes, probabilities, drift)


def _classify(bundle: Bundle, paths: Sequence[Path]) -> tuple[np.ndarray, float | None]:
    parts, sums, usual = [], [], bundle.usual if len(paths) >= FEWEST_IMAGES else None
    for pixels in _batches(bundle, paths):
        shared: Shared = {}
        parts.append(bundle.predict(pixels, shared))
        if usual:
            sums.append(folded(bundle.model.backbones[0].features(pixels, shared)[0].cpu().numpy()).sum(axis=0))
    return np.concatenate(parts), usual.score(np.sum(sums, axis=0) / len(paths), len(paths)) if usual else None


def _images_in(source: Path, with_patients: bool) -> list[Record]:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_dir():
        return [Record(path, path.relative_to(source).as_posix(), "") for path in find_files(source)[0]]
    if source.suffix.lower() in TABLE_SUFFIXES:
        data = DataSettings(own_split=False, patient_pattern=None if with_patients else "none")
        return read_manifest(source, source.parent, data, labelled=False).records
    if source.suffix.lower() == ".npz":
        return read_arrays(source, labelled=False)
    return [Record(source, source.as_posix(), "")]


def _with_patients(records: list[Record], pattern: str | None) -> list[Record]:
    pattern = validated(DataSettings, {"patient_pattern": pattern}).patient_pattern
    return join_spellings(identify_patients(records, pattern, False))[0]


def _batches(bundle: Bundle, paths: Sequence[Path]) -> Iterator[np.ndarray]:
    decoded = decode_all(paths, bundle.image)
    while batch := [image.pixels for image in islice(decoded, inference_batch(bundle.image.size))]:
        yield np.stack(batch)


def _check_overlay_folder(folder: Path, sources: Sequence[Path]) -> None:
    check_unused(folder, "Name a new folder for the overlays.")
    if any(folder.resolve().is_relative_to(source.resolve()) for source in sources):
        raise UserError(f"Overlays in {folder} would lie among your images. Name a folder elsewhere.")
