"""A lab's images of one split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedsmear.data.cache import PixelCache


@dataclass(frozen=True)
class ImageSet:
    cache: PixelCache
    rows: np.ndarray
    labels: np.ndarray
    patients: np.ndarray  # equal for images that are not independent of each other
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        return self.cache.read(self.rows[indices])

    def batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield self.cache.read(self.rows[start : start + size])

    def subset(self, chosen: np.ndarray) -> "ImageSet":
        columns = {name: values[chosen] for name, values in self.columns.items()}
        return ImageSet(self.cache, self.rows[chosen], self.labels[chosen], self.patients[chosen], columns)
