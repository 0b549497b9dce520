"""A lab's part of what is usual."""

import numpy as np

from fedsmear.client.lab import Work
from fedsmear.models.compute import inference_batch
from fedsmear.models.drift import moments_of
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import DriftMoments

IMAGES_A_PATIENT = 16
MOST_PATIENTS = 60


def drift_moments(work: Work, request: DriftMoments, weights: Arrays) -> Arrays:
    images, rng = work.splits["train"], work.secret_stream("drift")
    patients = rng.permutation(np.unique(images.patients))[:MOST_PATIENTS]
    rows = [rng.permutation(np.flatnonzero(images.patients == patient))[:IMAGES_A_PATIENT] for patient in patients]
    sample, network = images.subset(np.concatenate([np.empty(0, int), *rows])), work.network(request.member, weights)
    parts = [network.embed(pixels) for pixels in sample.batches(inference_batch(work.plan.settings.image.size))]
    return moments_of(np.concatenate([np.empty((0, network.head.in_features)), *parts]), sample.patients)
