"""Decoded pixels on disk, so that each image is decoded once and memory does not grow with the data."""

import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from fedsmear.faults import writing
from fedsmear.stopping import stop_if_cancelled


class PixelCache:
    """Decoded images in a temporary file, addressed by row.

    The file has no name, so no pixel outlives the process, however it ends. All long work reads a batch here every
    moment, so this is where a simulated lab notices that it is cancelled.
    """

    def __init__(self, size: int, folder: Path | None = None) -> None:
        self._shape, self.folder = (size, size, 3), folder
        self._name = f"the decoded images in {folder or tempfile.gettempdir()}"
        with writing(self._name):  # unbuffered, or `close` would meet a full disk a second time
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115 (it lives until `close`)
        self._lock = threading.Lock()
        self._places: list[tuple[int, int, int]] = []  # each image's offset, height and width
        self.close = weakref.finalize(self, self._file.close)

    def append(self, pixels: np.ndarray) -> None:
        """Stores uint8 pixels (height, width, 3) as the next row."""
        with self._lock:
            self._places.append((self._file.seek(0, 2), pixels.shape[0], pixels.shape[1]))
            self._write(pixels)

    def _write(self, pixels: np.ndarray) -> None:
        rest = memoryview(pixels.tobytes())
        with writing(self._name):
            while rest:
                rest = rest[self._file.write(rest) :]

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A uint8 batch (rows, size, size, 3), from a cache whose images are all that square."""
        stop_if_cancelled()
        batch = np.empty((len(rows), *self._shape), dtype=np.uint8)
        with self._lock:
            for image, row in zip(batch, rows, strict=True):
                self._file.seek(int(row) * image.nbytes)
                self._file.readinto(image.data)
        return batch

    def replace(self, row: int, pixels: np.ndarray) -> None:
        """Overwrites a row with pixels of the same shape."""
        with self._lock:
            self._file.seek(self._places[row][0])
            self._write(pixels)

    def size(self, row: int) -> tuple[int, int]:
        """A field's width and height."""
        _, height, width = self._places[row]
        return width, height

    def band(self, row: int, top: int = 0, bottom: int | None = None) -> np.ndarray:
        """Some or all of a field's lines."""
        stop_if_cancelled()
        offset, height, width = self._places[row]
        lines = np.empty((len(range(height)[top:bottom]), width, 3), dtype=np.uint8)
        with self._lock:
            self._file.seek(offset + top * width * 3)
            self._file.readinto(lines.data)
        return lines
