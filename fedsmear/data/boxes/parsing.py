"""What the readers share: numbers that name their place when they are wrong, and finding a label's image."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from fedsmear.data.images import IMAGE_SUFFIXES
from fedsmear.data.records import Corners
from fedsmear.errors import UserError, some
from fedsmear.spelling import fold


def number(value: object, what: str, where: str) -> float:
    try:
        found = float(str(value))
    except ValueError:
        found = math.nan
    if not math.isfinite(found):
        raise UserError(f"{where}: {what} is {'missing' if value is None else f'{value!r:.40}, not a number'}.")
    return found


def class_name(value: object, where: str) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise UserError(f"{where}: a box has no class name.")
    return str(value)


def ordered(left: float, top: float, right: float, bottom: float, where: str) -> Corners:
    if right < left or bottom < top:
        raise UserError(f"{where}: a box has a negative width or height.")
    return left, top, right, bottom


def around(points: Iterable[tuple[float, float]]) -> Corners:
    across, down = zip(*points, strict=True)
    return min(across), min(down), max(across), max(down)


def is_set(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


class Images:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._by_stem = defaultdict(list)
        for path in paths:
            self._by_stem[fold(path.stem)].append(path)
        folders = {path.parts[:-1] for path in paths}
        self._most_shared = cache(lambda names: max(len(names.intersection(folder)) for folder in folders))

    def has_twin(self, label_file: Path) -> bool:
        return fold(label_file.stem) in self._by_stem

    def find(self, name: str, label_file: Path, where: str) -> Path:
        """Of several images with that name, the one that shares most folder names with the label file."""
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
