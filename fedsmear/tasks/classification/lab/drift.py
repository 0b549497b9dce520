"""A lab's part of the drift reference."""

import hashlib

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.models.drift import folded
from fedsmear.models.drift_release import noised_count, noised_moments
from fedsmear.models.network import Network
from fedsmear.tasks.classification.requests import DriftCounts, DriftMoments

IMAGES_A_PATIENT = 16
MOST_PATIENTS = 60
MOST_COUNTED = 300  # images, so that a large lab does not set the limit alone


@handles(DriftMoments)
def drift_moments(context: LabContext, request: DriftMoments, weights: Arrays) -> Arrays:
    """The noised moments of a secret sample of the training patients and their images."""
    # Not the blurred view: the report takes a lab's answer alone from the sum, so both must hold the same noise.
    images, rng = context.unblurred("train"), context.secret_stream("drift")
    patients = rng.permutation(np.unique(images.patients))[:MOST_PATIENTS]
    rows = [rng.permutation(np.flatnonzero(images.patients == patient))[:IMAGES_A_PATIENT] for patient in patients]
    sample, network = (
        images.subset(np.concatenate([np.empty(0, int), *rows])),
        context.model(Network, request.member, weights),
    )
    features = sample.map(network.early if context.plan.settings.unfamiliar else network.embed, 1).astype(np.float64)
    # The count does not depend on the weights, so neither may its noise: else new weights would average it away.
    count = noised_count(len(patients), _noise_for(context, "count", np.unique(sample.owners)))
    each = [features[sample.patients == patient] for patient in patients]
    return noised_moments(each, count, _noise_for(context, "moments", features))


@handles(DriftCounts)
def drift_counts(context: LabContext, request: DriftCounts, weights: Arrays) -> Arrays:
    """A secret sample of the validation images, by score."""
    images, network = context.splits["validation"], context.model(Network, request.member, weights)
    sample = images.subset(context.secret_stream("drift counts").permutation(len(images))[:MOST_COUNTED])
    return {"counts": request.usual.counts(folded(sample.map(network.early, 1)))}


def _noise_for(context: LabContext, purpose: str, exact: np.ndarray) -> np.random.Generator:
    """A stream that repeats for the same figures and for no others, so its noise neither averages out nor cancels."""
    return context.secret_stream(f"drift {purpose} {hashlib.sha256(exact.tobytes()).hexdigest()}")
