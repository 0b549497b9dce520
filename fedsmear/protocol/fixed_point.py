"""Answers travel as integers, so that a sum is the same in any order and on any runtime."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.errors import Refusal

ANY_LENGTH = -1


class UnfitAnswer(Refusal):
    """The text names only the field and the rule, never a value."""


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]
    fraction_bits: int = 0
    bits: int = 64

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<i{self.bits // 8}")

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (actual, ANY_LENGTH) for actual, wanted in zip(shape, self.shape, strict=True)
        )


Layout = Mapping[str, Field]


def check_shapes(arrays: Arrays, layout: Layout) -> None:
    if arrays.keys() != layout.keys() or not all(layout[name].fits(arrays[name].shape) for name in layout):
        raise UnfitAnswer("its answer does not have the shape that was asked for")


def check_range(integers: Arrays, layout: Layout, cohort: int) -> None:
    """Refuses, and never clips, a value with which the sum over `cohort` labs could overflow."""
    for name, field in layout.items():
        extremes = np.array([integers[name].min(initial=0), integers[name].max(initial=0)], dtype=np.float64)
        if not np.abs(extremes).max() < 2 ** (field.bits - 1) // cohort:  # one text, or the step between two would tell
            raise UnfitAnswer(f"its {name} are not finite, or too large to be summed")


def _whole_steps(values: np.ndarray, field: Field) -> np.ndarray:
    if not field.fraction_bits and values.dtype.kind == "i":
        return np.asarray(values)
    scaled = np.asarray(values * 2.0**field.fraction_bits)
    return np.rint(scaled, out=scaled)


def encode(values: Arrays, layout: Layout, cohort: int) -> dict[str, np.ndarray]:
    check_shapes(values, layout)
    scaled = {name: _whole_steps(values[name], field) for name, field in layout.items()}
    check_range(scaled, layout, cohort)
    return {name: scaled[name].astype(field.dtype, order="C") for name, field in layout.items()}


def decode(integers: Arrays, layout: Layout) -> dict[str, np.ndarray]:
    return {name: np.asarray(integers[name] * 2.0**-field.fraction_bits) for name, field in layout.items()}
