"""Dark discs in an image, by a circular Hough transform of the gradient's direction."""

from functools import lru_cache

import numpy as np
import scipy

RADIUS = 7  # pixels, to which discs of each size are brought
FLAT = 0.6  # how much a slope inside counts against a disc. A smudge has one, and a cell has an edge


def roundness(levels: np.ndarray) -> np.ndarray:
    """At each pixel (height, width), about 1 in the middle of a clean dark disc of RADIUS, and -1 in a bright one."""
    slopes = np.array(np.gradient(levels))
    squares = (slopes**2).sum(axis=0)
    slopes /= np.sqrt(squares + 0.3 * squares.mean() + 0.25)  # all real edges count alike, and grain hardly at all
    padded = tuple(scipy.fft.next_fast_len(side + 2 * RADIUS, real=True) for side in levels.shape)
    response = scipy.fft.irfft2((scipy.fft.rfft2(slopes, padded) * _disc_filter(padded)).sum(axis=0), padded)
    return np.asarray(response[: levels.shape[0], : levels.shape[1]])


@lru_cache(64)
def _disc_filter(shape: tuple[int, ...]) -> np.ndarray:
    """The spectra, down and across, of a filter for slopes that point outwards on a circle and not inside it."""
    offsets = np.array(np.meshgrid(*(scipy.fft.fftfreq(side, 1 / side) for side in shape), indexing="ij"))
    distance = np.hypot(*offsets)
    rim, inside = (np.exp(-2 * (distance - radius).clip(-4, 4) ** 2) for radius in (RADIUS, RADIUS / 2))
    weights = rim / rim.sum() - FLAT * inside / inside.sum()
    return np.asarray(scipy.fft.rfft2((-offsets / np.maximum(distance, 1) * weights).astype(np.float32)))
