"""What the summed census says about rare classes, which every later stage heeds."""

from typing import Any

import numpy as np

from fedsmear.configs.base import Frozen
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import LOWEST_PRIOR

RARE_RATIO = 3  # a class is rare if the commonest has more than this many times its training images
FEWEST_TO_CHOOSE = 20  # validation images of a class. With fewer, one wrong label could pick the model
# All of the log ratio would weigh a miss and a false alarm alike. Where disease is rare, false alarms far outnumber
# finds, and this share of it spares many of them for little sensitivity.
PRIOR_SHARE = 0.8


class Balance(Frozen):
    """Empty where the classes are about even, and the study then runs as if it had never looked."""

    rare: tuple[str, ...] = ()
    prior: tuple[float, ...] = ()  # for each class, what labs add to its logit in every loss
    scarce: tuple[str, ...] = ()  # the classes of which validation has too few images to choose anything


EVEN = Balance()


def balance_of(plan: Plan, census: dict[str, Any]) -> Balance:
    """Logit adjustment (Menon et al. 2021): the loss is told how rare a class is, so the model need not learn it."""
    if not plan.settings.train.rare_classes or plan.task != "train":
        return EVEN
    training, validation = (
        np.array([census["overall"][split]["images"][name] for name in plan.classes])
        for split in ("train", "validation")
    )
    classes, trained = np.array(plan.classes), training > 0
    rare = trained & (RARE_RATIO * training < training.max())
    scarce = trained & (validation < (FEWEST_TO_CHOOSE if rare.any() else 1))
    # A class without images gets no offset, or the model would call it without ever having seen one.
    prior = PRIOR_SHARE * np.log(np.where(trained, training / training.max(), 1))
    return Balance(
        rare=classes[rare].tolist(),
        prior=prior.clip(LOWEST_PRIOR).round(2).tolist() if rare.any() else (),
        scarce=classes[scarce].tolist(),
    )
