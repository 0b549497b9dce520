"""Images with more than 8 bits a channel, brought to 8. Microscope cameras often fill only 10 to 14 of 16 bits."""

import logging
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

Tag = ExifTags.Base
CAMERA_DEPTHS = (10, 12, 14)
FEWEST_LEVELS = 16  # for the step between them to mean anything
SAMPLED_SIDE = 512
PLANAR, WHITE_IS_ZERO = 2, 0  # values of TIFF tags

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it would remark on harmless colour profiles


def is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether an opened, and not yet loaded, file has whole numbers of more than 8 bits."""
    if image.format == "PNG":
        return ";16" in str(image.tile[0].args)
    return image.mode != "F" and max(_tags(image).get(Tag.BitsPerSample, (8,))) > 8


def to_eight_bits(image: ImageFile.ImageFile, file: BinaryIO) -> Image.Image:
    """A deep image in 8 bits, with the orientation that is still to be applied as its EXIF."""
    tags = _tags(image)
    values = _samples(image, file)
    colours = 4 if image.mode == "CMYK" else 3 if values.shape[2] > 2 else 1
    stated = int(np.max(tags.get(Tag.MaxSampleValue, 0))).bit_length()
    stored = max(tags.get(Tag.BitsPerSample, (16,)))
    planes = _top_byte(values[..., :colours], stored if stored in CAMERA_DEPTHS else stated)
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        planes = 255 - planes
    narrow = Image.frombytes({1: "L", 3: "RGB", 4: "CMYK"}[colours], values.shape[1::-1], planes.data)
    if values.shape[2] > colours and image.has_transparency_data:
        narrow.putalpha(Image.fromarray(_top_byte(values[..., colours], 0)))
    narrow.getexif()[Tag.Orientation] = image.getexif().get(Tag.Orientation, 1)
    return narrow


def bits_in_use(values: np.ndarray, stated: int = 0) -> int:
    """The depth of the camera that gave `values`: the stated one if it can be so, or else the least that fits.

    A dim image fits a lesser depth too. It gives itself away if it was widened, since its levels then lie apart.
    """
    needed = max(8, int(values.max()).bit_length())
    if stated in CAMERA_DEPTHS and stated >= needed:
        return stated
    levels = np.unique(values[:: 1 + len(values) // SAMPLED_SIDE, :: 1 + values.shape[1] // SAMPLED_SIDE])
    if len(levels) >= FEWEST_LEVELS:
        spare = round(np.log2(float(np.diff(levels).min())))
        # Few levels were 8 bits once. Many, far apart, are a camera's 10 or 12 at the top of the 16.
        needed = max(needed, 16 if len(levels) > 256 and spare >= 4 else min(16, 8 + spare))
    return needed + needed % 2


def _top_byte(values: np.ndarray, stated: int) -> np.ndarray:
    shift = bits_in_use(values, stated) - 8
    return np.right_shift(values, shift, out=np.empty(values.shape, np.uint8), casting="unsafe")


def _samples(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """(height, width, channels) as stored. Pillow would keep only the high byte of a colour."""
    import imagecodecs  # large, and seldom needed

    file.seek(0)
    if image.format == "PNG":
        return np.atleast_3d(imagecodecs.png_decode(file.read()))
    values = imagecodecs.tiff_decode(file.read(), index=image.tell())
    if values.ndim == 3 and _tags(image).get(Tag.PlanarConfiguration) == PLANAR:
        values = np.moveaxis(values, 0, 2)
    return np.atleast_3d(values.clip(0, out=values))


def _tags(image: Image.Image) -> dict:
    return getattr(image, "tag_v2", {})
