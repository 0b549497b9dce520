"""A lab's round of fine-tuning.

The optimiser's moments, the order of batches and the schedule all run on from round to round, so that one
lab with all the data does exactly what ordinary training would.
"""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedsmear.client.lab import Work
from fedsmear.configs.schema import TrainSettings
from fedsmear.data.augment import augment, restain
from fedsmear.data.crops import Cropper
from fedsmear.detection.network import Detector
from fedsmear.models.compute import inference_batch, low_precision
from fedsmear.models.network import Network
from fedsmear.models.weights import FlatModule, flatten, unflatten
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Train, Validate
from fedsmear.seeds import derive_seed, stream
from fedsmear.strategies import fedavg
from fedsmear.strategies.schedule import schedule

MAX_GRADIENT_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq")


def train(work: Work, request: Train, start: Arrays) -> Arrays:
    settings, backbone = work.plan.settings, work.plan.backbones[request.member]
    images = work.splits["train"]
    if not len(images):
        return {name: np.zeros(field.shape) for name, field in request.layout(work.plan).items()}
    network = work.model(request.member, start).train(not backbone.freeze_batch_norm)
    state_name = f"optimiser-{request.member}"
    optimiser = _optimiser(network, settings.train, work.store.state_before(state_name, request.round))
    precision = low_precision(network) if settings.train.mixed_precision else None
    scaler = torch.amp.GradScaler(network.device.type, init_scale=1024, enabled=precision == torch.float16)

    seed = derive_seed(settings.seed, work.lab.name, backbone.name)
    steps = steps_a_round(len(images), settings.train)
    first = (request.round - 1) * steps
    if isinstance(network, Detector):
        losses = _detection_losses(work, network, precision, seed, first)
    else:
        losses = _classification_losses(work, network, precision, seed, first)
    total_loss = torch.zeros((), device=network.device)
    for step, loss in enumerate(islice(losses, steps), first):
        progress = (step + 0.5) / (steps * settings.train.rounds)
        for group, scale in zip(optimiser.param_groups, (1, settings.train.head_lr_scale), strict=True):
            group["lr"] = backbone.lr * scale * schedule(progress, settings.train.warmup)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        total_loss += loss.detach()

    work.store.keep_state(state_name, request.round, _optimiser_state(optimiser))
    optimiser.state.clear()  # twice the model's size, and no longer needed
    share = len(images) / request.all_images
    return fedavg.contribution(dict(start), network.weights(), share) | {
        "share": np.array(share),
        "loss": np.array(share * total_loss.item() / steps),
    }


def _classification_losses(
    work: Work, network: Network, precision: torch.dtype | None, seed: int, first: int
) -> Iterator[torch.Tensor]:
    settings, images = work.plan.settings, work.splits["train"]
    offsets = torch.as_tensor(_logit_offsets(work), dtype=torch.float32, device=network.device)
    for step, batch in enumerate(batches(len(images), settings.train.batch_size, seed, first), first):
        inputs = augment(network.standardise(images.pixels(batch)), settings.augment, stream(seed, "augment", step))
        with torch.autocast(network.device.type, precision, enabled=precision is not None):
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
    with torch.no_grad(), torch.autocast(network.device.type, precision, enabled=precision is not None):
        for pixels in images.batches(inference_batch(work.plan.settings.image.size)):
            parts.append(network(network.standardise(pixels)).cpu())
    logits, labels = torch.cat(parts), torch.as_tensor(images.labels)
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
    parameters = list(network.parameters())  # a classifier's end with its linear head
    optimiser = torch.optim.AdamW(
        [{"params": parameters[:-2]}, {"params": parameters[-2:]}], weight_decay=settings.weight_decay, fused=True
    )
    for parameter in parameters:
        step = torch.tensor(float(state["step"][0]) if state else 0.0, device=network.device)
        optimiser.state[parameter] = {"step": step} | {name: torch.zeros_like(parameter) for name in MOMENTS}
    if state:
        for name in MOMENTS:
            unflatten(state[name], [entry[name] for entry in optimiser.state.values()])
    return optimiser


def _optimiser_state(optimiser: torch.optim.AdamW) -> Arrays:
    entries = list(optimiser.state.values())
    moments = {name: flatten([entry[name] for entry in entries]) for name in MOMENTS}
    return moments | {"step": np.array([max(entry["step"].item() for entry in entries)])}
