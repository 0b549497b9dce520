"""Found boxes against labelled ones, as counts that add up over labs. The rules are COCO's, without its cap."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedsmear.detection.combination import USUAL_THRESHOLD, Combination, Source
from fedsmear.detection.roles import Roles
from fedsmear.fusion.boxes import CLASS, SCORE, overlaps
from fedsmear.fusion.histograms import bin_of, defined_mean, lower_edges, ratio

OVERLAPS = np.linspace(0.5, 0.95, 10)
ROWS = 1 + len(OVERLAPS)  # of a histogram: all found boxes, then those that match at each overlap
BINS, FINE_BINS, COARSE_BINS = 512, 4096, 48
REPLICATES = 200
FEWEST_BOXES = 5  # to choose a class's threshold
Found = Mapping[Source, np.ndarray]


def match(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(found, overlaps). From the surest down, each box takes the free labelled one that it overlaps most."""
    ones, others, figures = overlaps(found, truth, OVERLAPS[0])
    order = np.lexsort((-figures, ones, -found[ones, SCORE]))
    hits, taken = [0] * len(found), [0] * len(truth)  # a bit for each overlap
    reached = (1 << np.searchsorted(OVERLAPS, figures, side="right")) - 1
    for one, other, levels in zip(*(part[order].tolist() for part in (ones, others, reached)), strict=True):
        won = levels & ~hits[one] & ~taken[other]
        hits[one], taken[other] = hits[one] | won, taken[other] | won
    return (np.array(hits, dtype=int)[:, None] >> np.arange(len(OVERLAPS))) % 2


def by_class(boxes: np.ndarray, classes: int, weights: np.ndarray | None = None) -> np.ndarray:
    return np.bincount(boxes[:, CLASS].astype(int), weights, minlength=classes)


def add_matches(histogram: np.ndarray, found: np.ndarray, hits: np.ndarray) -> None:
    """To a histogram (classes, ROWS, bins)."""
    cells = (found[:, CLASS].astype(int), bin_of(found[:, SCORE], histogram.shape[-1]))
    np.add.at(histogram.swapaxes(1, 2), cells, np.column_stack([np.ones(len(found), dtype=int), hits]))


def decided_counts(decided: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """(classes, 3): right boxes, all boxes, and how far their number is from the labelled one."""
    calls, right = by_class(decided, classes), by_class(decided, classes, match(decided, truth)[:, 0])
    return np.column_stack([right, calls, np.abs(calls - by_class(truth, classes))])


def curve(histogram: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall and precision (..., classes, overlaps, bins) as the threshold comes down."""
    totals = np.cumsum(histogram[..., ::-1], axis=-1, dtype=np.float64)
    calls, hits = totals[..., :1, :], totals[..., 1:, :]
    return ratio(hits, boxes[..., None, None]), hits / np.maximum(calls, 1)


def average_precision(histogram: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(..., classes, overlaps), at 101 recalls. NaN for a class that has no labelled box."""
    recall, precision = curve(histogram, boxes)
    envelope = np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
    return (np.diff(np.floor(100 * recall + 1e-9), axis=-1, prepend=-1) * envelope).sum(axis=-1) / 101


def mean_precisions(histogram: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """mAP@0.5 and mAP@0.5:0.95, or 0 where nothing is labelled."""
    areas = average_precision(histogram, boxes)
    return np.nan_to_num(defined_mean(areas[..., 0])), np.nan_to_num(defined_mean(areas.mean(axis=-1)))


def best_thresholds(histogram: np.ndarray, boxes: np.ndarray) -> tuple[float, ...]:
    """For each class, the middle of the scores whose F1 is within a standard error of the best."""
    recall, precision = (part[:, 0, ::-1] for part in curve(histogram, boxes))
    f1, edges = np.nan_to_num(ratio(2 * recall * precision, recall + precision)), lower_edges(histogram.shape[-1])

    def middle(own: np.ndarray, count: float) -> float:
        near = np.flatnonzero(own >= own.max() - np.sqrt(own.max() * (1 - own.max()) / count))
        near = near[edges[near] >= min(0.01, edges[near[-1]])]
        return float(edges[near[len(near) // 2]])

    usable = (boxes >= FEWEST_BOXES) & f1.any(axis=1)
    return tuple(middle(f1[label], count) if usable[label] else USUAL_THRESHOLD for label, count in enumerate(boxes))


def tally_shapes(models: int, classes: int) -> dict[str, tuple[int, ...]]:
    return {
        "patients": (),
        "fields": (1 + REPLICATES,),
        "boxes": (1 + REPLICATES, classes),
        "decided": (1 + REPLICATES, models, classes, 3),
        "matches": (1 + REPLICATES, models, classes, ROWS, COARSE_BINS),
        "fine_matches": (models, classes, ROWS, FINE_BINS),
    }


def tally(
    found: Sequence[Found],
    truths: Sequence[np.ndarray],
    patients: np.ndarray,
    models: Sequence[Combination],
    roles: Roles,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Test counts with a Poisson bootstrap over patients, as `report.tally` has for classifiers."""
    classes = len(models[0].thresholds)
    sums = {name: np.zeros(shape, np.int32) for name, shape in tally_shapes(len(models), classes).items()}
    for patient in np.unique(patients):
        own = {name: np.zeros(sums[name].shape[1:], np.int32) for name in ("fields", "boxes", "decided", "matches")}
        for field in np.flatnonzero(patients == patient).tolist():
            own["fields"] += 1
            own["boxes"] += by_class(truths[field], classes)
            for place, model in enumerate(models):
                boxes = model.boxes(found[field])
                hits = match(boxes, truths[field])
                add_matches(own["matches"][place], boxes, hits)
                add_matches(sums["fine_matches"][place], boxes, hits)
                own["decided"][place] += decided_counts(model.decided(boxes, roles), truths[field], classes).astype(int)
        draws = np.append(1, rng.poisson(1, REPLICATES)).astype(np.int32)
        for name, counts in own.items():
            sums[name] += np.multiply.outer(draws, counts)
        sums["patients"] += 1
    return sums
