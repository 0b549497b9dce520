"""Telling the user when rounds are longer than `train.local_epochs` asks for."""

import math
from typing import Any

from fedsmear.configs.schema import TrainSettings
from fedsmear.errors import some
from fedsmear.server.census import training_images, training_size


def lengthened(train: TrainSettings, census: dict[str, Any]) -> str:
    """From the census alone, so no lab reveals a size that it withholds. Empty if no round can be longer."""

    def is_raised(images: int) -> bool:
        return images > 0 and train.steps_asked(images) < train.min_steps

    sizes = {lab: training_size(own) for lab, own in census["labs"].items() if own}
    a_round = train.min_steps * train.batch_size
    if len(sizes) < len(census["labs"]):
        if train.min_steps == 1:
            return ""
        enough = math.ceil((a_round - train.batch_size / 2) / train.local_epochs)
        mean = training_images(census) / len(census["labs"])
        where = f"at any lab with under {enough:,} training images (the mean is {mean:,.0f})"
    elif raised := {lab: a_round / images for lab, images in sizes.items() if is_raised(images)}:
        least, most = (f"{end(raised.values()):.3g}" for end in (min, max))
        span = least if least == most else f"between {least} and {most}"
        where = f"to {span} at {'every lab' if len(raised) == len(sizes) else some(list(raised))}"
    else:
        return ""
    return (
        f"train.local_epochs={train.local_epochs:g} is raised {where}, since a round has at least "
        f"train.min_steps={train.min_steps} batches of {train.batch_size}."
    )
