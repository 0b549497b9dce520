"""Making simulated labs differ: in their images, their labels and their reliability."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import Handler, handler_for
from fedsmear.configs.schema import Settings
from fedsmear.data.images import reinhard
from fedsmear.data.imageset import ImageSet
from fedsmear.errors import UserError
from fedsmear.protocol.request import Request
from fedsmear.protocol.training import Train
from fedsmear.seeds import stream
from fedsmear.splits import TEST, TRAIN

WIDEST_BLUR = 0.04  # of the image's side, at a strength of 1


def check_shift(settings: Settings, labs: int) -> None:
    """Raises if the shift settings or train_at do not fit this many labs."""
    for name, value in settings.shift:
        if isinstance(value, tuple) and len(value) != labs:
            raise UserError(f"shift.{name} lists {len(value)} strengths, but there are {labs} labs.")
    if settings.shift.poisoned >= labs:
        raise UserError(f"shift.poisoned={settings.shift.poisoned} leaves no honest lab.")
    if max(settings.train_at, default=0) > labs:
        raise UserError(f"train_at names lab {max(settings.train_at)}, but there are {labs}.")


def shift_pixels(images: ImageSet, lab_of: np.ndarray, labs: int, settings: Settings) -> None:
    """Changes each lab's stain, focus and magnification, in the cache and for all of its splits."""
    strengths = zip(
        *(settings.shift.strengths(name, labs) for name in ("stain", "focus", "magnification")), strict=True
    )
    for lab, (stain, focus, magnification) in enumerate(strengths):
        # Mixing optical densities changes each dye's hue and depth, which dividing by the mean colour cannot undo.
        mixing = np.eye(3) + 0.3 * stain * stream(settings.seed, "stain", lab).standard_normal((3, 3))
        for row in images.rows[lab_of == lab] if stain or focus or magnification else ():
            pixels = images.cache.band(row)
            if stain:
                densities = -np.log((pixels + 1.0) / 256) @ mixing
                pixels = (256 * np.exp(-densities) - 1).round().clip(0, 255).astype(np.uint8)
            size = len(pixels)
            edge = size * (1 - 1 / (1 + magnification)) / 2
            image = Image.fromarray(pixels).resize((size, size), box=(edge, edge, size - edge, size - edge))
            image = image.filter(ImageFilter.GaussianBlur(WIDEST_BLUR * size * focus))
            if settings.image.colour == "reinhard":  # a real lab would normalise what its own stain gave
                image = reinhard(image, np.zeros((size, size), dtype=bool))
            images.cache.replace(row, np.asarray(image))


def shifted_labels(
    images: ImageSet, lab_of: np.ndarray, splits: np.ndarray, labs: int, classes: int, settings: Settings
) -> np.ndarray:
    """The labels after noise and poisoning.

    Noise spares the test labels. A poisoned lab, counted from the last, moves every training label on by one.
    """
    rng = stream(settings.seed, "label noise")
    odds = np.array(settings.shift.strengths("label_noise", labs))[lab_of]
    noisy = (rng.random(len(images)) < odds) & (splits < TEST)
    poisoned = (lab_of >= labs - settings.shift.poisoned) & (splits == TRAIN)
    return (images.labels + noisy * rng.integers(1, max(classes, 2), len(images)) + poisoned) % classes


def pace_of(settings: Settings, lab: int, labs: int) -> Callable[[int], float]:
    """From a round's number to the share of its steps that the lab takes; 0 where it drops out."""
    absence, slowness = (settings.shift.strength(name, lab, labs) for name in ("dropout", "slow"))
    return lambda number: (1 - slowness) * (stream(settings.seed, "dropout", lab, number).random() >= absence)


def handlers_of(settings: Settings, lab: int, labs: int) -> dict[type[Request], Handler]:
    """What a poisoned lab does in place of an honest round. Any other lab has nothing of its own."""

    def scaled(context: LabContext, request: Train, start: Arrays) -> Arrays:
        answer = dict(handler_for(request, context.plan)(context, request, start))
        # It stays within what the gate can send, as a real attacker would.
        field = request.layout(context.plan)["parameters"]
        most = (2 ** (field.bits - 1) // labs - 256) * 2.0**-field.fraction_bits
        return answer | {"parameters": (answer["parameters"] * settings.shift.poison_scale).clip(-most, most)}

    return {Train: scaled} if lab >= labs - settings.shift.poisoned else {}
