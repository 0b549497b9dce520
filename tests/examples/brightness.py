"""A federated statistic: the mean brightness of all training images."""

from typing import Literal, TypedDict

import numpy as np

from fedsmear.client.handlers import handles
from fedsmear.protocol.fixed_point import Field
from fedsmear.protocol.request import REAL, Request
from fedsmear.protocol.task import Stage, add_stage
from fedsmear.server.study import runs


class BrightnessSums(Request):
    kind: Literal["brightness_sums"] = "brightness_sums"
    discloses = "the summed brightness of the training images, and their number"

    def layout(self, plan):
        return {"brightness": Field((), REAL), "images": Field(())}


class Brightness(TypedDict):
    mean: float


BRIGHTNESS = Stage("brightness", Brightness, lambda plan: {BrightnessSums: 1})
add_stage(BRIGHTNESS, when=lambda plan: plan.task == "train" and not plan.private)


@handles(BrightnessSums)
def brightness_sums(context, request, attached):
    each = context.splits["train"].map(lambda pixels: pixels.mean(axis=(1, 2, 3)))
    return {"brightness": np.array(each.sum()), "images": np.array(len(each))}


@runs(BRIGHTNESS)
def mean_brightness(federation):
    sums = federation.aggregate(BrightnessSums())
    return Brightness(mean=float(sums["brightness"] / sums["images"]))
