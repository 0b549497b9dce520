"""Which fields a detector cannot be trusted on. It takes a field and its boxes, and nothing from the labs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fedsmear.data.edges import CELL, Edges
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory
from fedsmear.data.magnification import RED_CELL, red_cell_width
from fedsmear.fusion.boxes import CLASS
from fedsmear.models.detector.matching import Found
from fedsmear.models.detector.reading import FieldReading
from fedsmear.models.detector.roles import Roles
from fedsmear.models.detector.saved import SavedDetector

BOX = 1.15 * RED_CELL  # microns across the box of a red cell
USUAL_WIDTH = 64  # of a red cell in the network's pixels, where nothing tells it. Too wide, so as to mark less
WINDOW = 24  # red cells across: the middle of a larger field stands for it
FINEST = 1 / 20  # of a red cell's width. Such a blur, or so wide a pixel, halves the contrast of a ring's chromatin
FEWEST_EDGES = 20  # pixels: the outline of one speck
EXPLAINED, ROUND, PLAINLY_ROUND = 0.2, 0.3, 0.6  # of `Edges.outlining`
STRAIGHT, BY_CHANCE = 0.14, 2.5  # the limit of straightness, to which few edges add the second over their root
SHADED = 1.3  # greyness plus unevenness. A film stays below it, even with an eosin that looks grey
THIN_FILM = 50 * np.pi * CELL  # pixels of edge: the outlines of more round cells than a thick film has


@dataclass(frozen=True)
class FieldMarks:
    """The reasons to doubt what was found in a field."""

    unfamiliar: bool = False
    blurred: bool = False  # out of focus, or with too few pixels a cell


def marks_of(field: FieldReading, bundle: SavedDetector[Any]) -> FieldMarks:
    """The marks of a field that was read from its file."""
    zoom = field.pixels.shape[1] / field.size[0]
    return mark_field(field.pixels, field.decided, zoom, field.microns_per_pixel, bundle.roles, bool(bundle.image.cell))


def count_marks(
    images: ImageSet, inventory: Inventory, found: Sequence[Found], bundle: SavedDetector[Any]
) -> dict[str, int]:
    """How many of some prepared fields have each mark, given each checkpoint's boxes in them."""
    marks, combination = [], bundle.combination
    for pixels, own, row in zip(images.fields(), found, images.rows, strict=True):
        zoom = np.sqrt(pixels[..., 0].size) / inventory.sides[row]
        boxes = combination.decided(combination.boxes(own), bundle.roles)
        boxes[:, :4] /= zoom
        marks.append(mark_field(pixels, boxes, zoom, inventory.microns[row], bundle.roles, bool(bundle.image.cell)))
    return {"unfamiliar": sum(own.unfamiliar for own in marks), "blurred": sum(own.blurred for own in marks)}


def mark_field(
    pixels: np.ndarray,
    boxes: np.ndarray,
    zoom: float,
    microns_per_pixel: float | None,
    roles: Roles,
    seeks_scale: bool = False,
) -> FieldMarks:
    """The marks of a field as the network saw it, which is `zoom` times as wide as in its file.

    `boxes`, the decided ones, and `microns_per_pixel` are in the file's pixels.
    A model that `seeks_scale` resizes fields by their magnification.
    """
    corners = boxes[:, :4] * zoom
    widths = np.sqrt((corners[:, 2:] - corners[:, :2]).prod(axis=1))
    red = widths[np.isin(boxes[:, CLASS], roles.red_cells)]
    known = np.median(red) if len(red) else microns_per_pixel and zoom * BOX / microns_per_pixel
    width = float(known or max(USUAL_WIDTH, widths.max(initial=0)))
    edges, corners = _edges_of_middle(pixels, corners, width)
    if len(edges) < FEWEST_EDGES:
        return FieldMarks(unfamiliar=True)
    finest = FINEST * (1 if roles.parasites else 2)  # whole cells are counted at a lower power
    coarse = (known and zoom > finest * width) or (microns_per_pixel or 0) > finest * RED_CELL
    # A blur within one of the network's own pixels takes nothing from it.
    blurred = bool(edges.blur() * width / CELL > max(finest * width, 1) or coarse)
    return FieldMarks(_is_unfamiliar(pixels, edges, corners, roles, seeks_scale and not microns_per_pixel), blurred)


def _edges_of_middle(pixels: np.ndarray, corners: np.ndarray, width: float) -> tuple[Edges, np.ndarray]:
    """The edges at the scale that `Edges` expects, and on that scale the boxes whose middles lie among them."""
    size = np.array(pixels.shape[1::-1])
    sides = np.minimum(size, np.ceil(WINDOW * width)).astype(int)
    left, top = start = (size - sides) // 2
    middle = Image.fromarray(pixels[top : top + sides[1], left : left + sides[0]])
    across, down = np.ceil(sides * CELL / width).astype(int).tolist()
    corners = (corners - np.tile(start, 2)) * CELL / width
    middles = (corners[:, :2] + corners[:, 2:]) / 2
    inside = ((middles >= 0) & (middles <= (across, down))).all(axis=1)
    return Edges.of(np.asarray(middle.resize((across, down), Image.Resampling.BICUBIC))), corners[inside]


def _is_unfamiliar(pixels: np.ndarray, edges: Edges, corners: np.ndarray, roles: Roles, lacks_scale: bool) -> bool:
    """A thin film's edges are the outlines of its cells. Without those, a field must at least look like a slide."""
    explained, rim = edges.outlining(corners)
    if explained >= EXPLAINED and rim >= PLAINLY_ROUND:
        return False
    if roles.red_cells and (lacks_scale or explained < EXPLAINED or rim < ROUND):
        return True
    thick = roles.parasites and roles.white_cells and not roles.red_cells
    if thick and explained < EXPLAINED and len(edges) > THIN_FILM and red_cell_width(Image.fromarray(pixels)):
        return True
    photograph = edges.has_colour() and edges.greyness() + edges.unevenness() > SHADED
    return (photograph and not roles.red_cells) or edges.straightness() > STRAIGHT + BY_CHANCE / len(edges) ** 0.5
