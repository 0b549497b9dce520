"""A page for each patient, on which a microscopist checks the result against the most suspicious cells."""

import base64
import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from fedsmear.data.image_files import open_upright
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.progress import progress_bar
from fedsmear.report.page import TEMPLATES
from fedsmear.slide.patients import Patient, Suspect
from fedsmear.threads import in_threads

INDEX = "index.html"
CELL_SIDE, FIELD_SIDE = 256, 160  # pixels, at most
SURROUNDINGS = 1.6  # the side of a cell's picture, in sides of its box
WRITERS = 2  # one draws a page while the other waits for the disk
RESERVED = re.compile(r"(?i)index|con|prn|aux|nul|(com|lpt)\d")
URGENCY = {"positive": 0, "undecided": 1, "negative": 2}


def render_page(patient: Patient, names: Mapping[Path, str] | None = None) -> str:
    """One patient's page, as HTML that needs no other file and has no script. `names` are shown for images' paths."""
    cells: dict[Suspect, dict[str, object]] = {}
    for path in dict.fromkeys(cell.path for cell in patient.suspects):
        with suppress(UserError):  # the page then says that the image is gone
            cells |= _pictures(open_upright(path), [cell for cell in patient.suspects if cell.path == path])
    counted = patient.method.film.as_counted(patient.count, patient.white_cells)
    row = patient.columns()
    return _render("patient.html", patient=patient, row=row, counted=counted, pictures=cells, names=names or {})


def write_pages(folder: Path, patients: Sequence[Patient]) -> None:
    """Writes each patient's page into `folder`, and last their index."""
    pages = list(zip(page_names([patient.name for patient in patients]), patients, strict=True))
    with progress_bar("Writing", len(pages), "pages") as bar:
        for _ in in_threads(lambda page: _write(folder / page[0], render_page(page[1])), pages, WRITERS, 2 * WRITERS):
            bar.update()
    pages.sort(key=lambda page: URGENCY[page[1].verdict.result])
    rows = [(name, patient.name, patient.columns()) for name, patient in pages]
    _write(folder / INDEX, _render("patients.html", rows=rows, method=patients[0].method))


def page_names(ids: Sequence[str]) -> list[str]:
    """A file name for each id, which is safe on any disk and differs from the others in more than case."""
    uses = Counter(own.lower() for own in ids)

    def name(own: str) -> str:
        plain = re.sub("[^A-Za-z0-9_-]+", "_", own).strip("_-")[:60]
        if own and plain == own and uses[own.lower()] == 1 and not RESERVED.fullmatch(own):
            return f"{own}.html"
        return f"{plain or 'patient'}~{hashlib.sha256(own.encode(errors='surrogatepass')).hexdigest()[:12]}.html"

    return list(map(name, ids))


def is_page(file: Path) -> bool:
    """Whether `write_pages` wrote this file, under this name. A copy that a user has kept is the user's."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as content:
                content.seek(-len(mark := _mark(file)), os.SEEK_END)
                return content.read() == mark
    return False


def _mark(file: Path) -> bytes:
    return f"\n<!-- fedsmear predict wrote {file.name} -->\n".encode(errors="replace")


def _write(file: Path, page: str) -> None:
    write_atomically(file, page.encode(errors="replace") + _mark(file))


def _render(template: str, **values: object) -> str:
    made = datetime.now().astimezone().date()
    return TEMPLATES.get_template(template).render(values, made=made, figure=_figure)


def _figure(value: float) -> str:
    """Three significant digits, or all of a whole number's."""
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")


def _pictures(image: Image.Image, cells: Sequence[Suspect]) -> dict[Suspect, dict[str, object]]:
    """Each cell's picture. One in a field also gets the field's, and its place there in percent."""
    pictures: dict[Suspect, dict[str, object]] = {}
    whole = cache(lambda side: _embedded(image, side))
    for cell in cells:
        if cell.box is None:
            pictures[cell] = {"cell": whole(CELL_SIDE), "field": None}
            continue
        start, end = np.reshape(cell.box, (2, 2))
        centre, reach = (start + end) / 2, max(4, SURROUNDINGS * (end - start).max() / 2)
        left, top, right, bottom = np.concatenate([centre - reach, centre + reach]).round().astype(int).tolist()
        pictures[cell] = {
            "cell": _embedded(image.crop((left, top, right, bottom)), CELL_SIDE),
            "field": whole(FIELD_SIDE),
            "box": (50 * (end - start) / reach).round(1).tolist(),
            "place": (100 * centre / image.size).round(1).tolist(),
            "centre": centre.round().astype(int).tolist(),
        }
    return pictures


def _embedded(image: Image.Image, side: int) -> str:
    if (scale := side / max(image.size)) < 1:
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), reducing_gap=2)
    # Without subsampling, since a ring's chromatin dot is a few pixels of colour.
    image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
