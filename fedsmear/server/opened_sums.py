"""The sums that a study on real labs has opened, kept so that a resumed study asks what it asked before.

Each sum decides the next question. If a patient had withdrawn meanwhile, a fresh one would lead to other questions,
and labs would refuse those as more than the approved plan allows.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedsmear.files import replacing
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Request


class OpenedSum:
    """The place of one request's sum. A round's takes that of the round before, since updates are large."""

    def __init__(self, checkpoint: Path, request: Request, attached: Arrays) -> None:
        self._content = request.content(attached)
        self._file = checkpoint / "sums" / (request.kind if hasattr(request, "round") else self._content)

    def recall(self) -> dict[str, np.ndarray] | None:
        try:
            with safe_open(self._file, "numpy") as file:
                same = (file.metadata() or {}).get("content") == self._content
                return {name: file.get_tensor(name) for name in file.offset_keys()} if same else None
        except (FileNotFoundError, SafetensorError):  # the labs can be asked again
            return None

    def keep(self, total: Arrays) -> None:
        with replacing(self._file) as draft:
            safetensors.numpy.save_file(dict(total), draft, {"content": self._content})
