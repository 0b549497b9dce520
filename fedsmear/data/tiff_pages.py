"""Which page of a TIFF is the image, when the others are its thumbnail or a pyramid."""

from itertools import islice
from pathlib import Path

from PIL import ExifTags, Image, ImageSequence

from fedsmear.errors import UserError

MOST_PAGES = 32  # no pyramid is as high
THUMBNAIL_AREA = 0.3  # of the image's. Up to here a page may have any shape, as a padded preview has
REDUCED = 1  # the bit of NewSubfileType


def seek_main_page(image: Image.Image, path: Path) -> None:
    """Moves to the largest page. A stack, in which another page is an image of its own, is refused."""
    pages = [
        (page.width * page.height, page.tell(), page.size, page.getexif().get(ExifTags.Base.NewSubfileType, 0))
        for page in islice(ImageSequence.Iterator(image), MOST_PAGES + 1)
    ]
    *others, (area, main, (width, height), _) = sorted(pages)
    for own_area, _, (own_width, own_height), kind in others:
        same_shape = abs(own_width * height - own_height * width) <= max(width, height)  # to within a pixel
        preview = own_area < area and (kind & REDUCED or same_shape or own_area <= THUMBNAIL_AREA * area)
        if not preview or len(pages) > MOST_PAGES:
            raise UserError(f"{path} has several pages. Save one image a file.")
    image.seek(main)
