"""Answers travel as integers, so that a sum is the same in any order and on any runtime."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.errors import Refusal

ANY_LENGTH = -1


class UnfitAnswer(Refusal):
    """An answer that cannot be sent. The text names only the field and the rule, never a value."""


@dataclass(frozen=True)
class Field:
    """One array of an answer: its shape, and the fixed point that it travels in."""

    shape: tuple[int, ...]
    fraction_bits: int = 0
    bits: int = 64

    @property
    def dtype(self) -> np.dtype:
        """The integer type on the wire."""
        return np.dtype(f"<i{self.bits // 8}")

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape may stand here."""
        return len(shape) == len(self.shape) and all(
            wanted in (actual, ANY_LENGTH) for actual, wanted in zip(shape, self.shape, strict=True)
        )


Layout = Mapping[str, Field]


def has_shapes(arrays: Arrays, layout: Layout) -> bool:
    """Whether `arrays` are those of the layout, each in its shape."""
    return arrays.keys() == layout.keys() and all(layout[name].fits(arrays[name].shape) for name in layout)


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
    """An answer as integers. It is refused if `cohort` such answers could overflow their sum."""
    if not has_shapes(values, layout):
        raise UnfitAnswer("its answer does not have the shape that was asked for")
    scaled = {name: _whole_steps(values[name], field) for name, field in layout.items()}
    check_range(scaled, layout, cohort)
    return {name: scaled[name].astype(field.dtype, order="C") for name, field in layout.items()}


def decode(integers: Arrays, layout: Layout) -> dict[str, np.ndarray]:
    """An answer or a sum of answers, as float64."""
    return {name: np.asarray(integers[name] * 2.0**-field.fraction_bits) for name, field in layout.items()}
