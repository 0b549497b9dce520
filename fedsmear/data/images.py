"""From an image file to the square of pixels that a model sees."""

import hashlib
import struct
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import (
    BmpImagePlugin,
    Image,
    ImageFile,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from scipy import ndimage

from fedsmear.configs.detect import FIELD_GREY
from fedsmear.configs.schema import ImageSettings
from fedsmear.data.bit_depth import is_deep, to_eight_bits
from fedsmear.data.tiff_pages import seek_main_page
from fedsmear.errors import UserError

MAX_PIXELS = 210_000_000  # room for a phone's 200
LARGE_PIXELS = 64_000_000  # above this, images are opened one at a time and shrunk at once
MAX_FIELD_PIXELS = 110_000_000  # after scaling
READERS = (
    PngImagePlugin.PngImageFile,
    JpegImagePlugin.JpegImageFile,  # of a phone's MPO, it reads the first image, which is the photo
    TiffImagePlugin.TiffImageFile,
    BmpImagePlugin.BmpImageFile,
    WebPImagePlugin.WebPImageFile,
)
FORMAT_NAMES = "PNG, JPEG, WebP, BMP or TIFF"
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".tif", ".tiff"}
BACKGROUND_LEVEL = 0.2  # of the image's brightest value
CELL_LEVEL = 0.1  # likewise: a nucleus can be very dark
CROPPED_SHARE = 2 / 3  # of the shorter side
REINHARD_MEAN, REINHARD_SPREAD = (160, 128, 145), (12, 4, 4)  # a pink film
FULL_SIZE = "full_size"  # the key in `Image.info` of a shrunk image's upright width and height

_one_large_image = threading.Lock()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit, which cropping and TIFF also check, is below a phone's photo
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # height x width x 3, uint8
    stain: np.ndarray  # the mean colour of all that is not background
    digest: bytes  # of the file
    size: tuple[int, int] = (0, 0)  # of a field before it was scaled


def decode(path: Path, settings: ImageSettings) -> Decoded:
    image = open_upright(path, settings)
    if settings.crop:
        image = crop_to_cell(image)
    # Finding the background of a whole field at full size would be slow, and no more exact.
    if (factor := min(image.size) // (4 * settings.size)) > 1:
        image = image.reduce(factor)
    pixels = np.asarray(image)
    background = _background(pixels)
    stain = _mean_colour(pixels, background)
    if settings.colour == "relative":
        image.paste(tuple(int(value) for value in stain.round()), mask=Image.fromarray(background))
    if settings.colour == "reinhard":
        image = reinhard(image, background)
    square = image.resize((settings.size, settings.size), Image.Resampling.BILINEAR)
    return Decoded(np.asarray(square), stain, file_digest(path))


def decode_field(path: Path, settings: ImageSettings) -> Decoded:
    """A whole field for the detector. It keeps its shape, and with relative colour its mean becomes grey."""
    image = open_upright(path, settings)
    size = image.info.get(FULL_SIZE, image.size)
    scale = settings.scale or settings.size / max(size)
    width, height = (max(1, round(side * scale)) for side in size)
    if width * height > MAX_FIELD_PIXELS:
        raise UserError(f"{path} would have more than {MAX_FIELD_PIXELS // 10**6} million pixels. Lower image.scale.")
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    sample = np.asarray(scaled.reduce(1 + min(width, height) // 256))
    stain = _mean_colour(sample, _background(sample))
    if settings.colour == "relative":
        levels = np.arange(256) * FIELD_GREY / np.maximum(stain, 1)[:, None]
        scaled = scaled.point(levels.round().clip(0, 255).astype(int).ravel().tolist())
    return Decoded(np.asarray(scaled), stain, file_digest(path), size)


def reinhard(image: Image.Image, background: np.ndarray) -> Image.Image:
    """Reinhard's colour transfer, in YCbCr: every image gets the same mean and spread, and its background that mean."""
    values = np.asarray(image.convert("YCbCr"), dtype=np.float32)
    own = values[~background]
    values = (values - own.mean(axis=0)) / np.maximum(own.std(axis=0), 0.5) * ~background[..., None]
    pixels = (values * REINHARD_SPREAD + REINHARD_MEAN).round().clip(0, 255).astype(np.uint8)
    return Image.frombytes("YCbCr", image.size, pixels.tobytes()).convert("RGB")


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _mean_colour(pixels: np.ndarray, background: np.ndarray) -> np.ndarray:
    foreground = (~background).ravel().astype(np.float32)
    return foreground @ pixels.reshape(-1, 3).astype(np.float32) / foreground.sum()


def crop_to_cell(image: Image.Image) -> Image.Image:
    """A square centred on a cell that lies on black. Any other image is left whole.

    The square does not shrink to fit the cell, because a cell's size is a sign of leukaemia.
    """
    brightness = np.asarray(image.convert("HSV").getchannel("V"))
    regions, count = ndimage.label(brightness > CELL_LEVEL * brightness.max())
    if not count:
        return image
    rows, columns = ndimage.find_objects(regions)[np.bincount(regions.ravel())[1:].argmax()]
    side = max(round(CROPPED_SHARE * min(image.size)), rows.stop - rows.start, columns.stop - columns.start)
    if side >= min(image.size) or (regions > 0).mean() > CROPPED_SHARE**2:
        return image
    left, top = ((span.start + span.stop - side) // 2 for span in (columns, rows))
    return image.crop((left, top, left + side, top + side))


def open_upright(path: Path, settings: ImageSettings | None = None) -> Image.Image:
    """The image as 8-bit RGB, turned as its EXIF tag says. A large one is shrunk as far as `settings` allow."""
    try:
        with path.open("rb") as file:
            image = _identify(file)
            if image.format == "TIFF":
                seek_main_page(image, path)
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"{path} has more than {MAX_PIXELS // 10**6} million pixels. Crop it or scale it down.")
            if image.mode == "F":
                raise UserError(f"{path} has floating-point pixels. Save it with 8 or 16 bits a channel.")
            large = image.width * image.height > LARGE_PIXELS
            with _one_large_image if large else nullcontext():
                return _shrunk(image, file, settings) if large and settings else _upright_rgb(image, file)
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, RuntimeError, TypeError, IndexError, EOFError, struct.error) as error:
        raise UserError(f"{path} cannot be read as an image. Replace or remove it.") from error


def _identify(file: BinaryIO) -> ImageFile.ImageFile:
    """Reads the header alone. `Image.open` would warn of a size that we go on to refuse in our own words."""
    for reader in READERS:
        file.seek(0)
        with suppress(SyntaxError):  # Pillow's way to say that it is of another format
            return reader(file)
    raise ValueError(f"it is not {FORMAT_NAMES}")


def _upright_rgb(opened: ImageFile.ImageFile, file: BinaryIO) -> Image.Image:
    image = to_eight_bits(opened, file) if is_deep(opened) else opened
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _shrunk(opened: ImageFile.ImageFile, file: BinaryIO, settings: ImageSettings) -> Image.Image:
    size = opened.size
    factor = max(1, int(1 / settings.scale) if settings.scale else min(size) // (4 * settings.size))
    # A JPEG is then never in memory at its full size. Other formats ignore this.
    opened.draft(None, (max(1, opened.width // factor), max(1, opened.height // factor)))
    drafted = opened.size
    image = _upright_rgb(opened, file)
    size = size if image.size == drafted else size[::-1]
    if (rest := factor * max(image.size) // max(size)) > 1:
        image = image.reduce(rest)
    image.info[FULL_SIZE] = size
    return image


def _background(pixels: np.ndarray) -> np.ndarray:
    """The black around a cut-out cell or an eyepiece's circle. Dark spots inside may be parasites: they stay."""
    brightness = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    regions, count = ndimage.label(brightness < BACKGROUND_LEVEL * brightness.max())
    at_edge = np.zeros(count + 1, dtype=bool)
    at_edge[np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])] = True
    at_edge[0] = False
    background = at_edge[regions]
    for _ in range(2):  # JPEG smears the black into the cell's rim
        inner = background.copy()
        background[1:] |= inner[:-1]
        background[:-1] |= inner[1:]
        background[:, 1:] |= inner[:, :-1]
        background[:, :-1] |= inner[:, 1:]
    return np.zeros_like(background) if background.all() else background
