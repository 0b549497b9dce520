"""The traffic, memory and time that a study should take at one lab, from its plan. docs/console.md says how roughly."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from fedsmear.protocol.estimates import Expense, StageWork, total_seconds
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Broadcast, Request, WithWeights
from fedsmear.protocol.task import planned_releases, stages_of
from fedsmear.protocol.training import GradientRequest, Train

FLOAT_BYTES, MESSAGE_BYTES = 4, 700
IDLE_BYTES = 0.9e9  # of a lab's process, with torch loaded
MODEL_COPIES = 8  # weights, gradients, the optimiser's moments, and the answer on its way out
FROZEN_COPIES = 4  # as they arrive, in the model, and with LoRA's change and its gradient
ACTIVATION_BYTES = 0.5  # for each pixel of a batch and square root of the parameters
# Measured on two cores. A network's work for each pixel grows a little more slowly than its parameters.
STEP_SECONDS, GROWTH = 1.5e-11, 0.75  # to train on one pixel, for each parameter to the power GROWTH
FORWARD, PER_IMAGE_GRADIENT = 0.3, 3  # as multiples of that
READ_SECONDS, MESSAGE_SECONDS, BYTES_A_SECOND = 0.001, 0.7, 12.5e6


def expense(plan: Plan) -> Expense:
    """What the study takes at each lab, under the most demanding of its recipes."""
    each = map(_expense, plan.candidates())
    return Expense(*(round(max(figures)) for figures in zip(*each, strict=True)))


def _expense(plan: Plan) -> tuple[float, float, float]:
    sent, received = 0.0, float(sum(FLOAT_BYTES * (own.parameters + own.buffers) for own in plan.backbones))  # the last
    received += sum(FLOAT_BYTES * part.frozen for part in plan.parts.values())
    for _, requests in _stages(plan):
        for request, times in requests:
            out, back = _bytes(plan, request)
            sent, received = sent + times * out, received + times * back
    largest = max(own.all_parameters for own in plan.backbones)
    held = max(MODEL_COPIES * own.parameters + FROZEN_COPIES * bool(own.part) * largest for own in plan.backbones)
    batch = plan.settings.train.batch_size * plan.settings.image.size**2
    return sent, received, IDLE_BYTES + FLOAT_BYTES * held + ACTIVATION_BYTES * batch * largest**0.5


def work(plan: Plan, images: Mapping[str, int]) -> list[StageWork]:
    """The stages at a lab with so many images in each split, under the slowest recipe."""
    return max((list(_work(each, images)) for each in plan.candidates()), key=total_seconds)


def _work(plan: Plan, images: Mapping[str, int]) -> Iterator[StageWork]:
    reading = READ_SECONDS * sum(images.values())
    for name, requests in _stages(plan):
        messages, seconds, reading = defaultdict[str, float](float), reading, 0
        for request, times in requests:
            messages[request.kind] += times
            waiting = MESSAGE_SECONDS + sum(_bytes(plan, request)) / BYTES_A_SECOND
            seconds += times * (waiting + _network_seconds(plan, request, images))
        yield StageWork(name, {kind: round(times) for kind, times in messages.items()}, seconds)


def _stages(plan: Plan) -> Iterator[tuple[str, list[tuple[Request, float]]]]:
    """Each stage that asks something, with its typical requests and how often each comes."""
    allowed = planned_releases(plan)
    for stage in stages_of(plan):
        asked = {kind: times for kind, times in stage.releases(plan).items() if times and kind in allowed}
        if asked and (plan.task == "train" or stage.evaluates):
            kinds = dict.fromkeys(stage.broadcasts, len(plan.backbones)) | asked
            yield stage.name, [each for kind, most in kinds.items() for each in kind.typical(plan, most)]


def _bytes(plan: Plan, request: Request) -> tuple[int, int]:
    """Of the answer, and of the request."""
    sent = sum(abs(math.prod(field.shape)) * field.bits // 8 for field in _known(request.layout, plan).values())
    received = FLOAT_BYTES * sum(math.prod(shape) for shape in _known(request.attachment, plan).values())
    return MESSAGE_BYTES + sent, MESSAGE_BYTES + received


def _known(arrays: Callable[[Plan], Mapping[str, Any]], plan: Plan) -> Mapping[str, Any]:
    """Nothing where the arrays rest on a field that a sketch lacks. Those are small beside a model."""
    with suppress(AttributeError):
        return arrays(plan)
    return {}


def _network_seconds(plan: Plan, request: Request, images: Mapping[str, int]) -> float:
    """How long a request keeps a backbone running on the lab's images."""
    if not isinstance(request, WithWeights) or "parameters" not in _known(request.attachment, plan):
        return 0
    settings, train, parameters = plan.settings, plan.settings.train, plan.backbones[request.member].all_parameters
    training, validating = images.get("train", 0), images.get("validation", 0)
    if isinstance(request, Train):
        passes: float = train.batch_size * max(settings.most_steps(len(plan.labs)), train.steps_asked(training))
    elif isinstance(request, GradientRequest):
        passes = PER_IMAGE_GRADIENT * request.sample_rate(plan) * training
    elif isinstance(request, Broadcast):
        seen = (validating + images.get("test", 0)) / 2 if "split" in type(request).model_fields else training
        passes = FORWARD * max(1, len(settings.image.views)) * seen
    else:
        passes = FORWARD * min(validating, train.validation_images or validating)
    return float(passes * settings.image.size**2 * parameters**GROWTH * STEP_SECONDS)
