"""Places where an object may lie, and what each looks like. It takes one field, and nothing that was trained.

There are three kinds: discs (red cells), specks (platelets and free parasites) and nuclei (white cells).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage
from scipy.special import expit

from fedsmear.discs import RADIUS, roundness
from fedsmear.fusion.boxes import SCORE, surviving
from fedsmear.models.detector.scanning import LEAST_SCORE, tiles

KINDS = 3
CELL = 36  # pixels across a red cell, for which all lengths here are given
DISCS, ANY_DISCS = (CELL * 2 ** (np.arange(*steps) / 6) for steps in ((-2, 5), (-7, 9)))  # with a known scale, without
SPECK, NUCLEI = 14, (56, 80)
LEAST_ROUND, LEAST_SPECK, LEAST_NUCLEUS = 0.4, 0.05, 0.035
FEWEST_DISCS = 6  # however faint, since all is measured against discs
BOX = 1.17  # a labelled box's side over its object's width
APART = 0.3  # the greatest overlap of two proposals of one kind
MARGIN = 96  # pixels that a tile sees beyond its own part
MEASURES = 39
INPUTS = 2 * MEASURES + 1
FARTHEST = 6  # deviations from the usual disc, at which a measure levels off
BIAS_INPUT = 0.3
_STEPS = np.linspace(-1.25, 1.25, 25)
POINTS = np.array([point for point in product(_STEPS, _STEPS) if np.hypot(*point) < 1.27]).T  # in radii
REACH = np.hypot(*POINTS)
CORE, MIDDLE, INSIDE, WHOLE = (reach > REACH for reach in (0.4, 0.6, 0.72, 0.85))
RIM, OUTSIDE = (REACH >= 0.6) & (REACH < 0.9), REACH > 1.1
Measure = tuple[np.ndarray, float]  # for each proposal; and the least deviation that counts as one


@dataclass(frozen=True)
class Proposals:
    """One field's proposals."""

    places: np.ndarray  # (proposals, 3): x, y and the side of a square box
    kinds: np.ndarray
    inputs: np.ndarray  # (proposals, INPUTS), of about unit length
    size: tuple[int, ...]  # the field's width and height

    def boxes(self, scale: np.ndarray | float = 1) -> np.ndarray:
        """Corners (proposals, 4) within the field, of boxes that are `scale` times their size."""
        return _corners(self.places[:, :2], self.places[:, 2] * scale).clip(0, self.size * 2)

    def features(self) -> np.ndarray:
        """(proposals, KINDS * INPUTS): each kind's inputs in columns of its own, so that it has its own weights."""
        apart = np.eye(KINDS, dtype=np.float32)[self.kinds, :, None] * self.inputs[:, None]
        return apart.reshape(len(self.kinds), KINDS * INPUTS)

    def scored(
        self, logits: np.ndarray, calibration: np.ndarray, strict: bool, least: float = LEAST_SCORE
    ) -> np.ndarray:
        """The boxes (boxes, 6) that score at least `least`, by a `ProposalHead`'s logits and calibration."""
        logits, found = logits.astype(float), []
        if strict and not np.isfinite(logits).all():
            raise FloatingPointError
        with np.errstate(all="ignore"):
            for label, (shift, scale) in enumerate(zip(calibration[0].tolist(), scales_of(calibration), strict=True)):
                scores = expit(logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1) + shift)
                rows = np.column_stack([self.boxes(scale), np.full(len(scores), label), scores])
                rows = rows[(scores >= least) & np.isfinite(rows).all(axis=1)]
                found.append(surviving(rows, rows[:, SCORE], APART))  # proposals of two kinds may be one object
        return np.concatenate(found)


def scales_of(calibration: np.ndarray) -> np.ndarray:
    """For each class, the side of its boxes over that of their proposals."""
    return np.asarray(np.exp(calibration[1].astype(float).clip(-3, 3)))


def propose(field: np.ndarray, cell: float | None) -> Proposals:
    """The proposals in a field (height, width, 3) whose red cells are `cell` pixels across, if that is known."""
    parts = [np.empty((0, 4 + INPUTS))]
    for (down, own_down), (across, own_across) in product(*(tiles(side, MARGIN) for side in field.shape[:2])):
        rows = _in_tile(field[down, across], cell)
        rows[:, :2] += across.start, down.start
        low, high = np.transpose([own_across, own_down])
        parts.append(rows[((rows[:, :2] >= low) & (rows[:, :2] < high)).all(axis=1)])
    rows = np.concatenate(parts)
    return Proposals(rows[:, :3], rows[:, 3].astype(int), rows[:, 4:].astype(np.float32), field.shape[1::-1])


def _in_tile(pixels: np.ndarray, cell: float | None) -> np.ndarray:
    """Rows of x, y, side, kind and inputs."""
    zoom, (red, green, _) = (cell or CELL) / CELL, pixels.transpose(2, 0, 1)
    discs = _peaks(green, zoom * DISCS if cell else ANY_DISCS, roundness, LEAST_ROUND / 4)
    if not len(discs):
        return np.empty((0, 4 + INPUTS))
    discs[:, 3] *= np.sqrt(discs[:, 2] / (zoom * CELL))  # else the grain inside a cell would outdo its rim
    discs = _strongest(discs)
    discs = discs[: max(FEWEST_DISCS, np.count_nonzero(discs[:, 3] > LEAST_ROUND))]
    specks = _peaks(green, [zoom * SPECK], lambda levels: _curvatures(_density(levels), 3)[0], LEAST_SPECK)
    nuclei = _peaks(red, zoom * np.array(NUCLEI), lambda levels: _curvatures(_density(levels), 4)[0], LEAST_NUCLEUS)
    each = [discs, _strongest(specks), _strongest(nuclei)]
    found, kinds = np.concatenate(each), np.arange(KINDS).repeat([len(own) for own in each])
    rounder = slice((len(discs) + 1) // 2)  # most of these are healthy red cells
    typical = np.array([np.median(discs[rounder, 2]), zoom * SPECK, zoom * np.mean(NUCLEI)])
    sides = BOX * np.sqrt(found[:, 2] * typical[kinds])  # one width is rough, so it is drawn towards its kind's
    return np.column_stack([found[:, :2], sides, kinds, _inputs([*_measures(pixels, found, zoom)], rounder)])


def _peaks(
    channel: np.ndarray, widths: Sequence[float] | np.ndarray, respond: Callable[[np.ndarray], np.ndarray], least: float
) -> np.ndarray:
    """Rows of x, y, width and response: the peaks above `least`, with each width brought to that of the filters."""
    levels, found = np.ascontiguousarray(channel.T, np.float32), []
    for width in widths:
        shape = np.maximum(np.rint(np.multiply(channel.shape, 2 * RADIUS / width)), 2).astype(int)
        response = respond(_resized(_resized(levels, shape[1]).T, shape[0]))
        places = np.argwhere((response > least) & (response == ndimage.maximum_filter(response, 5)))
        middles = ((places + 0.5) * channel.shape / shape)[:, ::-1]
        found.append(np.column_stack([middles, np.full(len(places), width), response[tuple(places.T)]]))
    return np.concatenate(found)


def _resized(levels: np.ndarray, length: int) -> np.ndarray:
    """An image brought to `length` rows, bilinearly and without aliasing. Only `data` may import Pillow."""
    step = np.float32(len(levels)) / np.float32(length)
    middles, reach = step * (np.arange(length, dtype=np.float32)[:, None] + 0.5), max(step, np.float32(1))
    rows = (middles - reach + 0.5).clip(0).astype(int) + np.arange(int(2 * reach) + 1)
    weights = (1 - np.abs(rows.astype(np.float32) - middles + 0.5) / reach).clip(0) * (rows < len(levels))
    near = np.ascontiguousarray(levels).take(rows, axis=0, mode="clip")
    return np.asarray(np.einsum("rn,rnc->rc", weights / weights.sum(axis=1, keepdims=True), near))


def _strongest(peaks: np.ndarray) -> np.ndarray:
    """One peak an object, the strongest first."""
    return surviving(np.hstack([_corners(peaks[:, :2], peaks[:, 2]), peaks]), peaks[:, 3], APART)[:, 4:]


def _corners(middles: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.hstack([middles - sides[:, None] / 2, middles + sides[:, None] / 2])


def _density(levels: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(levels + np.float32(8)))


def _curvatures(density: np.ndarray, blur: float) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian's eigenvalues, negated. The lower is high on a dark dot alone, and the higher on a dark line too."""
    own = np.pad(ndimage.gaussian_filter(density, blur, truncate=3), 1, "edge")
    across = 2 * own[1:-1, 1:-1] - own[1:-1, 2:] - own[1:-1, :-2]
    down = 2 * own[1:-1, 1:-1] - own[2:, 1:-1] - own[:-2, 1:-1]
    twist = (own[2:, 2:] + own[:-2, :-2] - own[2:, :-2] - own[:-2, 2:]) / 2
    gap = np.sqrt((across - down) ** 2 + twist**2)
    return (across + down - gap) * blur**2 / 2, (across + down + gap) * blur**2 / 2


def _measures(pixels: np.ndarray, found: np.ndarray, zoom: float) -> Iterator[Measure]:
    """Each proposal's shape, its stains, and its dots and lines at the size of a ring's chromatin and cytoplasm."""
    x, y = np.floor(found[:, :2].T[..., None] + POINTS[:, None] * found[:, 2:3] / 2).astype(int)
    at = np.ravel_multi_index((y, x), pixels.shape[:2], mode="clip")
    yield found[:, 3], 0.05
    yield np.log(found[:, 2]), 0.06
    yield (at != y * pixels.shape[1] + x).mean(axis=1), 0.08  # what the field's edge cuts off
    red, green, blue = _density(np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32))
    varying = green - green.mean()
    # Haemoglobin makes most of a field's contrast. What it leaves unexplained in red and blue is another dye.
    dyes = [own - green * (varying * own).sum() / (np.square(varying).sum() + 1e-3) for own in (red, blue)]
    for stain, least in zip([green, *dyes], (0.03, 0.008, 0.008), strict=True):
        own = ndimage.gaussian_filter(stain, zoom, truncate=3).ravel()[at]
        inside = own[:, INSIDE] - np.median(own[:, INSIDE], axis=1, keepdims=True)
        zones = (CORE, RIM, OUTSIDE) if stain is green else (CORE, RIM)
        yield from ((own[:, zone].mean(axis=1), least) for zone in zones)
        yield from (_logarithm(values, 0.003) for values in (inside.std(axis=1), own[:, RIM].std(axis=1)))
        yield from (_logarithm(values.max(axis=1), 0.01) for values in (inside, -inside))
    for stain, blur in ((green, 1), (green, 2), (red, 1.2)):
        dots, lines = (own.ravel()[at] for own in _curvatures(stain, zoom * blur))
        yield from (_logarithm(own.max(axis=1), 0.003) for own in (dots[:, WHOLE], dots[:, MIDDLE], lines[:, MIDDLE]))
        yield _logarithm((lines - dots)[:, MIDDLE].mean(axis=1), 0.001)
        yield _logarithm(dots[:, INSIDE].clip(0).mean(axis=1), 0.0003)
        if stain is green:
            yield _logarithm(-dots[:, INSIDE].min(axis=1), 0.003)  # a vacuole


def _logarithm(values: np.ndarray, grain: float) -> Measure:
    return np.log(values.clip(0) + grain), 0.15


def _inputs(measures: Sequence[Measure], usual: slice) -> np.ndarray:
    """Which way and how far each measure lies from the field's `usual` proposals, in their robust deviations.

    So stain, focus and camera drop out, and no mean or scale has to be learnt from patients.
    """
    values, least = np.column_stack([own for own, _ in measures]), np.array([own for _, own in measures])
    values -= np.median(values[usual], axis=0)
    spread = np.hypot(1.48 * np.median(np.abs(values[usual]), axis=0), least)
    scores = FARTHEST * np.tanh(values / spread / FARTHEST)
    both = np.hstack([scores, np.abs(scores) - 0.8]) / np.sqrt(2 * MEASURES)
    return np.column_stack([both, np.full(len(both), BIAS_INPUT)])
