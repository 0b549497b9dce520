"""Quicker ways to compute three layers on a CPU, for the small maps of a cell's image.

- At 64 pixels a ResNet ends on maps of 4 x 4 and 2 x 2. There a third to a half of a kernel lies on padding, and
  torch's kernels run at a fraction of their speed. One matrix product for each tap of the kernel skips the padding.
- oneDNN has no quick weight gradient for a depthwise kernel wider than 3, such as ConvNeXt's. Two products give it.
- In float32, linear layers go to MKL, which runs at half speed on AMD's cores. As 1 x 1 convolutions they go
  to oneDNN.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Beyond these, torch's own kernels are as fast or faster.
WIDEST_MAP = 4
FEWEST_CHANNELS = 128
MOST_DEPTHWISE_BYTES = 288  # in one channel of one map: 12 x 12 in bfloat16
FEWEST_ROWS = 256  # for a linear layer
ONEDNN_BATCH = 16  # on one thread, torch gives a 1 x 1 convolution of fewer images back to MKL

Pair = tuple[int, int]
Index = tuple[Any, ...]
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
_AS_WRITTEN = ContextVar("as_written", default=False)


@contextmanager
def as_written() -> Iterator[None]:
    """Suspends `CpuKernels`, whose maps have their channels last, for code that may call `.view` on one."""
    token = _AS_WRITTEN.set(True)
    try:
        yield
    finally:
        _AS_WRITTEN.reset(token)


class CpuKernels(TorchFunctionMode):
    """Holds within a `with` block, for this thread. Per-sample gradients and exports must stay outside it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and not _AS_WRITTEN.get() and _suits_linear(*args):
            return _as_convolution(*args)
        if func is torch.conv2d and len(args) == 7 and not _AS_WRITTEN.get():
            images, weight, bias, stride, padding, *_ = args
            if _suits(*args):
                images = _autocast(images).permute(0, 2, 3, 1)
                maps = _ByTaps.apply(images, weight.permute(0, 2, 3, 1).contiguous(), stride, padding)
                return (maps if bias is None else maps + bias).to(images.dtype).permute(0, 3, 1, 2)
            if _suits_depthwise(*args):
                return _Depthwise.apply(*map(_autocast, (images, weight, bias)), stride, padding)
        return func(*args, **(kwargs or {}))


def kernels_for(device: torch.device) -> AbstractContextManager[Any]:
    """`CpuKernels` on a CPU. A GPU has no use for it, and would wait for Python at every call."""
    return CpuKernels() if device.type == "cpu" else nullcontext()


def _suits(images: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    return (
        images.is_cpu
        and (groups, dilation, type(stride), type(padding)) == (1, (1, 1), tuple, tuple)
        and min(weight.shape[:2]) >= FEWEST_CHANNELS
        and all(0 < side <= WIDEST_MAP for side in map(_side, images.shape[2:], weight.shape[2:], stride, padding))
    )


def _suits_depthwise(
    images: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    return (
        torch.is_grad_enabled()
        and weight.requires_grad
        and images.is_cpu
        and (images.ndim, dilation, type(stride), type(padding)) == (4, (1, 1), tuple, tuple)
        and groups == images.shape[1] == len(weight)
        and weight.shape[3] > 3
        and math.prod(images.shape[2:]) * _autocast(weight).itemsize <= MOST_DEPTHWISE_BYTES
    )


def _suits_linear(rows: Tensor, weight: Tensor, bias: Any) -> bool:
    return (
        rows.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and weight.ndim == 2
        and math.prod(rows.shape[:-1]) >= FEWEST_ROWS
    )


def _autocast(values: Any) -> Any:
    on = values is not None and torch.is_autocast_enabled("cpu")
    return values.to(torch.get_autocast_dtype("cpu")) if on else values


def _as_convolution(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    *shape, width = rows.shape
    maps = rows.reshape(math.gcd(math.prod(shape), ONEDNN_BATCH), -1, 1, width).permute(0, 3, 1, 2)
    return torch.conv2d(maps, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*shape, len(weight))


def _side(size: int, kernel: int, stride: int, padding: int) -> int:
    return (size + 2 * padding - kernel) // stride + 1


def _reach(size: int, kernel: int, stride: int, padding: int) -> Iterator[tuple[slice, int, slice]]:
    """Along one axis, for each tap that is not always on padding: what it reads, the tap, and what it writes."""
    for tap in range(kernel):
        read = range(tap - padding, tap - padding + stride * _side(size, kernel, stride, padding), stride)
        if used := [place for place, source in enumerate(read) if 0 <= source < size]:
            yield slice(read[used[0]], read[used[-1]] + 1, stride), tap, slice(used[0], used[-1] + 1)


def _taps(images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Iterator[tuple[Index, ...]]:
    for down, across in product(*map(_reach, images.shape[1:3], weight.shape[1:3], stride, padding)):
        yield tuple((slice(None), *place) for place in zip(down, across, strict=True))


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. In float32 with AVX-512, oneDNN's is twice as quick as MKL's on AMD's cores."""
    if not (_HAS_AVX512 and rows.dtype == torch.float32 and rows.numel()):
        return rows @ weight.T
    # A weight with gaps takes a thousand times as long. Either order will do, so it keeps its own.
    dense = weight.contiguous() if weight.stride(1) == 1 else weight.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(rows, dense, None, "none", [], "")


class _ByTaps(torch.autograd.Function):
    """Channels come last. Autograd's own backward would fill a whole weight with zeros for every tap.

    Products are taken in the images' precision, and summed in the weight's.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        sides = map(_side, images.shape[1:3], weight.shape[1:3], stride, padding)
        maps, weight = weight.new_zeros(len(images), *sides, len(weight)), weight.to(images.dtype)
        context.save_for_backward(images, weight)
        context.taps = list(_taps(images, weight, stride, padding))
        for read, tap, written in context.taps:
            maps[written].add_(_product(images[read].contiguous(), weight[tap]))
        return maps

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        images, weight = context.saved_tensors
        by_images, by_weight = gradient.new_zeros(images.shape), gradient.new_zeros(weight.shape)
        gradient = gradient.to(images.dtype)
        for read, tap, written in context.taps:
            part = gradient[written].contiguous()
            by_images[read].add_(_product(part, weight[tap].T))
            by_weight[tap] = _product(part.flatten(0, 2).T, images[read].flatten(0, 2).T)
        return by_images, by_weight, None, None


class _Depthwise(torch.autograd.Function):
    """Torch's own depthwise convolution, but for the weight's gradient."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Any, stride: Pair, padding: Pair) -> Tensor:
        context.save_for_backward(images, weight)
        context.steps = stride, padding
        return torch.conv2d(images, weight, bias, stride, padding, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        (images, weight), (wants_images, _, wants_bias, *_) = context.saved_tensors, context.needs_input_grad
        options = None, *context.steps, (1, 1), False, (0, 0), len(weight), (wants_images, False, False)
        by_images = torch.ops.aten.convolution_backward(gradient, images, weight, *options)[0]
        # For each channel, every place read against every place written. A tap's gradient sums the pairs that it joins.
        read, written = (each.permute(0, 2, 3, 1).flatten(0, 2).T.contiguous() for each in (images, gradient))
        pairs = read.unflatten(1, (len(images), -1)).mT @ written.unflatten(1, (len(images), -1))
        by_weight = pairs.flatten(1) @ _joins(images.shape[2:], weight.shape[2:], *context.steps, pairs.dtype)
        return by_images, by_weight.view(weight.shape), gradient.sum((0, 2, 3)) if wants_bias else None, None, None


@cache
def _joins(size: Pair, kernel: Pair, stride: Pair, padding: Pair, dtype: torch.dtype) -> Tensor:
    """(places read x places written, taps): 1 where the tap joins the two places."""
    places = torch.eye(math.prod(size), dtype=dtype).view(-1, 1, *size)
    return functional.unfold(places, kernel, 1, padding, stride).mT.flatten(0, 1)
