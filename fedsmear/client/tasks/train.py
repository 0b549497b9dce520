"""A lab's round of fine-tuning.

The optimiser's moments, the order of batches and the schedule all run on from round to round, so that one
lab with all the data does exactly what ordinary training would.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedsmear.client.lab import Work
from fedsmear.configs.schema import TrainSettings
from fedsmear.data.augment import augment, restain
from fedsmear.data.crops import Cropper
from fedsmear.detection.network import Detector
from fedsmear.heads.fitted import prefixed, under
from fedsmear.models.compute import inference_batch, low_precision
from fedsmear.models.network import Network
from fedsmear.models.small_maps import SmallMaps
from fedsmear.models.weights import FlatModule, flatten, shaped_like
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Train, Validate
from fedsmear.seeds import derive_seed, stream
from fedsmear.strategies import LocalRound, strategy_for
from fedsmear.strategies.schedule import schedule

MAX_GRADIENT_NORM = 1.0
PERSONAL_ROUNDS, PERSONAL_RATE = 2, 0.2  # of local fine-tuning; the rate is a share of the peak
MOMENTS = ("exp_avg", "exp_avg_sq")


def train(work: Work, request: Train, start: Arrays) -> Arrays:
    plan, images = work.plan, len(work.splits["train"])
    if not images or not work.lab.pace(request.round):
        return {name: np.zeros(field.shape) for name, field in request.layout(plan).items()}
    state_name, thin = f"optimiser-{request.member}", plan.compression(request.member)
    state = work.store.state_before(state_name, request.round) or {}
    strategy, planned = strategy_for(plan.settings.strategy), steps_a_round(images, plan.settings.train)
    steps, first = max(1, round(planned * work.lab.pace(request.round))), (request.round - 1) * planned
    local = LocalRound(start, images / request.all_images, steps, under("strategy.", state))

    network = work.model(request.member, start)
    personal = (
        network.personal_part(plan.settings.personal) if isinstance(network, Network) and plan.settings.personal else {}
    )
    if state and (thin or personal):
        network.load_weights(_own_start(start, state, personal))
    optimiser = _optimiser(network, plan.settings.train, state)
    progress = (first + 0.5 + np.arange(steps)) / (planned * plan.settings.train.rounds)
    rates = [schedule(done, plan.settings.train.warmup) for done in progress]
    local.loss = _take_steps(
        work, request.member, network, optimiser, first, rates, partial(strategy.adjust, local=local)
    )

    trained, state = network.weights(), _optimiser_state(optimiser)
    optimiser.state.clear()  # twice the model's size, and no longer needed
    state |= {f"personal.{kind}": trained[kind][own] for kind, own in personal.items()}
    change = {kind: np.subtract(vector, start[kind], out=vector) for kind, vector in trained.items()}
    answer = dict(strategy.contribution(change, local))
    if thin:
        answer["parameters"], rest = thin.squeeze(answer["parameters"], request.round, len(plan.labs))
        state["unsent"] = rest / np.float32(local.share)
    if plan.settings.personal or request.round < plan.settings.train.rounds:  # else nothing will read it
        work.store.keep_state(state_name, request.round, state | prefixed("strategy.", local.memory))
    return answer | {"share": np.array(local.share), "loss": np.array(local.share * local.loss)}


def _own_start(start: Arrays, state: Arrays, personal: Arrays) -> Arrays:
    """The global weights, with what the lab has not yet sent, and with the layers that it keeps for itself."""
    weights = {"parameters": start["parameters"] + state.get("unsent", 0), "buffers": start["buffers"].copy()}
    for kind, own in personal.items():
        weights[kind][own] = state[f"personal.{kind}"]
    return weights


def personalised(work: Work, member: int, weights: Arrays) -> Arrays:
    """The lab's own version of the final weights."""
    settings, network = work.plan.settings, work.network(member, weights)
    state = work.store.state_before(f"optimiser-{member}", settings.train.rounds + 1)
    if settings.personal != "finetune":
        kept = state and {name: value for name, value in state.items() if name != "unsent"}
        return _own_start(weights, kept, network.personal_part(settings.personal)) if kept else network.weights()
    if images := len(work.splits["train"]):
        steps = PERSONAL_ROUNDS * steps_a_round(images, settings.train)
        rates = [PERSONAL_RATE * schedule((step + 0.5) / steps, settings.train.warmup) for step in range(steps)]
        _take_steps(work, member, network, _optimiser(network, settings.train, state), 0, rates, lambda _: None)
    return network.weights()


def _take_steps(
    work: Work,
    member: int,
    network: Network | Detector,
    optimiser: torch.optim.AdamW,
    first: int,
    rates: list[float],
    adjust: Callable[[list[torch.Tensor]], None],
) -> float:
    """One step for each share of the peak rate. Returns the mean loss."""
    settings, backbone = work.plan.settings, work.plan.backbones[member]
    network.train(not backbone.freeze_batch_norm)
    precision = low_precision(network) if settings.train.mixed_precision else None
    scaler = torch.amp.GradScaler(network.device.type, init_scale=1024, enabled=precision == torch.float16)
    seed, parameters = (
        derive_seed(settings.seed, work.lab.name, backbone.name),
        list[torch.Tensor](network.parameters()),
    )
    if isinstance(network, Detector):
        losses = _detection_losses(work, network, precision, seed, first)
    else:
        losses = _classification_losses(work, network, precision, seed, first)
    total_loss = torch.zeros((), device=network.device)
    for rate, loss in zip(rates, losses, strict=False):
        for group, scale in zip(optimiser.param_groups, (1, settings.train.head_lr_scale), strict=True):
            group["lr"] = backbone.lr * scale * rate
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        adjust(parameters)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        total_loss += loss.detach()
    return total_loss.item() / len(rates)


def _classification_losses(
    work: Work, network: Network, precision: torch.dtype | None, seed: int, first: int
) -> Iterator[torch.Tensor]:
    settings, images = work.plan.settings, work.splits["train"]
    offsets = torch.as_tensor(_logit_offsets(work), dtype=torch.float32, device=network.device)
    for step, batch in enumerate(batches(len(images), settings.train.batch_size, seed, first), first):
        inputs = augment(network.standardise(images.pixels(batch)), settings.augment, stream(seed, "augment", step))
        with torch.autocast(network.device.type, precision, enabled=precision is not None), SmallMaps():
            logits = network(inputs)
        yield functional.cross_entropy(logits + offsets, torch.as_tensor(images.labels[batch], device=network.device))


def _detection_losses(
    work: Work, detector: Detector, precision: torch.dtype | None, seed: int, first: int
) -> Iterator[torch.Tensor]:
    settings = work.plan.settings
    cropper = Cropper(work.splits["train"], settings.image.size, settings.augment)
    for step in count(first):
        rng = stream(seed, "crops", step)
        pixels, boxes = cropper.draw(settings.train.batch_size, rng)
        yield detector.loss(restain(detector.standardise(pixels), settings.augment, rng), boxes, precision)


def _logit_offsets(work: Work) -> np.ndarray:
    """With the lab's own class mix added to its logits, every lab trains towards the same, balanced, classifier."""
    counts = np.bincount(work.splits["train"].labels, minlength=len(work.plan.classes))
    return np.log((counts + 1) / (counts.max() + 1)) * work.plan.settings.train.balance


def validate(work: Work, request: Validate, weights: Arrays) -> Arrays:
    images, network = work.splits["validation"], work.network(request.member, weights)
    precision = low_precision(network) if work.plan.settings.train.mixed_precision else None
    parts = [torch.empty(0, len(work.plan.classes))]
    with torch.no_grad(), torch.autocast(network.device.type, precision, enabled=precision is not None), SmallMaps():
        for pixels in images.batches(inference_batch(work.plan.settings.image.size)):
            parts.append(network(network.standardise(pixels)).cpu())
    logits, labels = torch.cat(parts), torch.tensor(images.labels)
    return {
        "images": np.array(len(images)),
        "right": (logits.argmax(1) == labels).sum().numpy(),
        "loss": functional.cross_entropy(logits.double(), labels, reduction="sum").numpy(),
    }


def steps_a_round(images: int, settings: TrainSettings) -> int:
    return max(settings.min_steps, round(images * settings.local_epochs / settings.batch_size))


def batches(images: int, size: int, seed: int, first: int = 0) -> Iterator[np.ndarray]:
    """Full batches from one shuffled epoch after another, starting at batch number `first`."""
    epoch, offset = divmod(first * size, images)
    waiting = stream(seed, "order", epoch).permutation(images)[offset:]
    epochs = count(epoch + 1)
    while True:
        while len(waiting) < size:
            waiting = np.append(waiting, stream(seed, "order", next(epochs)).permutation(images))
        yield waiting[:size]
        waiting = waiting[size:]


def _optimiser(network: FlatModule, settings: TrainSettings, state: Arrays | None) -> torch.optim.AdamW:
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


def _optimiser_state(optimiser: torch.optim.AdamW) -> dict[str, np.ndarray]:
    entries = list(optimiser.state.values())
    moments = {name: flatten([entry[name] for entry in entries]) for name in MOMENTS}
    return moments | {"step": np.array([max(entry["step"].item() for entry in entries)])}
