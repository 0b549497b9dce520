"""Naive Bayes, and nearest neighbours over prototypes."""

from collections.abc import Iterator

import numpy as np

from fedsmear.heads.summaries import Gaussians, Prototypes
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.head_requests import MOST_CELLS, CellPatients, CellSums

LEAST_VARIANCE = 1e-5  # the moments' own rounding


def naive_bayes(fitting: Fitting, kind: str, grid: list[float]) -> Iterator[Gaussians]:
    means, variances = fitting.class_moments
    return (Gaussians(fitting.priors, means, np.maximum(variances + added, LEAST_VARIANCE)) for added in grid)


def nearest_prototypes(fitting: Fitting, kind: str, grid: list[float]) -> Iterator[Prototypes]:
    """The sums are asked for once. k-means would ask again, and two sums that differ by an image would show it."""
    cells, member, fewest = _cells_of_several_patients(fitting), fitting.member, fitting.settings.prototype_patients
    centres, classes = np.empty((0, fitting.width)), cells["classes"]
    if len(classes):
        answer = fitting.federation.aggregate(CellSums(member=member, cells=len(classes)), cells)
        enough = answer["patients"] >= fewest  # a patient may have withdrawn since they were counted
        centres, classes = answer["sums"][enough] / answer["patients"][enough, None], classes[enough]
    votes = np.diag(fitting.class_weights)[classes]
    return (Prototypes(centres.astype(np.float32), votes, np.array([int(k)])) for k in grid)


def _cells_of_several_patients(fitting: Fitting) -> dict[str, np.ndarray]:
    """Random cells, thinned by counts alone. The images of a dropped cell go to the others of its class."""
    fewest, (means, _) = fitting.settings.prototype_patients, fitting.class_moments
    classes = np.repeat(np.arange(len(means)), np.minimum(fitting.images // 2, MOST_CELLS).astype(int))
    directions = fitting.stream("knn").normal(size=(len(classes), fitting.width))
    while len(classes):
        cells = {"means": means, "directions": directions, "classes": classes}
        counts = fitting.federation.aggregate(CellPatients(member=fitting.member, cells=len(classes)), cells)
        patients = counts["patients"]
        if patients.min() >= fewest:
            return cells
        kept = (patients > 0) | fitting.federation.has_real_labs  # which count no small group, so 0 is not empty
        for label in np.unique(classes):
            small = np.flatnonzero((classes == label) & kept & (patients < fewest))
            kept[small[np.argsort(patients[small], kind="stable")[: (len(small) + 1) // 2]]] = False
        classes, directions = classes[kept], directions[kept]
    return {"classes": classes}
