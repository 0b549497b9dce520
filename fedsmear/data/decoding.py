"""Decoding many files, on all cores."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from fedsmear.configs.images import ImageSettings
from fedsmear.data.images import Decoded, decode, decode_field
from fedsmear.errors import UserError
from fedsmear.machine import usable_cores
from fedsmear.progress import progress_bar
from fedsmear.threads import in_threads

MAX_DECODERS = 8  # each may hold a whole field in memory
PIXELS_A_CHUNK = 2048 * 64 * 64
MOST_AHEAD = 128  # images that threads decode before they are asked for
WORTH_PROCESSES = 5000  # images. On small ones, threads mostly wait for the interpreter
FEW_CORES = 4  # threads can decode as fast as a model on so many cores takes the images
IDLE_SECONDS = 10
SAFE_PATH = "PYTHONSAFEPATH"  # without it a worker would import from the working folder, which may be a download


def decode_all(
    paths: Sequence[Path],
    settings: ImageSettings,
    fields: bool = False,
    microns: Sequence[float | None] = (),
    meanwhile: bool = False,
) -> Iterator[Decoded]:
    """Decodes in order. Bad files are reported together at the end, so that they can be mended in one go.

    `microns` are each field's microns per pixel, where they are stated. `meanwhile` says that a model is at work.
    """
    problems = []
    for result in decode_each(paths, settings, fields, microns, meanwhile):
        if isinstance(result, str):
            problems.append(result)
        elif not problems:
            yield result
    refuse_unreadable(problems)


def refuse_unreadable(problems: list[str]) -> None:
    """Raises a UserError with the first few problems, if there are any."""
    if problems:
        more = [f"... and {len(problems) - 10} more."] if len(problems) > 10 else []
        raise UserError("\n".join(problems[:10] + more))


def decode_each(
    paths: Sequence[Path],
    settings: ImageSettings,
    fields: bool = False,
    microns: Sequence[float | None] = (),
    meanwhile: bool = False,
) -> Iterator[Decoded | str]:
    """Each image decoded, or else why it cannot be."""
    files = list(zip_longest(paths, microns))
    chunk = MAX_DECODERS if fields else max(MAX_DECODERS, PIXELS_A_CHUNK // settings.size**2)
    idle_cores = not meanwhile or usable_cores() > FEW_CORES
    if len(paths) >= WORTH_PROCESSES and idle_cores and not fields and _workers_can_start():
        chunks = (files[start : start + chunk] for start in range(0, len(files), chunk))
        results: Iterator[Decoded | str] = chain.from_iterable(_in_processes(each, settings) for each in chunks)
    else:
        ahead = min(chunk, MOST_AHEAD)
        results = in_threads(lambda file: _decode_or_explain(*file, settings, fields), files, _decoders(), ahead)
    with progress_bar("Reading", len(paths), "images") as bar:
        for result in results:
            yield result
            bar.update()


def _decode_or_explain(path: Path, microns: float | None, settings: ImageSettings, fields: bool) -> Decoded | str:
    try:
        return decode_field(path, settings, microns) if fields else decode(path, settings)
    except UserError as error:
        return str(error)


def _decoders() -> int:
    return min(usable_cores(), MAX_DECODERS)


def _workers_can_start() -> bool:
    """They begin by entering our working folder, which may be root's, or gone."""
    try:
        return os.access(Path.cwd(), os.X_OK)
    except OSError:
        return False


def _in_processes(files: list[tuple[Path, float | None]], settings: ImageSettings) -> Any:
    from joblib import Parallel, delayed

    jobs = [delayed(_decode_or_explain)(*file, settings, False) for file in files]
    before = os.environ.get(SAFE_PATH, "")
    os.environ[SAFE_PATH] = "1"
    try:
        start = {"initializer": _serve, "initargs": (os.getpid(), Path.cwd())}
        return Parallel(_decoders(), max_nbytes=None, idle_worker_timeout=IDLE_SECONDS, **start)(jobs)
    finally:
        os.environ[SAFE_PATH] = before


def _serve(parent: int, folder: Path) -> None:
    """A worker leaves Ctrl-C to its parent, and must not outlive one that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    os.chdir(folder)  # being an argument, another working folder gets new workers
