"""Grad-CAM (Selvaraju et al. 2017): where in an image the model found its evidence."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsmear.heads.fitted import Fitted
from fedsmear.models.members import Backbone, Ensemble, Head
from fedsmear.models.network import Network


@torch.enable_grad()
def heat_map(member: Ensemble | Backbone | Head, pixels: np.ndarray, target: int) -> np.ndarray:
    """The evidence for class `target` at each pixel, from 0 to 1. An ensemble mixes its members' maps."""
    if isinstance(member, Ensemble):
        parts = zip(member.weights, member.members, strict=True)
        return np.sum([weight * heat_map(part, pixels, target) for weight, part in parts if weight], axis=0)
    network = (member.backbone if isinstance(member, Head) else member).network
    layers, pooled = _layers_and_pooled(network, pixels)
    if isinstance(member, Head):
        evidence = pooled[0] @ pooled.new_tensor(_slope(member.fitted, pooled.detach().cpu().numpy(), target))
    else:
        logits = network.head(pooled)[0]
        evidence = logits[target] - logits.mean()
    # The last map that the answer depends on. A transformer's head may read only its class token.
    for layer in reversed(layers):
        if (features := _as_map(layer, network.backbone)) is None:
            continue
        (gradient,) = torch.autograd.grad(evidence, layer, retain_graph=True, materialize_grads=True)
        if (slopes := _as_map(gradient, network.backbone)) is not None and slopes.any():
            heat = (features.detach() * slopes.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()  # Eq. 1 and 2
            heat = functional.interpolate(heat, pixels.shape[:2], mode="bilinear")[0, 0]
            return (heat / heat.max().clamp(min=1e-12)).cpu().numpy()
    return np.zeros(pixels.shape[:2], np.float32)


def _slope(fitted: Fitted, features: np.ndarray, target: int) -> np.ndarray:
    """How the evidence grows with each feature. Trees have no gradient, so each input is moved either way."""
    inputs = fitted.scaler(features)
    steps = np.eye(inputs.shape[1], dtype=np.float32) * inputs.std()
    up, down = (np.log(fitted.model.probabilities(inputs + sign * steps) + 1e-12) for sign in (1, -1))
    return fitted.scaler.pull_back((up - down)[:, target] - (up - down).mean(axis=1))


def _layers_and_pooled(network: Network, pixels: np.ndarray) -> tuple[list[Tensor], Tensor]:
    """What enters each of the backbone's blocks, in order, then what leaves the last; and what the head sees."""
    layers: list[Any] = []
    rows = [each for each in network.backbone.modules() if isinstance(each, nn.Sequential | nn.ModuleList)]
    with ExitStack() as hooks:
        for block in {block for row in rows for block in row.children()}:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: layers.extend(inputs[:1])))
        features = network.feature_map(network.eval().standardise(pixels[None]).requires_grad_())
    tensors = [each for each in [*layers, features] if isinstance(each, Tensor) and each.requires_grad]
    return tensors, network.norm(network.pool(features))


def _as_map(layer: Tensor, backbone: nn.Module) -> Tensor | None:
    """The layer as (1, channels, side, side), or None if it is no square of several places."""
    channels_last = getattr(backbone, "output_fmt", "") == "NHWC"
    if layer.ndim == 3:  # tokens: those for the class and registers, then the patches in reading order
        patches = layer.shape[1] - getattr(backbone, "num_prefix_tokens", 0)
        side = math.isqrt(max(patches, 1))
        side = side if side**2 == patches else math.isqrt(layer.shape[1])  # not all say how many come first
        layer = layer[:, -side * side :].mT.unflatten(2, (side, side))
    elif layer.ndim == 4 and layer.shape[1] == layer.shape[2] and (channels_last or layer.shape[2] != layer.shape[3]):
        layer = layer.permute(0, 3, 1, 2)
    return layer if layer.ndim == 4 and len(layer) == 1 and layer.shape[2] == layer.shape[3] > 1 else None
