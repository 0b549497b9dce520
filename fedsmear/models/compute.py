"""Where a network runs, and in which precision."""

import torch
from torch import nn

from fedsmear.errors import UserError
from fedsmear.models.weights import FlatModule


def choose_device(wanted: str = "auto") -> torch.device:
    """The device for `auto`, `cpu` or `cuda`. Choosing CUDA also sets its arithmetic, for the whole process."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but torch finds no CUDA device. Use device=cpu.")
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # In TF32 an image's gradient depends on the size of its batch, by more than the margin of private clipping.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda")


def low_precision(network: FlatModule) -> torch.dtype | None:
    """The 16-bit type in which this network trains faster here, if there is one."""
    if network.device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    modules = list(network.modules())
    depthwise = any(isinstance(module, nn.Conv2d) and module.groups > 1 for module in modules)
    batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in modules)
    # MobileNet-style blocks run at half the speed in bfloat16 on a CPU.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() and not (depthwise and batch_norm) else None
