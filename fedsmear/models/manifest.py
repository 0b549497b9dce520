"""A bundle's manifest, and the checks that refuse a damaged bundle by the name of the file."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from fedsmear.errors import UserError
from fedsmear.files import read_versioned, write_json
from fedsmear.models.architecture import Architecture

FORMAT = 7  # with ONNX graphs
OWN_FORMAT = 6  # without one, and with a user's own module or `image.values`
ORDINARY_FORMAT = 5  # for all other bundles, so that release 0.6.0 still reads them
FIRST_WITH_CHECKSUMS = 3
MANIFEST = "manifest.json"
GRAPHS = "graphs"  # the manifest's key for each graph's file, and the files that it takes its weights from
INT8 = "int8"  # and for how a bundle that is only a quantised graph was checked
NOTICE = "Research software, not a medical device."
MALFORMED = (KeyError, ValueError, TypeError, IndexError, AttributeError, RuntimeError, OSError, SafetensorError)


def write_manifest(folder: Path, manifest: dict[str, Any], files: Iterable[str], ordinary: bool) -> None:
    """Writes the manifest, with the SHA-256 of its own values, of its graphs and of `files`, all in `folder`."""
    files = sorted({*files, *manifest.get(GRAPHS, ())})
    checksums = {name: _of_file(folder / name) for name in files} | {MANIFEST: _of_values(manifest)}
    version = FORMAT if GRAPHS in manifest else ORDINARY_FORMAT if ordinary else OWN_FORMAT
    write_json(folder / MANIFEST, {"format": version, "notice": NOTICE} | manifest | {"checksums": checksums})


@contextmanager
def opened_manifest(folder: Path, verify: bool = True) -> Iterator[dict[str, Any]]:
    """The manifest, once every checksum is found right. What goes wrong in using it is reported as damage."""
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a model: it has no {MANIFEST}. Give the `model` folder of a run.")
    with reading(folder / MANIFEST):
        manifest = read_versioned(folder / MANIFEST, FORMAT)
        if verify:
            _verify(folder, manifest)
        yield manifest


def task_in(manifest: dict[str, Any]) -> str:
    """The task of a bundle. A classifier's manifest names none."""
    return str(manifest.get("task", Architecture.task))


@contextmanager
def reading(file: Path) -> Iterator[Path]:
    """Blames one of a bundle's files for what goes wrong within."""
    try:
        yield file
    except MALFORMED as error:
        reason = str(error).partition("\n")[0] if file.exists() else "it is missing"
        raise damaged(file.parent, f"{file.name}: {reason}") from error


def damaged(folder: Path | None, reason: str) -> UserError:
    """The error for a damaged bundle in `folder`."""
    return UserError(
        f"The model{f' in {folder}' if folder else ''} is damaged or incomplete ({reason}). Copy it again."
    )


def check_finite(arrays: Iterable[np.ndarray]) -> None:
    """Raises a ValueError if any array holds NaN or infinity."""
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError("it has values that are not finite")


def _verify(folder: Path, manifest: dict[str, Any]) -> None:
    own = _of_values(manifest)  # in any format, this refuses a number that is not finite
    if int(manifest["format"]) < FIRST_WITH_CHECKSUMS and "checksums" not in manifest:
        return
    checksums = dict(manifest["checksums"])
    if checksums.pop(MANIFEST) != own:
        raise ValueError("its checksum is wrong")
    for name, expected in checksums.items():
        with reading(folder / Path(name).name) as file:
            if _of_file(file) != expected:
                raise ValueError("its checksum is wrong")


def _of_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _of_values(manifest: dict[str, Any]) -> str:
    """The SHA-256 of the values alone: a copy through Windows or git may change line ends and indentation."""
    values = {key: value for key, value in manifest.items() if key not in ("format", "notice", "checksums")}
    return hashlib.sha256(json.dumps(values, sort_keys=True, allow_nan=False).encode()).hexdigest()
