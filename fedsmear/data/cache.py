"""Decoded pixels on disk, so that each image is decoded once and memory does not grow with the data."""

import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np


class PixelCache:
    """The file has no name, so no pixel outlives the process, however it ends."""

    def __init__(self, size: int, folder: Path | None = None) -> None:
        self._shape = (size, size, 3)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives until `close`)
        self._lock = threading.Lock()
        self._places: list[tuple[int, int, int]] = []  # each image's offset, height and width
        self.close = weakref.finalize(self, self._file.close)

    def append(self, pixels: np.ndarray) -> None:
        with self._lock:
            self._places.append((self._file.seek(0, 2), pixels.shape[0], pixels.shape[1]))
            self._file.write(pixels.tobytes())

    def read(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self._shape), dtype=np.uint8)
        with self._lock:
            for image, row in zip(batch, rows, strict=True):
                self._file.seek(int(row) * image.nbytes)
                self._file.readinto(image.data)
        return batch

    def replace(self, row: int, pixels: np.ndarray) -> None:
        with self._lock:
            self._file.seek(self._places[row][0])
            self._file.write(pixels.tobytes())

    def size(self, row: int) -> tuple[int, int]:
        """A field's width and height."""
        _, height, width = self._places[row]
        return width, height

    def band(self, row: int, top: int = 0, bottom: int | None = None) -> np.ndarray:
        """Some or all of a field's lines."""
        offset, height, width = self._places[row]
        lines = np.empty((len(range(height)[top:bottom]), width, 3), dtype=np.uint8)
        with self._lock:
            self._file.seek(offset + top * width * 3)
            self._file.readinto(lines.data)
        return lines
