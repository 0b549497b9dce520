"""Which labelled images a classifier gets right, alone or beside its adapted versions."""

from collections.abc import Mapping

import numpy as np
import torch

from fedsmear.data.imageset import ImageSet
from fedsmear.fusion.calibration import decide
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Shared


def right_answers(models: Mapping[str, Bundle | None], images: ImageSet) -> dict[str, np.ndarray]:
    """For each model, 1 for an image that it calls rightly and else 0, or NaN if it is missing.

    Models that differ only in their last layer share one pass over the images.
    """
    present = {name: bundle for name, bundle in models.items() if bundle}
    backbones = [backbone for bundle in present.values() for backbone in bundle.model.backbones]
    twins = [(own.network, other.network) for own in backbones for other in backbones if _see_alike(own, other)]

    def calls(pixels: np.ndarray) -> np.ndarray:
        shared, called = Shared(), []
        for bundle in present.values():
            shared |= {own: shared[other] for own, other in twins if other in shared}
            called.append(decide(bundle.predict(pixels, shared), bundle.positive, bundle.threshold))
        return np.column_stack(called)

    rights = dict(zip(present, images.labels == images.map(calls, len(present)).T, strict=True)) if present else {}
    return {name: rights.get(name, np.full(len(images), np.nan)).astype(float) for name in models}


def _see_alike(own: Backbone, other: Backbone) -> bool:
    """Whether two backbones give the same features."""
    if (own.network.architecture, own.tta) != (other.network.architecture, other.tta):
        return False
    pairs = zip(own.network.state_dict().items(), other.network.state_dict().values(), strict=True)
    return all(name.startswith("head.") or torch.equal(one, two) for (name, one), two in pairs)
