"""The images that an audit works with."""

from dataclasses import dataclass

import numpy as np

from fedsmear.audit.bench import only
from fedsmear.client.lab import Splits
from fedsmear.data.imageset import ImageSet
from fedsmear.seeds import stream
from fedsmear.splits import SPLITS

PIXELS_A_SPLIT = 5000 * 64 * 64
FEWEST_A_SPLIT = 500


@dataclass(frozen=True)
class Population:
    images: ImageSet
    splits: np.ndarray
    labs: np.ndarray
    has_patients: bool

    def sample(self, split: str, size: int, effort: float) -> np.ndarray:
        """The numbers of as many of a split's images as the effort allows, at random."""
        own = np.flatnonzero(self.splits == SPLITS.index(split))
        most = round(effort * max(FEWEST_A_SPLIT, PIXELS_A_SPLIT // size**2))
        return np.sort(stream("audit", split).permutation(own)[: max(most, 1)])

    def dealt(self, **chosen: np.ndarray) -> list[Splits]:
        """Each lab's part of some images, by the split that they are to serve as."""
        return [
            only(**{split: self.images.subset(rows[self.labs[rows] == lab]) for split, rows in chosen.items()})
            for lab in range(self.labs.max() + 1)
        ]
