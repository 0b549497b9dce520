"""Predictions for unlabelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fedsmear.data.cache import decode_all
from fedsmear.data.folders import find_files
from fedsmear.errors import UserError
from fedsmear.files import check_unused, write_csv
from fedsmear.fusion.threshold import decide
from fedsmear.inference.explain import write_overlays
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device, inference_batch


@dataclass(frozen=True)
class Predictions:
    paths: list[Path]
    labels: list[str]
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (images, classes)

    def write_csv(self, file: str | Path) -> None:
        rows = zip(self.paths, self.labels, self.probabilities.round(8).tolist(), strict=True)
        header = ["path", "label", *(f"p_{name}" for name in self.classes)]
        write_csv(Path(file), header, ([path, label, *scores] for path, label, scores in rows))


def predict(
    model: str | Path, *images: str | Path, explain: str | Path | None = None, device: str = "auto"
) -> Predictions:
    """`images` are files or folders. `explain` names a new folder for Grad-CAM overlays."""
    bundle = Bundle.load(Path(model), choose_device(device))
    sources = [Path(source) for source in images]
    paths = list(dict.fromkeys(path for source in sources for path in _images_in(source)))
    if not paths:
        raise UserError("Name at least one image or folder.")
    if explain is not None:
        _check_overlay_folder(Path(explain), sources)
    probabilities = np.concatenate([bundle.model.predict(pixels) for pixels in _batches(bundle, paths)])
    decided = decide(probabilities, bundle.positive, bundle.threshold)
    if explain is not None:
        write_overlays(bundle, paths, decided, Path(explain))
    return Predictions(paths, [bundle.classes[index] for index in decided], bundle.classes, probabilities)


def _images_in(source: Path) -> list[Path]:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    return find_files(source)[0] if source.is_dir() else [source]


def _batches(bundle: Bundle, paths: Sequence[Path]) -> Iterator[np.ndarray]:
    decoded = decode_all(paths, bundle.image)
    while batch := [image.pixels for image in islice(decoded, inference_batch(bundle.image.size))]:
        yield np.stack(batch)


def _check_overlay_folder(folder: Path, sources: Sequence[Path]) -> None:
    check_unused(folder, "Give --explain a new folder.")
    if any(folder.resolve().is_relative_to(source.resolve()) for source in sources):
        raise UserError(f"Overlays in {folder} would lie among your images. Give --explain a folder elsewhere.")
