"""A model's weights as two flat vectors, which is how they travel and are averaged."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fedsmear.arrays import Weights
from fedsmear.models.manifest import check_finite, reading


class FlatModule(nn.Module):
    """A model that can give and take its weights as flat vectors."""

    features = 0  # the width of what a head can be fitted on

    def __init__(self) -> None:
        super().__init__()
        self.frozen_names: list[str] = []  # of what `models.part.restrict` has taken out of the flat weights
        self.whole = 0  # the parameters that it had before that

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, except in layers whose statistics are frozen."""
        super().train(mode)
        for name in self.frozen_names:
            if name.endswith((".running_mean", ".running_var")):
                self.get_submodule(name.rpartition(".")[0]).training = False
        return self

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(self.parameters()).device

    def _tensors(self) -> dict[str, list[torch.Tensor]]:
        stored = self.state_dict().keys()
        # Integer buffers only count batches, and averaging them means nothing.
        buffers = [value for name, value in self.named_buffers() if name in stored and value.is_floating_point()]
        return {"parameters": [value.data for value in self.parameters()], "buffers": buffers}

    def weights(self) -> Weights:
        """A copy of its parameters and float buffers."""
        return {kind: flatten(tensors) for kind, tensors in self._tensors().items()}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes on what `weights` gave."""
        for kind, tensors in self._tensors().items():
            unflatten(weights[kind], tensors)


def flatten(tensors: list[torch.Tensor]) -> np.ndarray:
    """Tensors as one float32 vector."""
    # NumPy asks for huge pages, which are much quicker to fill.
    vector = torch.from_numpy(np.empty(sum(tensor.numel() for tensor in tensors), np.float32))
    for part, tensor in zip(vector.split([tensor.numel() for tensor in tensors]), tensors, strict=False):
        part.view(tensor.shape).copy_(tensor)
    return vector.numpy()


def unflatten(vector: np.ndarray, tensors: list[torch.Tensor]) -> None:
    """Copies a flat vector into `tensors`."""
    parts = np.split(vector, np.cumsum([tensor.numel() for tensor in tensors], dtype=int))
    for part, tensor in zip(parts, tensors, strict=False):
        if tensor.is_cpu:
            tensor.copy_(torch.from_numpy(np.require(part, requirements="W")).view(tensor.shape))
        else:  # no copy on the host, and the GPU puts the channels last
            tensor.copy_(torch.tensor(part, dtype=tensor.dtype, device=tensor.device).view(tensor.shape))


def shaped_like(vector: np.ndarray, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A flat vector as new tensors like `tensors`."""
    parts = [torch.empty_like(tensor) for tensor in tensors]
    unflatten(vector, parts)
    return parts


def load_weights(network: nn.Module, file: Path) -> None:
    """Loads a safetensors file into `network`, and refuses values that are not finite."""
    with reading(file):
        weights = safetensors.torch.load_file(file)
        check_finite(value.float().numpy() for value in weights.values())
        network.load_state_dict(weights)
