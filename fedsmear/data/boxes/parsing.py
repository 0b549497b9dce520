"""What the readers share: checked values, finding a label's image, and recognising formats that are not read."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from fedsmear.data.image_files import IMAGE_SUFFIXES
from fedsmear.data.records import Corners
from fedsmear.errors import UserError, some
from fedsmear.spelling import fold

SNIFFED_BYTES = 2**16
SNIFFED_SUFFIXES = (".xml", ".json", ".csv", ".tsv")
EXPORTS = {"CVAT": 'choose Export dataset and the format "COCO 1.0"', "Label Studio": 'choose Export and "COCO"'}
SIGNS = (
    ("CVAT", rb"(?s)<annotations[\s>].*<(version|meta|image|track)[\s>]"),
    ("CVAT", rb'(?s)"tags"\s*:\s*\[.*"shapes"\s*:\s*\['),  # a backup
    ("CVAT", rb'(?s)"categories"\s*:\s*\{.*"items"\s*:\s*\['),  # Datumaro
    ("Label Studio", rb'"(from_name|(rectangle|polygon|ellipse)labels)"|\blead_time\b'),
    ("Label Studio", rb'(?s)\A(?=.*"data"\s*:\s*\{).*"(annotations|completions)"\s*:\s*\['),
)


def number(value: object, what: str, where: str) -> float:
    """A finite number, or an error that names `what` and `where`."""
    try:
        found = float(str(value))
    except ValueError:
        found = math.nan
    if not math.isfinite(found):
        raise UserError(f"{where}: {what} is {'missing' if value is None else f'{value!r:.40}, not a number'}.")
    return found


def class_name(value: object, where: str) -> str:
    """A box's class as text, or an error if it has none."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise UserError(f"{where}: a box has no class name.")
    return str(value)


def ordered(left: float, top: float, right: float, bottom: float, where: str) -> Corners:
    """The corners, or an error if the box has a negative side."""
    if right < left or bottom < top:
        raise UserError(f"{where}: a box has a negative width or height.")
    return left, top, right, bottom


def around(points: Iterable[tuple[float, float]]) -> Corners:
    """The smallest box that holds the points."""
    across, down = zip(*points, strict=True)
    return min(across), min(down), max(across), max(down)


def is_set(flag: object) -> bool:
    """Whether a flag says yes, however the tool spelt it."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


class Images:
    """The images of a data set, indexed by name, so that a label file can find its own."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._by_stem = defaultdict(list)
        for path in paths:
            self._by_stem[fold(path.stem)].append(path)
        folders = {path.parts[:-1] for path in paths}
        self._most_shared = cache(lambda names: max(len(names.intersection(folder)) for folder in folders))

    def has_twin(self, label_file: Path) -> bool:
        """Whether some image has the label file's stem."""
        return fold(label_file.stem) in self._by_stem

    def find(self, name: str, label_file: Path, where: str) -> Path:
        """The image called `name`; of several, the one that shares most folder names with the label file."""
        written = PurePosixPath(name.replace("\\", "/"))
        has_suffix = written.suffix.lower() in IMAGE_SUFFIXES or written.name == label_file.name
        folders = frozenset([*label_file.parts[:-1], *written.parts[:-1]])
        likeness = {
            path: (len(folders.intersection(path.parts[:-1])), fold(path.name) == fold(written.name))
            for path in self._by_stem.get(fold(written.stem if has_suffix else written.name), ())
        }
        # A namesake in a less likely folder is another image, perhaps another patient's.
        if not likeness or max(likeness.values())[0] < self._most_shared(folders):
            raise UserError(f"{where}: no image goes with {written.name}. Add the image, or remove its labels.")
        best = [path for path in likeness if likeness[path] == max(likeness.values())]
        if len(best) > 1:
            raise UserError(f"{where} could be about {some(best, 2)}. Give those images different names.")
        return best[0]


def refuse_other_tools(files: Iterable[Path]) -> None:
    """Raises if a file is in CVAT's or Label Studio's own format, and names the export that is read."""
    for file in (file for file in files if file.suffix.lower() in SNIFFED_SUFFIXES):
        with file.open("rb") as stream:
            head = stream.read(SNIFFED_BYTES)
        for tool, sign in SIGNS:
            if re.search(sign, head):
                raise UserError(
                    f"{file} is in {tool}'s own format, which is not read. In {tool}, {EXPORTS[tool]}, "
                    "and put that in its place."
                )
