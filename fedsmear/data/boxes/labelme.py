"""LabelMe: one JSON file an image. Each shape that has an extent gives the box around it."""

import math
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from fedsmear.data.boxes.json_sets import Entry
from fedsmear.data.boxes.parsing import Images, around, class_name, is_set, number
from fedsmear.data.records import Corners, Marks
from fedsmear.errors import UserError
from fedsmear.spelling import fold

WITHOUT_EXTENT = ("point", "points", "line", "linestrip")
Point = tuple[float, float]


def is_labelme(tree: Any) -> bool:
    return isinstance(tree, Entry) and "shapes" in tree and bool({"imagePath", "imageWidth", "version"} & tree.keys())


def read_labelme(file: Path, tree: Entry, images: Images) -> tuple[Path, Marks]:
    shapes = tree.entries("shapes")
    usable = [shape for shape in shapes if shape.get("shape_type") not in WITHOUT_EXTENT]
    things = defaultdict[tuple[str, str], list[Entry]](list)
    for place, shape in enumerate(usable):
        # Polygons of one label and group are the visible pieces of one object.
        grouped = _kind(shape) == "polygon" and shape.get("group_id") is not None
        key = f"group {shape['group_id']}" if grouped else str(place)
        things[class_name(shape.get("label"), shape.where), key].append(shape)
    width, height = (number(tree.get(side) or 0, side, tree.where) for side in ("imageWidth", "imageHeight"))
    marks = Marks(
        file,
        tuple(name for name, _ in things),
        tuple(map(_corners, things.values())),
        (width, height),
        unusable=len(shapes) - len(usable),
        difficult=frozenset(place for place, pieces in enumerate(things.values()) if any(map(_is_difficult, pieces))),
    )
    return images.find(_image_name(file, tree, images), file, str(file)), marks


def _image_name(file: Path, tree: Entry, images: Images) -> str:
    """`imagePath` goes stale when a pair of files is renamed, so a namesake of the label file comes first."""
    written = str(tree.get("imagePath") or file.name)
    stale = fold(PureWindowsPath(written).stem) != fold(file.stem) and images.has_twin(file)
    return file.name if stale else written


def _kind(shape: Entry) -> Any:
    return shape.get("shape_type") or "polygon"  # the first versions drew nothing else


def _is_difficult(shape: Entry) -> bool:
    flags = shape.get("flags")
    return is_set(shape.get("difficult")) or (isinstance(flags, dict) and is_set(flags.get("difficult")))


def _corners(pieces: list[Entry]) -> Corners:
    return around([point for shape in pieces for point in _extremes(shape)])


def _extremes(shape: Entry) -> list[Point]:
    written = shape.get("points")
    if not isinstance(written, list) or not written or any(not isinstance(xy, list) or len(xy) != 2 for xy in written):
        raise UserError(f"{shape.where}: `points` must be a list of [x, y].")
    points = [(number(x, "a point's x", shape.where), number(y, "a point's y", shape.where)) for x, y in written]
    if _kind(shape) != "circle":
        return points
    (x, y), radius = points[0], math.dist(points[0], points[-1])  # its centre, then a point on its rim
    return [(x - radius, y - radius), (x + radius, y + radius)]
