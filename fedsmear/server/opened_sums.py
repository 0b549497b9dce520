"""The sums that a study on real labs has opened, kept so that a resumed study asks what it asked before.

Each sum decides the next question. If a patient had withdrawn meanwhile, a fresh one would lead to other questions,
and labs would refuse those as more than the approved plan allows.
"""

from pathlib import Path

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.faults import Damaged
from fedsmear.protocol.request import Request
from fedsmear.sealed import read_arrays, write_arrays


class OpenedSum:
    """The place of one request's sum. A round's takes that of the round before, since updates are large."""

    def __init__(self, checkpoint: Path, request: Request, attached: Arrays) -> None:
        self._file = checkpoint / "sums" / f"{request.kind}.{request.content(attached)}"
        self._by_round = hasattr(request, "round")

    def recall(self) -> dict[str, np.ndarray] | None:
        """The sum, if it was kept."""
        try:
            return read_arrays(self._file)[0]
        except (FileNotFoundError, Damaged):  # the labs can be asked again
            return None

    def keep(self, total: Arrays) -> None:
        """Stores the sum."""
        write_arrays(self._file, total)
        for file in self._file.parent.glob(f"{self._file.stem}.*") if self._by_round else ():
            if file != self._file:
                file.unlink()
