"""Predictions for unlabelled images."""

import math
from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.configs.data import DataSettings
from fedsmear.configs.images import ImageSettings
from fedsmear.data.arrays import HeldImages, is_path
from fedsmear.data.decoding import decode_all
from fedsmear.data.folders import find_files
from fedsmear.data.image_files import IMAGE_SUFFIXES
from fedsmear.data.images import Decoded
from fedsmear.data.listing import identify_patients
from fedsmear.data.manifest import read_manifest
from fedsmear.data.npz import read_arrays
from fedsmear.data.records import Record
from fedsmear.data.tables import TABLE_SUFFIXES
from fedsmear.errors import UserError
from fedsmear.folders import check_unused
from fedsmear.inference.predictor import Options, Output, files_written, quickest_predictor

MOST_COUNTED = 256  # images, which is more than any `Predictor.few`


def predict(
    model: str | Path,
    *images: Any,
    explain: str | Path | None = None,
    device: str = "auto",
    min_score: float | None = None,
    patient_pattern: str | None = None,
    microns_per_pixel: float | None = None,
    white_cells: str | float | None = None,
    classifier: str | Path | None = None,
    as_patient: str | None = None,
    module: Any = None,
) -> Output:
    """What a saved model says of `images`, which are files, folders, manifests, arrays or a `Data`.

    `explain` names a new folder for Grad-CAM overlays or drawn boxes. `white_cells` is one patient's blood count.
    `classifier` is a second model, which judges the cells that a detector finds. `as_patient` is the id of
    the one patient whose images these all are, whatever they are called. `module` is the study's `model=`, which
    only another program than the one that trained it needs, and only where the model has no graph.

    Returns:
        `paths`, `labels`, `classes`, `probabilities`, `unfamiliar`, `drift`, `unlike_training`, `patients` and
        `write_csv(file, pages=False)`. A detector gives `boxes`, `stages` and `images` in place of labels and drift.
    """
    predictor = quickest_predictor(model, device, module, _count(images), explain is not None)
    sources = sources_of(images, predictor.bundle.image)
    if not sources:
        raise UserError("Name at least one image or folder.")
    if overlays := None if explain is None else Path(explain):
        check_unused(overlays, "Name a new folder for the overlays.")
        if any(overlays.resolve().is_relative_to(source.resolve()) for source in sources):
            raise UserError(f"Overlays in {overlays} would lie among your images. Name a folder elsewhere.")
    judge = None if classifier is None else Path(classifier)
    options = Options(overlays, min_score, patient_pattern, microns_per_pixel, white_cells, judge, as_patient)
    return predictor.predict(sources, options)


def predict_to_file(
    model: Path, images: Sequence[Path], out: Path, force: bool, pages: bool = True, **options: Any
) -> Output:
    """Runs `predict` with `options` and writes its files. Only `force` replaces one, and never an input."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file name, such as {out / 'cells.csv'}.")
    written = files_written(model, out)
    models = [model, *filter(None, [options.get("classifier")])]
    _spare_inputs(written, [*images, *(file for folder in models for file in folder.glob("*"))])
    for file in written:
        if file.resolve().exists() and not force:
            raise UserError(f"{file} exists. Give --out another name, or add --force to replace it.")
    found = predict(model, *images, **options)
    _spare_inputs(written, found.paths)
    found.write_csv(out, pages)
    return found


def _count(images: Any) -> float:
    """About how many images these are, without opening any. A manifest counts as many."""
    if isinstance(images, list | tuple):
        return sum(map(_count, images[:MOST_COUNTED]))
    if not is_path(images):
        return len(images) if isinstance(images, Sized) else math.inf
    if Path(images).is_dir():
        return len(list(islice(Path(images).rglob("*"), MOST_COUNTED)))
    return 1 if Path(images).suffix.lower() in IMAGE_SUFFIXES else math.inf


def _spare_inputs(written: Sequence[Path], read: Sequence[Path]) -> None:
    """Refuses to replace a file that is being read, under whatever name or link."""
    for file in filter(Path.exists, map(Path.resolve, written)):
        if any(source.exists() and source.samefile(file) for source in read):
            raise UserError(f"{file} is one of the inputs, which are never replaced. Give --out another name.")


def sources_of(images: Sequence[Any], image: ImageSettings) -> list[Path]:
    """A path for each file or folder, and for each set of images in memory. A list of paths stands for them."""
    sources = list[Path]()
    for number, given in enumerate(images):
        paths = given if isinstance(given, list | tuple) else [given]
        sources += map(Path, paths) if all(map(is_path, paths)) else [HeldImages.of(given, image.values, number)]
    return sources


def images_in(source: Path, data: DataSettings, labelled: bool | None = False) -> list[Record]:
    """A record for each image of a file, folder or manifest. `labelled=None` reads the labels that a file lists."""
    if isinstance(source, HeldImages):
        return identify_patients(source.records, "none", False) if data.patient_pattern == "none" else source.records
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_dir():
        return [Record(path, path.relative_to(source).as_posix(), "") for path in find_files(source)[0]]
    if source.suffix.lower() in TABLE_SUFFIXES:
        return read_manifest(source, source.parent, data.model_copy(update={"own_split": False}), labelled).records
    if source.suffix.lower() == ".npz":
        return read_arrays(source, labelled)
    return [Record(source, source.as_posix(), "")]


def pixels_for(model: str | Path, *images: Any, module: Any = None) -> np.ndarray:
    """Image files or arrays as the exported graph takes them: uint8 (images, size, size, 3)."""
    settings = quickest_predictor(model, "cpu", module).exported_input()
    return np.stack([each.pixels for each in decoded_images(images, settings)])


def decoded_images(images: Sequence[Any], settings: ImageSettings) -> Iterable[Decoded]:
    """Image files or arrays, as a classifier with these settings sees them."""
    paths = list[Path]()
    for source in sources_of(images, settings):
        paths += [each.path for each in source.records] if isinstance(source, HeldImages) else [source]
    return decode_all(paths, settings)
