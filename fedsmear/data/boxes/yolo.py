"""YOLO text: one file an image, with the class names in a dataset YAML or a list."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedsmear.data.boxes.parsing import Images, around, class_name, number, ordered
from fedsmear.data.records import Corners, Marks
from fedsmear.data.tables import read_text
from fedsmear.documents import parse_yaml
from fedsmear.errors import UserError, some

NAME_LISTS = ("classes.txt", "obj.names")
YAML_SUFFIXES = (".yaml", ".yml")
FURTHEST = 2  # a share of the image beyond this is surely in pixels


def label_files(files: Sequence[Path], images: Images) -> list[Path]:
    """The text files that are labels: an image's namesakes, and their neighbours in a labels folder."""
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.name.lower() not in NAME_LISTS]
    folders = {file.parent for file in texts if images.has_twin(file) and "labels" in str(file.parent).lower()}
    return [file for file in texts if images.has_twin(file) or file.parent in folders]


def class_names(files: Sequence[Path]) -> dict[int, str]:
    """Each class number's name, from a dataset YAML or else a list.

    Only `names` is read from a YAML. Its paths are not followed, and its `download` is never run.
    """
    found = {file: _from_yaml(file) for file in files if file.suffix.lower() in YAML_SUFFIXES}
    if not any(found.values()):
        lists = [file for file in files if file.name.lower() in NAME_LISTS]
        found = {file: dict(enumerate(read_text(file).strip().splitlines())) for file in lists}
    found = {file: names for file, names in found.items() if names}
    if not found:
        raise UserError("YOLO labels need class names. Add a data.yaml with `names:`, or give it as data.boxes.")
    first, *others = found.values()
    if any(names != first for names in others):
        raise UserError(f"{some(list(found), 3)} list different classes. Name the right one as data.boxes.")
    return first


def _from_yaml(file: Path) -> dict[int, str]:
    tree = parse_yaml(read_text(file), file, as_text=True)  # so that a class may be called `no`
    names = tree.get("names") if isinstance(tree, dict) else None
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {int(number(index, "a class number", str(file))): class_name(name, str(file)) for index, name in pairs}


def read_yolo(files: Sequence[Path], images: Images, names: dict[int, str]) -> Iterator[tuple[Path, Marks]]:
    """Yields each label file's image, and its boxes as shares of the sides."""
    for file in files:
        lines = enumerate(read_text(file).splitlines(), start=1)
        boxes = [_box(line, names, f"{file}, line {row}") for row, line in lines if line.strip()]
        marks = Marks(file, tuple(name for name, _ in boxes), tuple(box for _, box in boxes), relative=True)
        yield images.find(file.name, file, str(file)), marks


def _box(line: str, names: dict[int, str], where: str) -> tuple[str, Corners]:
    if "." not in line and re.search(r"\d,\d", line):
        raise UserError(f"{where} seems to have decimal commas. Write decimal points.")
    words = re.split(r"[\s,;]+", line.strip(" \t,;"))
    if len(words) < 5 or not len(words) % 2:
        raise UserError(f"{where} has {len(words)} values. A box is `class x y width height`.")
    index, *values = (number(word, "a value", where) for word in words)
    if not index.is_integer() or int(index) not in names:
        raise UserError(f"{where}: there is no class {words[0]}. The classes are numbered {some(list(names), 10)}.")
    if max(map(abs, values)) > FURTHEST:
        raise UserError(f"{where} seems to be in pixels. YOLO boxes are shares of the image, from 0 to 1.")
    if len(values) > 4:  # a polygon, as Roboflow writes for an outlined object
        return names[int(index)], around(zip(values[::2], values[1::2], strict=True))
    x, y, width, height = values
    return names[int(index)], ordered(x - width / 2, y - height / 2, x + width / 2, y + height / 2, where)
