"""Features, computed once and kept at the lab, and the plain sums over them."""

import numpy as np

from fedsmear.client.lab import Work
from fedsmear.client.tasks.noised_gradients import self_test_frozen
from fedsmear.fusion.calibration import temperature_losses
from fedsmear.heads import bins, dense
from fedsmear.heads.fitted import MODELS
from fedsmear.heads.scaler import Scaler, on_grid
from fedsmear.models.compute import inference_batch
from fedsmear.protocol import heads
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Extract


def _splits(work: Work) -> tuple[str, ...]:
    """Private heads search no grid, so they need no validation features."""
    return ("train",) if work.plan.private else ("train", "validation")


def extract(work: Work, request: Extract, weights: Arrays) -> Arrays:
    network = work.network(request.member, weights)
    if work.plan.private:
        self_test_frozen(work, network)
    for split in _splits(work):
        batches = work.splits[split].batches(inference_batch(work.plan.settings.image.size))
        parts = [np.empty((0, network.head.in_features), np.float32), *(network.embed(pixels) for pixels in batches)]
        work.keep_rows("features", request.member, np.concatenate(parts), split)
    return {}


def feature_moments(work: Work, request: heads.FeatureMoments, attached: Arrays) -> Arrays:
    images = np.bincount(work.splits["train"].labels, minlength=len(work.plan.classes))
    return {"images": images} | _moments(work.rows("features", request.member))


def _moments(rows: np.ndarray) -> dict[str, np.ndarray]:
    return {"sums": on_grid(rows).sum(axis=0), "squares": on_grid(np.square(rows, dtype=np.float64)).sum(axis=0)}


def feature_products(work: Work, request: heads.FeatureProducts, attached: Arrays) -> Arrays:
    step = 2.0**-heads.VOTE_BITS
    # Whole numbers multiply and add exactly, in whatever order.
    rows = np.rint(Scaler(**attached)(work.rows("features", request.member)).astype(np.float64) / step)
    return {"products": rows.T @ rows * step**2}


def prepare(work: Work, request: heads.Prepare, attached: Arrays) -> Arrays:
    for split in _splits(work):
        work.keep_rows(
            "inputs", request.member, Scaler(**attached)(work.rows("features", request.member, split)), split
        )
    return {}


def class_moments(work: Work, request: heads.ClassMoments, attached: Arrays) -> Arrays:
    inputs, labels = work.rows("inputs", request.member), work.splits["train"].labels
    each = [_moments(inputs[labels == label]) for label in range(len(work.plan.classes))]
    return {name: np.array([moments[name] for moments in each]) for name in ("sums", "squares")}


def fine_counts(work: Work, request: heads.FineCounts, attached: Arrays) -> Arrays:
    return {"counts": bins.fine_counts(work.rows("inputs", request.member))}


def sort_into_bins(work: Work, request: heads.Bin, attached: Arrays) -> Arrays:
    work.keep_rows("bins", request.member, bins.binned(work.rows("inputs", request.member), attached["edges"]).T)
    return {}


def lift(work: Work, request: heads.Lift, attached: Arrays) -> Arrays:
    work.keep_rows("lifted", request.member, dense.lifted(work.rows("inputs", request.member), attached["waves"]))
    return {}


def loss_gradient(work: Work, request: heads.LossGradient, attached: Arrays) -> Arrays:
    names, labels, svm = list(request.attachment(work.plan)), work.splits["train"].labels, request.head == "svm"
    inputs, weights = work.rows("lifted" if svm else "inputs", request.member), np.array(request.class_weights)[labels]
    loss, gradients = dense.loss_and_gradients([attached[name] for name in names], inputs, labels, weights, hinge=svm)
    return dict(zip(names, gradients, strict=True)) | {"loss": np.array(loss)}


def cell_patients(work: Work, request: heads.CellPatients, attached: Arrays) -> Arrays:
    images, inputs = work.splits["train"], work.rows("inputs", request.member)
    cells = np.full(len(images), -1)
    for label in np.unique(attached["classes"]):
        own, own_cells = images.labels == label, np.flatnonzero(attached["classes"] == label)
        likeness = (inputs[own] - attached["means"][label]) @ attached["directions"][own_cells].T
        cells[own] = own_cells[likeness.argmax(axis=1)]
    counted = (cells >= 0) & work.floor.large_groups(cells, images.patients)
    pairs, pair, sizes = np.unique(
        np.column_stack([cells, images.patients])[counted], axis=0, return_inverse=True, return_counts=True
    )
    patients = np.bincount(pairs[:, 0], minlength=request.cells)
    if not isinstance(request, heads.CellSums):
        return {"patients": patients}
    sums = np.zeros((request.cells, inputs.shape[1]))
    np.add.at(sums, cells[counted], on_grid(inputs[counted] / sizes[pair, None]))
    return {"patients": patients, "sums": sums}


def head_losses(work: Work, request: heads.HeadLosses, attached: Arrays) -> Arrays:
    labels = work.splits["validation"].labels
    probabilities = MODELS[request.head](**attached).probabilities(work.rows("inputs", request.member, "validation"))
    return {
        "images": np.array(len(labels)),
        "right": np.array((probabilities.argmax(axis=1) == labels).sum()),
        "losses": temperature_losses(probabilities[:, None], labels, request.offsets)[0],
    }
