"""Reading image files with a detector: all that is known of each field."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedsmear.data.decoding import decode_all
from fedsmear.data.images import Decoded
from fedsmear.data.magnification import ScaleSource
from fedsmear.data.records import Record
from fedsmear.fusion.boxes import STAGE
from fedsmear.models.detector.roles import stages_of
from fedsmear.models.detector.saved import SavedDetector
from fedsmear.parasites import NO_STAGE, STAGES


@dataclass(frozen=True)
class FieldReading:
    """One field. Boxes are rows of x1, y1, x2, y2, class and score, in the upright image's own pixels."""

    boxes: np.ndarray  # at every score
    decided: np.ndarray  # those that pass the thresholds, one an object
    stages: tuple[str | None, ...]  # of each decided box
    microns_per_pixel: float | None  # of the image in the file
    scale_source: ScaleSource  # never `estimated` for a detector without `image.cell`
    digest: bytes  # of the file
    size: tuple[int, int]  # the upright image's width and height
    pixels: np.ndarray  # as the network saw them: (height, width, 3), uint8


def read_fields(
    bundle: SavedDetector[Any], records: Sequence[Record], microns_per_pixel: float | None = None
) -> Iterator[FieldReading]:
    """Reads each record's file, in order. `microns_per_pixel` is for the records that state none of their own."""
    microns = [record.microns_per_pixel or microns_per_pixel for record in records]
    images = decode_all([record.path for record in records], bundle.image, True, microns)
    return bundle.each(partial(_read, bundle), images)


def _read(bundle: SavedDetector[Any], image: Decoded) -> FieldReading:
    boxes = bundle.combination.boxes(bundle.find(image.pixels))
    boxes[:, :4] *= np.tile(np.divide(image.size, image.pixels.shape[1::-1]), 2)
    decided = bundle.combination.decided(boxes, bundle.roles)
    numbers = stages_of(decided, bundle.classes, bundle.roles)
    return FieldReading(
        boxes[:, :STAGE],
        decided[:, :STAGE],
        tuple(None if number == NO_STAGE else STAGES[number] for number in numbers),
        image.microns_per_pixel,
        image.scale_source,
        image.digest,
        image.size,
        image.pixels,
    )
