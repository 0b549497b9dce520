"""What is known about an image before it is opened."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fedsmear.numerals import plain_number

Corners = tuple[float, float, float, float]  # left, top, right, bottom
INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))  # what pasting leaves behind


@dataclass(frozen=True, slots=True)
class Marks:
    """An image's boxes, as its label file has them."""

    file: Path | None = None
    names: tuple[str, ...] = ()
    corners: tuple[Corners, ...] = ()
    size: tuple[float, float] | None = None  # of the image, where the file states it
    relative: bool = False  # shares of the image's sides, not pixels
    one_based: bool = False  # the corners are a box's first and last pixels, counted from 1
    difficult: frozenset[int] = frozenset()  # the places of boxes that are neither hits nor misses
    unusable: int = 0  # crowds, points and lines, which are left out


@dataclass(frozen=True, slots=True)
class Record:
    path: Path
    name: str  # the path as the user knows it, relative to the data folder
    label: str  # of a field with boxes, its rarest class, by which splits are stratified
    patient: str | None = None
    site: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    marks: Marks | None = None
    original: str | None = None  # the same for augmented copies of one image
    split: int | None = None  # the user's own: 0, 1 or 2 for training, validation or test

    @property
    def names(self) -> tuple[str, ...]:
        return self.marks.names if self.marks else (self.label,)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold(text: str) -> str:
    """Equal for two spellings that differ only in case, spacing or how accents are encoded."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


@lru_cache(65536)
def value_key(text: str) -> str:
    """Like `fold`, and also equal for a whole number however a spreadsheet left it."""
    return plain_number(fold(text.translate(INVISIBLE)))


def usual_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Maps each spelling to the commonest one of the same value. A number that is spelt in several ways is plain."""
    counts = Counter(texts)
    usual: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        key = value_key(text)
        if fold(usual.setdefault(key, tidy(text))) != fold(text):
            usual[key] = key
    return {text: usual[value_key(text)] for text in counts}
