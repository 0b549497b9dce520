"""The base of every head's model. Its one forward pass, in torch, serves both prediction and the ONNX export."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


class Model:
    """A fitted classifier. A subclass is a dataclass whose fields are all arrays, which is how it is sent and kept."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Probabilities (rows, classes) for inputs (rows, width). To be exported, it must not branch on them."""
        raise NotImplementedError

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        """`forward`, on arrays."""
        return self.forward(tensor(inputs)).double().numpy()

    def check(self, width: int, classes: int) -> None:
        """Raises a ValueError if it is malformed. An override must catch any flaw that fails on only some rows."""
        try_out(self.probabilities, width, classes, "classes")

    @property
    def parameters(self) -> int:
        """How many numbers were learnt."""
        return sum(array.size for array in vars(self).values())

    def importance(self, width: int) -> np.ndarray:
        """How much each input matters, in any unit. All zeros where the model cannot say."""
        return np.zeros(width)

    def never_predicts(self) -> list[int]:
        """The classes of which it learnt nothing."""
        return []


def try_out(forward: Callable[[np.ndarray], np.ndarray], entering: int, leaving: int, what: str) -> None:
    """Raises a ValueError unless `forward` turns made-up rows of one width into rows of the other."""
    with suppress(RuntimeError):  # torch's error for shapes that do not match
        if all(forward(np.ones((rows, entering), np.float32)).shape == (rows, leaving) for rows in (0, 1, 2)):
            return
    raise ValueError(f"it does not fit the {what}")


def tensor(array: np.ndarray, like: Tensor | None = None) -> Tensor:
    """The array as a tensor, in the floating type of `like`. It is copied only where it must be."""
    dtype: DTypeLike = array.dtype if like is None else np.float64 if like.dtype == torch.float64 else np.float32
    return torch.from_numpy(np.require(array, dtype, ("C", "W")))


def exporting() -> bool:
    """Whether this pass is being recorded as a graph."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def precise(rows: Tensor) -> Tensor:
    """The rows in float64, except in an exported graph, since many ONNX runtimes lack it."""
    return rows if exporting() else rows.double()


def shares(votes: Tensor) -> Tensor:
    """Each row divided by its sum."""
    return votes / votes.sum(1, keepdim=True)
