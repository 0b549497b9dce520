"""Fields with their boxes drawn on."""

from pathlib import Path

from PIL import ImageDraw, ImageFont

from fedsmear.data.image_files import open_upright
from fedsmear.inference.detect import Detections
from fedsmear.models.detector.roles import Roles

COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
PARASITE = "#d50000"


def write_annotated(found: Detections, roles: Roles, folder: Path) -> None:
    """The number in a file's name is its row in the summary of images. Red cells are too many to caption."""
    folder.mkdir(parents=True, exist_ok=True)
    for row, (path, boxes) in enumerate(zip(found.paths, found.boxes, strict=True), start=1):
        image = open_upright(path)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
        for left, top, right, bottom, number, score in sorted(
            boxes.tolist(), key=lambda box: box[4] in roles.parasites
        ):
            label = int(number)
            colour = PARASITE if label in roles.parasites else COLOURS[label % len(COLOURS)]
            pen.rectangle((left, top, right, bottom), outline=colour, width=1 if label in roles.red_cells else 3)
            if label not in roles.red_cells:
                caption = f"{found.classes[label]} {score:.2f}"
                pen.text((left, max(0, top - 17)), caption, colour, font, stroke_width=2, stroke_fill="white")
        image.save(folder / f"{row:05}-{path.stem[:100]}.jpg", quality=90)
