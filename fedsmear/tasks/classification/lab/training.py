"""A lab's part in training a backbone: its losses, its validation and its personal model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedsmear.arrays import Arrays, under
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import handles
from fedsmear.client.results import keep_start
from fedsmear.client.training import (
    Batches,
    local_round,
    own_start,
    resume_optimiser,
    shuffled_batches,
    steps_a_round,
    take_steps,
)
from fedsmear.hooks.batches import batch_loss, transform_batch
from fedsmear.hooks.hook import hook_for
from fedsmear.hooks.step import Step, StepRound, take_step
from fedsmear.models.augment import augment
from fedsmear.models.compute import low_precision
from fedsmear.models.cpu_kernels import kernels_for
from fedsmear.models.generators import seeded
from fedsmear.models.network import Network
from fedsmear.progress import progress_bar
from fedsmear.protocol.training import FrozenWeights, Train
from fedsmear.seeds import derive_seed, stream
from fedsmear.tasks.classification.bundle import merged, network_of
from fedsmear.tasks.classification.requests import Validate

FULL_CLASS = 10  # images. A smaller class is drawn less, so that no one image makes up much of an update
LACKING = -4.0  # added to the logit of a class that the lab lacks, which it would otherwise teach never to call
PERSONAL_ROUNDS, PERSONAL_RATE = 2, 0.2  # of local fine-tuning; the rate is a share of the peak


@handles(FrozenWeights)
def keep_frozen(context: LabContext, request: FrozenWeights, attached: Arrays) -> Arrays:
    """Keeps a model's frozen weights until the study closes."""
    context.store.keep(context.plan.parts[request.member].file, attached)
    return {}


@handles(Train, task="classify")
def train(context: LabContext, request: Train, start: Arrays) -> Arrays:
    """One round on augmented batches of the training images."""
    if request.round == 1:
        keep_start(context, request.member, start)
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
        shared = StepRound(network, network.weights(), under("step.", state or {}), settings.train.rounds + 1)
        optimiser = resume_optimiser(context.plan, member, network, state)
        take_steps(context, member, network, optimiser, losses, 0, rates, shared=shared)
    return network.weights()


def trained_alone(context: LabContext, member: int, start: Arrays) -> Network:
    """A network after all of the study's rounds on this lab's images alone."""
    train = context.plan.settings.train
    network = network_of(context.plan, member, lambda _: start["frozen"]).to(context.lab.device)
    network.load_weights(start)
    optimiser, losses = resume_optimiser(context.plan, member, network, None), partial(_losses, context, network, ())
    steps = steps_a_round(len(context.splits["train"]), train)
    memory: dict[Any, Any] = {}  # a step hook's
    with progress_bar("Training alone", train.rounds, "rounds") as bar:
        for first in range(0, train.rounds * steps, steps):
            rates = [train.schedule((first + step + 0.5) / (train.rounds * steps)) for step in range(steps)]
            shared = StepRound(network, network.weights(), number=first // steps + 1)
            shared.memory = memory
            take_steps(context, member, network, optimiser, losses, first, rates, shared=shared)
            bar.update()
    return merged(network).eval()


def _losses(
    context: LabContext, network: Network, prior: tuple[float, ...], batches: Batches
) -> Iterator[torch.Tensor]:
    settings, images = context.plan.settings, context.splits["train"]
    held = torch.as_tensor(np.unique(images.labels), device=network.device)
    pool, offsets = (
        _equalised(context, prior)
        if settings.train.equal_classes
        else (np.arange(len(images)), prior or _own_prior(context))
    )
    shift, precision = torch.as_tensor(offsets, dtype=torch.float32, device=network.device), batches.precision
    own_loss, transform, stepper = (hook_for(settings.hooks, kind) for kind in ("loss", "transform", "step"))

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if own_loss:
            return batch_loss(own_loss, logits + shift, labels)
        return _cross_entropy(logits + shift, labels, settings.train.label_smoothing, held)

    @contextmanager
    def arithmetic(model: nn.Module) -> Iterator[None]:
        with (
            torch.autocast(network.device.type, precision, enabled=precision is not None),
            kernels_for(network.device),
            _lone_values(model),
        ):
            yield

    order = shuffled_batches(len(pool), settings.train.batch_size, batches.seed, batches.first)
    for step, batch in enumerate((pool[places] for places in order), batches.first):
        batches.used.update(batch.tolist())
        pixels, labels = images.pixels(batch), torch.as_tensor(images.labels[batch], device=network.device)
        if transform:
            pixels = transform_batch(transform, pixels, derive_seed(batches.seed, "transform", step))
        inputs = augment(network, pixels, settings.augment, stream(batches.seed, "augment", step))
        if stepper and batches.shared:
            yield take_step(
                stepper, Step(batches.shared, inputs, labels, loss, arithmetic, stream(batches.seed, "step", step))
            )
            continue
        with arithmetic(network):
            logits = network(inputs)
        with seeded(derive_seed(batches.seed, "loss", step), network.device) if own_loss else nullcontext():
            value = loss(logits, labels)
        yield value


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor, smoothing: float, held: torch.Tensor) -> torch.Tensor:
    """Labels are smoothed only over the classes that the lab has: it knows nothing of the others."""
    loss = functional.cross_entropy(logits, labels)
    return loss.lerp(-logits.log_softmax(1)[:, held].mean(), smoothing) if smoothing else loss


def _equalised(context: LabContext, prior: tuple[float, ...]) -> tuple[np.ndarray, Any]:
    """The images of one epoch, in which those of a smaller class come several times, and the offsets of the logits.

    A class that is below the lab's floor is not repeated, and the federation's prior makes up for it instead.
    """
    images, classes = context.splits["train"], np.arange(len(context.plan.classes))
    sizes, large = (
        np.bincount(images.labels).clip(min=FULL_CLASS),
        context.floor.large_groups(images.labels, images.patients),
    )
    pool = np.repeat(
        np.arange(len(images)), np.where(large, np.rint(sizes.max() / sizes).astype(int)[images.labels], 1)
    )
    return pool, np.select(
        [np.isin(classes, images.labels[large]), np.isin(classes, images.labels)], [0, np.array(prior or 0.0)], LACKING
    )


@contextmanager
def _lone_values(network: nn.Module) -> Iterator[None]:
    """One image on a map of 1 x 1 has no variance to learn from, so there BatchNorm uses its running statistics."""

    def choose(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        layer.train(inputs[0].numel() > inputs[0].shape[1])

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(choose))
        yield


def _own_prior(context: LabContext) -> np.ndarray:
    """With the lab's own class mix added to its logits, every lab trains towards the same, balanced, classifier."""
    counts = np.bincount(context.splits["train"].labels, minlength=len(context.plan.classes))
    return np.log((counts + 1) / (counts.max() + 1)) * context.plan.settings.train.balance


@handles(Validate)
def validate(context: LabContext, request: Validate, weights: Arrays) -> Arrays:
    """The summed loss and right answers on the validation images."""
    images, network = context.splits["validation"], context.model(Network, request.member, weights)
    precision = low_precision(network) if context.plan.settings.train.mixed_precision else None
    with (
        torch.no_grad(),
        torch.autocast(network.device.type, precision, enabled=precision is not None),
        kernels_for(network.device),
    ):
        rows = images.map(lambda pixels: network(network.standardise(pixels)).cpu().numpy(), len(context.plan.classes))
    logits, labels = torch.tensor(rows), torch.tensor(images.labels)
    return {
        "images": np.array(len(images)),
        "right": (logits.argmax(1) == labels).sum().numpy(),
        "loss": functional.cross_entropy(
            logits.double() + torch.tensor(request.offsets), labels, reduction="sum"
        ).numpy(),
    }
