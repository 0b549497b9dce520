"""An ONNX graph, run by ONNX Runtime on the CPU. It needs no torch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedsmear.errors import brief
from fedsmear.machine import usable_cores
from fedsmear.models.manifest import GRAPHS, reading
from fedsmear.threads import in_threads

FATAL = 4  # ONNX Runtime's level of logging at which it does not also print what it raises
AHEAD = 8  # batches that wait for each thread


class Graph:
    """A graph with one input. Its weights lie within it or in `files`, and it can read no other file."""

    def __init__(self, content: bytes, files: Iterable[Path] = ()) -> None:
        import onnxruntime  # which a lab that only trains never needs

        onnxruntime.disable_telemetry_events()  # on Windows. Elsewhere `stay_offline` has done it
        options, held = onnxruntime.SessionOptions(), {file.name: np.memmap(file, mode="r") for file in files}
        options.intra_op_num_threads, options.log_severity_level = 1, FATAL
        # Nothing lies under this "folder", so a graph that names a file of its own choosing does not load.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        options.add_external_initializers_from_files_in_memory([*held], [*held.values()], [*map(len, held.values())])
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise ValueError(f"ONNX Runtime cannot load it: {brief(error, 200)}") from error
        self._input = self._session.get_inputs()[0].name

    @classmethod
    def load(cls, folder: Path, manifest: Mapping[str, Any], name: str) -> Self:
        """The graph in the file `name` of a bundle whose checksums have been verified."""
        files = [name, *manifest[GRAPHS][name]]
        if strange := [each for each in files if each != Path(each).name or each not in manifest["checksums"]]:
            raise ValueError(f"it has no checksum for {brief(strange[0])}")
        with reading(folder / name) as file:
            return cls(file.read_bytes(), [folder / each for each in files[1:]])

    def __call__(self, batch: np.ndarray) -> list[np.ndarray]:
        """Its outputs, worked out on the calling thread."""
        return list(self._session.run(None, {self._input: batch}))

    def map(self, batches: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Each batch's outputs. A core to each batch is quicker than all cores on one, which wait for each other."""
        return in_threads(self, batches, usable_cores(), AHEAD * usable_cores())
