"""Training only a part of a model. The rest is held in buffers that no state lists.

So `parameters()` and the flat weights hold just what trains, and all that optimises, sends, clips or noises them
need not know of the rest.
"""

from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from fedsmear.models.lora import LowRank, adapt
from fedsmear.models.weights import FlatModule, flatten, unflatten


def restrict(model: FlatModule, trained: Collection[str], adapted: Collection[str], rank: int | None) -> None:
    """Freezes all of a model but the tensors named in `trained`, and gives the layers in `adapted` LoRA."""
    model.whole = sum(parameter.numel() for parameter in model.parameters())
    for name in adapted if rank else ():
        adapt(model.get_submodule(name), rank or 0)
    stored, trained = model.state_dict(keep_vars=True), set(trained)
    for prefix, module in model.named_modules():
        tensors = chain(module.named_parameters(prefix, False, False), module.named_buffers(prefix, False, False))
        for name, tensor in list(tensors):
            own = name.rpartition(".")[2]
            if name in trained or (isinstance(module, LowRank) and own == "up"):
                tensor.requires_grad_(isinstance(tensor, nn.Parameter))
            elif name in stored and tensor.is_floating_point():
                delattr(module, own)
                module.register_buffer(own, tensor.detach(), persistent=False)
                model.frozen_names.append(name)


def _frozen(model: FlatModule) -> Iterator[Tensor]:
    return map(model.get_buffer, model.frozen_names)


def frozen_weights(model: FlatModule) -> np.ndarray:
    """A copy of all that `restrict` has frozen, as one float32 vector."""
    return flatten([*_frozen(model)])


def load_frozen(model: FlatModule, frozen: np.ndarray) -> None:
    """Takes on what `frozen_weights` gave."""
    unflatten(frozen, [*_frozen(model)])


@torch.no_grad()
def merge_into(whole: nn.Module, restricted: nn.Module) -> None:
    """Gives an ordinary model all the weights of a restricted one, with LoRA's changes added in."""
    for name, tensor in chain(whole.named_parameters(), whole.named_buffers()):
        tensor.copy_(attrgetter(name)(restricted))
