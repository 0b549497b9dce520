"""A lab's images of one split."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from fedsmear.data.cache import PixelCache
from fedsmear.data.inventory import Inventory

PIXELS_A_BATCH = 64 * 64 * 64


@dataclass(frozen=True)
class ImageSet:
    cache: PixelCache
    rows: np.ndarray
    labels: np.ndarray
    patients: np.ndarray  # equal for images that are not independent of each other
    owners: np.ndarray  # the name in the ledger: a patient's id or, where there is none, the file's digest
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    boxes: Sequence[np.ndarray] = ()  # of each field: rows of four corners and a class, or -1 - class if difficult
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, str))  # of the files; none for made-up images
    sides: np.ndarray = field(default_factory=lambda: np.empty(0))  # in the files, in pixels; likewise
    stages: Sequence[np.ndarray] = ()  # of each field's boxes, as places in STAGES or NO_STAGE; likewise
    batch_scale: int = 1  # of the device that `map` feeds

    @classmethod
    def of(cls, inventory: Inventory, cache: PixelCache, classes: Sequence[str]) -> "ImageSet":
        """All of an inventory, whose pixels were appended to `cache`."""
        records = inventory.records
        columns = {name: np.array([record.columns[name] for record in records]) for name in records[0].columns}
        labels = inventory.labels(classes)
        boxes = [each.boxes(classes) for each in inventory.placed]
        rows, digests = np.arange(len(records)), np.array([digest.hex() for digest in inventory.digests])
        return cls(
            cache,
            rows,
            labels,
            inventory.groups,
            inventory.owners(),
            columns,
            boxes,
            digests,
            np.array(inventory.sides),
            [each.stages for each in inventory.placed],
        )

    def __len__(self) -> int:
        return len(self.rows)

    def owners_by_digest(self) -> dict[str, str]:
        return dict(zip(self.digests.tolist(), self.owners.tolist(), strict=False))

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        return self.cache.read(self.rows[indices])

    def map(self, function: Callable[[np.ndarray], np.ndarray], *shape: int) -> np.ndarray:
        """(images, *shape), from a function of uint8 batches (batch, size, size, 3)."""
        if not len(self):
            return np.empty((0, *shape), np.float32)
        return np.concatenate([function(pixels) for pixels in self.batches()])

    def batches(self) -> Iterator[np.ndarray]:
        """The pixels of at least one image, as `map` takes them."""
        step = inference_batch(self.cache.size(self.rows[0])[0], self.batch_scale)
        return (self.cache.read(self.rows[start : start + step]) for start in range(0, len(self), step))

    def fields(self) -> Iterator[np.ndarray]:
        return (self.cache.band(row) for row in self.rows)

    def subset(self, chosen: np.ndarray) -> "ImageSet":
        columns = {name: values[chosen] for name, values in self.columns.items()}
        parts = (self.rows, self.labels, self.patients, self.owners)
        rows, labels, patients, owners = (part[chosen] for part in parts)
        places = np.arange(len(self))[chosen]
        boxes, stages = ([part[index] for index in places] if part else () for part in (self.boxes, self.stages))
        digests, sides = (part[chosen] if len(part) else part for part in (self.digests, self.sides))
        return ImageSet(
            self.cache, rows, labels, patients, owners, columns, boxes, digests, sides, stages, self.batch_scale
        )


def inference_batch(size: int, scale: int = 1) -> int:
    """How many images of this side go through a network at once, on a device that takes `scale` of a CPU's batches."""
    return max(4, scale * PIXELS_A_BATCH // size**2)


def in_batches(images: Iterable[np.ndarray], size: int, scale: int = 1) -> Iterator[np.ndarray]:
    """Images of this side, stacked `inference_batch` at a time."""
    rest, step = iter(images), inference_batch(size, scale)
    return map(np.stack, iter(lambda: list(islice(rest, step)), []))
