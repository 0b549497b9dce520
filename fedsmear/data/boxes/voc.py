"""Pascal VOC: one XML file an image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lxml import etree

from fedsmear.data.boxes.parsing import Images, class_name, is_set, number, ordered, refuse_other_tools
from fedsmear.data.records import Corners, Marks
from fedsmear.data.tables import check_size
from fedsmear.errors import UserError

SIDES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(files: Sequence[Path], images: Images) -> Iterator[tuple[Path, Marks]]:
    """Yields each annotation file's image, and its boxes."""
    for file in files:
        check_size(file)
        try:
            root = etree.fromstring(file.read_bytes(), etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise UserError(f"{file}, line {error.lineno}: this is not valid XML ({error.msg}).") from error
        for element in root.iter(etree.Element):
            element.tag = etree.QName(element).localname.lower()
        if root.tag == "annotation":
            yield images.find(file.name, file, str(file)), _marks(file, root)
        elif images.has_twin(file):
            refuse_other_tools([file])
            raise UserError(f"{file}, line {root.sourceline}: Pascal VOC begins with <annotation>, not <{root.tag}>.")


def _marks(file: Path, root: Any) -> Marks:
    def where(element: Any) -> str:
        return f"{file}, line {element.sourceline}"

    def value(parent: Any, path: str) -> float:
        element = parent.find(path)
        return number(parent.findtext(path), path.rpartition("/")[2], where(parent if element is None else element))

    def corners(thing: Any) -> Corners:
        left, top, right, bottom = (value(thing, f"bndbox/{side}") for side in SIDES)
        return ordered(left, top, right, bottom, where(thing))

    things = root.findall(".//object")
    stated = (root.findtext("size/width") or "").strip()
    return Marks(
        file,
        tuple(class_name(thing.findtext("name") or thing.findtext("label"), where(thing)) for thing in things),
        tuple(map(corners, things)),
        (value(root, "size/width"), value(root, "size/height")) if stated else None,
        one_based=True,
        difficult=frozenset(place for place, thing in enumerate(things) if is_set(thing.findtext("difficult"))),
    )
