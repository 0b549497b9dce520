"""A lab's round of fine-tuning.

The optimiser's moments, the order of batches and the schedule all run on from round to round, so that one
lab with all the data does exactly what ordinary training would.
"""

import hmac
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import nn

from fedsmear.arrays import Arrays, prefixed, under
from fedsmear.client.context import LabContext
from fedsmear.client.floor import MOST_RATE
from fedsmear.configs.training import TrainSettings
from fedsmear.errors import Refusal
from fedsmear.hooks.hook import hook_for
from fedsmear.hooks.optimiser import own_optimiser, own_state, own_step
from fedsmear.hooks.step import StepRound
from fedsmear.models.compute import low_precision
from fedsmear.models.lora import LowRank
from fedsmear.models.weights import FlatModule, flatten, shaped_like
from fedsmear.privacy.randomness import KeyStream
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.training import Train
from fedsmear.seeds import derive_seed, stream
from fedsmear.strategies import LocalRound, strategy_for

MAX_GRADIENT_NORM = 1.0
LEAST_FIRST_LAYER = 1e-3  # as a root mean square. Random and pretrained filters have 0.02 or more
MOST_EXTRA_ROUNDS = 8  # worth of steps, to reach the floor
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Batches:
    """Where a round's batches come from, and a note of the images that they have held."""

    seed: int | bytes
    first: int  # the number of the round's first step in the whole study
    precision: torch.dtype | None
    shared: StepRound | None = None  # for a step hook
    used: set[int] = field(default_factory=set)


Losses = Callable[[Batches], Iterator[torch.Tensor]]  # a task's loss on one batch after another


def local_round(
    context: LabContext, request: Train, start: Arrays, network: FlatModule, losses: Losses, personal: Arrays
) -> Arrays:
    """The answer to `Train`. `network` holds the weights `start`, and `personal` marks those that stay at the lab."""
    plan, images = context.plan, len(context.splits["train"])
    if not images or not context.lab.pace(request.round):
        return {name: np.zeros(field.shape) for name, field in request.layout(plan).items()}
    _hold_to_one_total(context, request.all_images)
    state_name, thin = f"optimiser-{request.member}", plan.compression(request.member)
    state = context.state_before(state_name, request.round) or {}
    strategy, planned = strategy_for(plan.settings.strategy), steps_a_round(images, plan.settings.train)
    steps, first = max(1, round(planned * context.lab.pace(request.round))), (request.round - 1) * planned
    local = LocalRound(start, _share(context, request), steps, under("strategy.", state))

    if context.floor:
        _check_for_traps(network, start, plan.backbones[request.member].lr)
    stepper = hook_for(plan.settings.hooks, "step")
    shared = StepRound(network, network.weights(), under("step.", state), request.round) if stepper else None
    if state and (thin or personal):
        network.load_weights(own_start(start, state, personal))
    optimiser = resume_optimiser(plan, request.member, network, state)
    progress = (first + 0.5 + np.arange(steps)) / (planned * plan.settings.train.rounds)
    rates = [plan.settings.train.schedule(done) for done in progress]
    adjust = partial(strategy.adjust, local=local)
    local.loss, local.steps = take_steps(
        context, request.member, network, optimiser, losses, first, rates, adjust, shared
    )
    goes_on = plan.settings.personal or request.round < plan.settings.train.rounds  # else nothing will read the state
    trained, state = network.weights(), _optimiser_state(plan, optimiser) if goes_on else {}
    if stepper and shared:
        state |= prefixed("step.", shared.state(stepper))
    optimiser.state.clear()  # twice the model's size, and no longer needed
    state |= {f"personal.{kind}": trained[kind][own] for kind, own in personal.items()}
    change = {kind: np.subtract(vector, start[kind], out=vector) for kind, vector in trained.items()}
    answer = dict(strategy.contribution(change, local))
    if thin:
        answer["parameters"], rest = thin.squeeze(answer["parameters"], request.round, len(plan.labs))
        state["unsent"] = rest / np.float32(local.share)
    if goes_on:
        context.store.keep_state(state_name, request.round, state | prefixed("strategy.", local.memory))
    return answer | {"share": np.array(local.share), "loss": np.array(local.share * local.loss)}


def _share(context: LabContext, request: Train) -> float:
    """The lab's weight in the average."""
    images = len(context.splits["train"])
    if context.plan.settings.train.equal_labs:
        return min(1, images / context.full_size) / len(context.plan.labs)
    return images / request.all_images


def _hold_to_one_total(context: LabContext, all_images: int) -> None:
    """How shares are rounded under many totals would give each lab's size away."""
    if not context.store.has("all-images"):
        context.store.keep("all-images", {"count": np.array([all_images])})
    if context.store.load("all-images")["count"][0] != all_images:
        raise Refusal("the number of all images differs from that of an earlier round")


def _check_for_traps(network: FlatModule, start: Arrays, rate: float) -> None:
    """Refuses the doctored weights that can be recognised. No check can find them all."""
    filters = [module.weight for module in network.modules() if isinstance(module, nn.Conv2d)]
    firsts = filters[:1] + [own for own in filters if own.requires_grad][:1]  # of all, and of those that are trained
    if any(own.square().mean().sqrt() < LEAST_FIRST_LAYER for own in firsts):
        raise Refusal("the model's first layer is all but empty, so that its update would be a picture of the images")
    if not all(rate * own.gain() <= MOST_RATE for own in network.modules() if isinstance(own, LowRank)):
        raise Refusal("LoRA's steps would be longer than its policy's floor allows, so lower train.lora.alpha")
    # A mean of clipped gradients is no longer than one. A longer one would drown this lab's part in later rounds.
    if "control" in start and not np.linalg.norm(start["control"]) <= 1.01 * MAX_GRADIENT_NORM:
        raise Refusal("the control is longer than any mean gradient")


def own_start(start: Arrays, state: Arrays, personal: Arrays) -> Arrays:
    """The global weights, with what the lab has not yet sent, and with the layers that it keeps for itself."""
    weights = {"parameters": start["parameters"] + state.get("unsent", 0), "buffers": start["buffers"].copy()}
    for kind, own in personal.items():
        weights[kind][own] = state[f"personal.{kind}"]
    return weights


def take_steps(
    context: LabContext,
    member: int,
    network: FlatModule,
    optimiser: torch.optim.Optimizer,
    losses: Losses,
    first: int,
    rates: list[float],
    adjust: Callable[[list[torch.Tensor]], None] = lambda _: None,
    shared: StepRound | None = None,
) -> tuple[float, int]:
    """One step for each share of the peak rate, and more until the floor is met. Returns the mean loss and steps."""
    settings, backbone = context.plan.settings, context.plan.backbones[member]
    network.train(not backbone.freeze_batch_norm)
    precision = low_precision(network) if settings.train.mixed_precision else None
    own, author = (
        hook_for(settings.hooks, "optimiser"),
        hook_for(settings.hooks, "step") or hook_for(settings.hooks, "loss"),
    )
    if settings.hooks.step and precision == torch.float16:  # the hook's own backward passes would not be scaled
        precision = None
    peaks = (
        [group["lr"] for group in optimiser.param_groups]
        if own
        else [backbone.lr, backbone.lr * settings.train.head_lr_scale]
    )
    network.zero_grad()  # a failed round may have left some
    scaler = torch.amp.GradScaler(network.device.type, init_scale=1024, enabled=precision == torch.float16)
    batches, parameters = (
        Batches(context.batch_seed(backbone.name), first, precision, shared),
        list[torch.Tensor](network.parameters()),
    )
    total_loss, steps = torch.zeros((), device=network.device), 0
    for rate, loss in zip(_up_to_the_floor(context, rates, batches.used), losses(batches), strict=False):
        steps += 1
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak * rate
        if loss.requires_grad:  # else a step hook has left the gradients
            with author.blamed() if author else nullcontext():
                scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        if author and not scaler.is_enabled() and loss.isfinite() and not norm.isfinite():
            raise author.wrong("gave a gradient that is NaN or infinite.")
        adjust(parameters)
        if context.floor:  # no honest correction is so long, and Adam would remember it for many rounds
            nn.utils.clip_grad_norm_(parameters, 4 * MAX_GRADIENT_NORM, foreach=True)
        with own_step(own, derive_seed(batches.seed, "optimiser", first + steps), network.device):
            scaler.step(optimiser)
        scaler.update()
        network.zero_grad()
        total_loss += loss.detach()
    for group, peak in zip(optimiser.param_groups, peaks, strict=True):
        group["lr"] = peak
    return total_loss.item() / steps, steps


def _up_to_the_floor(context: LabContext, rates: list[float], used: set[int]) -> Iterator[float]:
    """The rates, and then their mean for as long as the images really `used` are too few."""
    yield from rates
    images = context.splits["train"]
    most = max(MOST_EXTRA_ROUNDS * len(rates), context.plan.settings.train.steps_for(2 * len(images)))
    for extra in count():
        if context.floor.is_met(images.patients[list(used)]):
            return
        if extra == most:
            raise Refusal("its update would hold fewer images or patients than its policy's floor")
        yield float(np.mean(rates))


def steps_a_round(images: int, settings: TrainSettings) -> int:
    """The optimiser's steps in a round at a lab with so many training images."""
    return max(settings.min_steps, settings.steps_asked(images))


def shuffled_batches(images: int, size: int, seed: int | bytes, first: int = 0) -> Iterator[np.ndarray]:
    """Full batches from one shuffled epoch after another, starting at batch number `first`."""
    epoch, offset = divmod(first * size, images)
    waiting = _order(images, seed, epoch)[offset:]
    epochs = count(epoch + 1)
    while True:
        while len(waiting) < size:
            waiting = np.append(waiting, _order(images, seed, next(epochs)))
        yield waiting[:size]
        waiting = waiting[size:]


def _order(images: int, seed: int | bytes, epoch: int) -> np.ndarray:
    """One epoch's shuffle. Bytes are a real lab's key, for a cryptographic stream."""
    if isinstance(seed, int):
        return stream(seed, "order", epoch).permutation(images)
    return np.argsort(KeyStream(hmac.digest(seed, f"order {epoch}".encode(), "sha256")).uniform(images))


def resume_optimiser(plan: Plan, member: int, network: FlatModule, state: Arrays | None) -> torch.optim.Optimizer:
    """AdamW or the hook's optimiser, carrying on from the `state` of the last round."""
    settings = plan.settings.train
    if hook := hook_for(plan.settings.hooks, "optimiser"):
        return own_optimiser(hook, network.parameters(), plan.backbones[member].lr, under("optimiser.", state or {}))
    parameters = list[torch.Tensor](network.parameters())  # a classifier's end with its linear head
    optimiser = torch.optim.AdamW(
        [{"params": parameters[:-2]}, {"params": parameters[-2:]}], weight_decay=settings.weight_decay, fused=True
    )
    moments = {
        name: shaped_like(state[name], parameters) if state else [*map(torch.zeros_like, parameters)]
        for name in MOMENTS
    }
    for place, parameter in enumerate(parameters):
        step = torch.tensor(float(state["step"][0]) if state else 0.0, device=network.device)
        optimiser.state[parameter] = {"step": step} | {name: moments[name][place] for name in MOMENTS}
    return optimiser


def _optimiser_state(plan: Plan, optimiser: torch.optim.Optimizer) -> dict[str, np.ndarray]:
    if hook := hook_for(plan.settings.hooks, "optimiser"):
        return prefixed("optimiser.", own_state(hook, optimiser))
    entries = list(optimiser.state.values())
    moments = {name: flatten([entry[name] for entry in entries]) for name in MOMENTS}
    return moments | {"step": np.array([max(entry["step"].item() for entry in entries)])}
