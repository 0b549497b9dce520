"""From a field of any size to its boxes: tiles, mirror images, decoding and suppression. It needs no torch."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product

import numpy as np

from fedsmear.configs.detect import FIELD_GREY, STRIDE
from fedsmear.fusion.boxes import suppress
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.parasites import NO_STAGE, STAGES

LEAST_SCORE = 0.002  # the tail of the precision-recall curve
TILE = 1024
SEAM = 8  # two tiles may each place a box on the other's side, so both keep what lies this near their border
RIM = 16  # pixels of grey around a field, so that its edge looks as it does in a crop
MIRRORS = ((), (0, 1), (1,), (0,))  # the axes that each view flips
STRIDES = (STRIDE // 4, STRIDE // 2, STRIDE)  # of the maps whose places a network lists, each row by row
SURE_STAGE = 1 / 3  # the least probability of a stage that is given. An untaught head gives each a quarter
Run = Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]  # `Detector.forward` on each image, in torch or a graph


def scan(field: np.ndarray, architecture: DetectorArchitecture, run: Run, strict: bool, quick: bool) -> np.ndarray:
    """Boxes with scores and, if it learns them, stages. An object may appear under several classes.

    If `quick`, the field's mirror images are skipped.
    What is not finite raises FloatingPointError if `strict`. Otherwise, as in a lab's answers, it is left out.
    """
    margin = STRIDE * math.ceil(min(max(architecture.image.size, 128), TILE // 4) / STRIDE)
    rim, whole = RIM if architecture.image.cell else 0, field.shape[1::-1]
    field = np.pad(field, [(rim, rim), (rim, rim), (0, 0)], constant_values=FIELD_GREY) if rim else field
    parts = list(product(*(tiles(side, margin) for side in field.shape[:2])))
    mirrors, found = MIRRORS[: 1 if quick else architecture.views], []
    pixels = (_filled(field[down, across]) for (down, _), (across, _) in parts)
    seen = run(np.ascontiguousarray(np.flip(tile, axes)) for tile in pixels for axes in mirrors)
    for (down, own_down), (across, own_across) in parts:
        shape = [side + -side % STRIDE for side in field[down, across].shape[:2]]
        views = [_turned_back(next(seen), shape, axes) for axes in mirrors]
        with np.errstate(all="ignore"):
            boxes = _decoded(np.mean(views, axis=0), architecture, strict)
        boxes[:, :4] += (across.start, down.start) * 2
        middles, (low, high) = (boxes[:, :2] + boxes[:, 2:4]) / 2, np.transpose([own_across, own_down])
        found.append(boxes[((middles >= low - SEAM) & (middles <= high + SEAM)).all(axis=1)])
    boxes = np.concatenate(found)
    boxes[:, :4] = (boxes[:, :4] - rim).clip(0, whole * 2)
    return suppress(boxes[(boxes[:, 2:4] > boxes[:, :2]).all(axis=1)])


def tiles(length: int, margin: int) -> Iterator[tuple[slice, tuple[int, int]]]:
    """Along one side: what each tile sees, and the part that it answers for."""
    step = length if length <= TILE else TILE - 2 * margin
    for start in range(0, length, step):
        yield slice(max(0, start - margin), start + step + margin), (start, start + step)


def _filled(pixels: np.ndarray) -> np.ndarray:
    """With grey below and on the right, up to whole strides."""
    return np.pad(pixels, [*((0, -side % STRIDE) for side in pixels.shape[:2]), (0, 0)], constant_values=FIELD_GREY)


def _turned_back(rows: np.ndarray, shape: list[int], axes: tuple[int, ...]) -> np.ndarray:
    """The rows (places, values) of a tile's mirror image, as those of the tile."""
    shapes = [(shape[0] // stride, shape[1] // stride) for stride in STRIDES]
    maps = zip(np.split(rows, np.cumsum([*map(math.prod, shapes)])[:-1]), shapes, strict=True)
    rows = np.concatenate([np.flip(own.reshape(*sides, -1), axes).reshape(own.shape) for own, sides in maps])
    for axis in axes:
        rows[:, 1 - axis] = shape[axis] - rows[:, 1 - axis]
    return rows


def _decoded(rows: np.ndarray, architecture: DetectorArchitecture, strict: bool) -> np.ndarray:
    """A tile's boxes, from its rows (places, values)."""
    if strict and not np.isfinite(rows).all():
        raise FloatingPointError
    places, classes = np.nonzero(rows[:, 4 : 4 + architecture.classes] >= LEAST_SCORE)
    middles, halves = rows[places, :2], rows[places, 2:4] / 2
    columns = [middles - halves, middles + halves, classes, rows[places, 4 + classes]]
    if architecture.stages:
        chances = rows[places, -len(STAGES) :]
        columns.append(np.where(chances.max(axis=1) >= SURE_STAGE, chances.argmax(axis=1), NO_STAGE))
    boxes = np.column_stack(columns).astype(float)
    return suppress(boxes[np.isfinite(boxes).all(axis=1)])
