"""A lab's part in training a backbone: its losses, its validation and its personal model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.client.training import (
    Batches,
    local_round,
    own_start,
    resume_optimiser,
    shuffled_batches,
    steps_a_round,
    take_steps,
)
from fedsmear.data.augment import augment
from fedsmear.models.compute import low_precision
from fedsmear.models.network import Network
from fedsmear.models.small_maps import SmallMaps
from fedsmear.protocol.training import Train
from fedsmear.seeds import stream
from fedsmear.tasks.classification.requests import Validate

PERSONAL_ROUNDS, PERSONAL_RATE = 2, 0.2  # of local fine-tuning; the rate is a share of the peak


@handles(Train, task="classify")
def train(context: LabContext, request: Train, start: Arrays) -> Arrays:
    """One round on augmented batches of the training images."""
    network, personal = context.model(Network, request.member, start), context.plan.settings.personal
    losses = partial(_losses, context, network, request.prior)
    return local_round(context, request, start, network, losses, network.personal_part(personal) if personal else {})


def personalised(context: LabContext, member: int, weights: Arrays, prior: tuple[float, ...]) -> Arrays:
    """The lab's own version of the final weights."""
    settings, network = context.plan.settings, context.model(Network, member, weights)
    state = context.state_before(f"optimiser-{member}", settings.train.rounds + 1)
    if settings.personal != "finetune":
        kept = state and {name: value for name, value in state.items() if name != "unsent"}
        return own_start(weights, kept, network.personal_part(settings.personal)) if kept else network.weights()
    if images := len(context.splits["train"]):
        steps = PERSONAL_ROUNDS * steps_a_round(images, settings.train)
        rates = [PERSONAL_RATE * settings.train.schedule((step + 0.5) / steps) for step in range(steps)]
        losses = partial(_losses, context, network, prior)
        take_steps(context, member, network, resume_optimiser(network, settings.train, state), losses, 0, rates)
    return network.weights()


def _losses(
    context: LabContext, network: Network, prior: tuple[float, ...], batches: Batches
) -> Iterator[torch.Tensor]:
    settings, images = context.plan.settings, context.splits["train"]
    offsets = torch.as_tensor(prior or _logit_offsets(context), dtype=torch.float32, device=network.device)
    order, precision = (
        shuffled_batches(len(images), settings.train.batch_size, batches.seed, batches.first),
        batches.precision,
    )
    for step, batch in enumerate(order, batches.first):
        batches.used.update(batch.tolist())
        inputs = augment(
            network.standardise(images.pixels(batch)), settings.augment, stream(batches.seed, "augment", step)
        )
        with (
            torch.autocast(network.device.type, precision, enabled=precision is not None),
            SmallMaps(),
            _lone_values(network),
        ):
            logits = network(inputs)
        yield functional.cross_entropy(logits + offsets, torch.as_tensor(images.labels[batch], device=network.device))


@contextmanager
def _lone_values(network: Network) -> Iterator[None]:
    """One image on a map of 1 x 1 has no variance to learn from, so there BatchNorm uses its running statistics."""

    def choose(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        layer.train(inputs[0].numel() > inputs[0].shape[1])

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(choose))
        yield


def _logit_offsets(context: LabContext) -> np.ndarray:
    """With the lab's own class mix added to its logits, every lab trains towards the same, balanced, classifier."""
    counts = np.bincount(context.splits["train"].labels, minlength=len(context.plan.classes))
    return np.log((counts + 1) / (counts.max() + 1)) * context.plan.settings.train.balance


@handles(Validate)
def validate(context: LabContext, request: Validate, weights: Arrays) -> Arrays:
    """The summed loss and right answers on the validation images."""
    images, network = context.splits["validation"], context.model(Network, request.member, weights)
    precision = low_precision(network) if context.plan.settings.train.mixed_precision else None
    with torch.no_grad(), torch.autocast(network.device.type, precision, enabled=precision is not None), SmallMaps():
        rows = images.map(lambda pixels: network(network.standardise(pixels)).cpu().numpy(), len(context.plan.classes))
    logits, labels = torch.tensor(rows), torch.tensor(images.labels)
    return {
        "images": np.array(len(images)),
        "right": (logits.argmax(1) == labels).sum().numpy(),
        "loss": functional.cross_entropy(
            logits.double() + torch.tensor(request.offsets), labels, reduction="sum"
        ).numpy(),
    }
