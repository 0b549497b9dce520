"""Named arrays, which is how weights, heads and answers are carried and kept."""

from collections.abc import Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray]
Weights = dict[str, np.ndarray]  # a model's flat "parameters" and "buffers", float32


def under(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """The arrays whose names begin with `prefix`, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """The arrays with `prefix` before each name."""
    return {prefix + name: np.ascontiguousarray(array) for name, array in arrays.items()}


Shapes = dict[str, tuple[int, ...]]


def shapes_of(arrays: Arrays) -> Shapes:
    """Each array's shape."""
    return {name: array.shape for name, array in arrays.items()}
