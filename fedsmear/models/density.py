"""Images as optical densities, in which dyes add up and a lamp or a camera's gain is a constant.

Each image is normalised by itself, with operations that ONNX has. All tensors are (batch, 3, height, width).
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedsmear.models.architecture import Architecture

FLARE = 8.0  # levels of stray light, which keep the density of black finite
BLACK = 0.15  # of the brightest value
PLASMA = 0.25  # how much paler than a cut-out cell its black surround is made, in density
FAINT_GAIN = 9.0  # brings a ring's speck to the range that pretrained filters expect
COARSE = 4  # pixels a side of the blocks in which nuclei are sought


def density(pixels: Tensor) -> Tensor:
    """Optical density from levels of 0 to 255."""
    return -torch.log((pixels + FLARE) / (255 + FLARE))


def transmitted(stain: Tensor) -> Tensor:
    """Levels from optical density: the inverse of `density`."""
    return (255 + FLARE) * torch.exp(-stain) - FLARE


def surround(pixels: Tensor) -> Tensor:
    """(batch, 1, height, width): 1 on black that reaches the edge, and on its smeared rim. Dark spots inside stay."""
    top = pixels.amax(1, keepdim=True)
    lit = (top > BLACK * top.amax((2, 3), keepdim=True)).float()
    across, down = lit.cumsum(3), lit.cumsum(2)
    outside = (across == 0) | (down == 0) | (across == across[..., -1:]) | (down == down[..., -1:, :])
    return _widened(_widened(outside.float(), 3) * (1 - lit), 2)


def _widened(mask: Tensor, reach: int) -> Tensor:
    """A dilation by a square. Sums of shifted copies are many times quicker on a CPU than max pooling."""
    height, width = mask.shape[2:]
    padded = functional.pad(mask, (reach,) * 4)
    rows = torch.stack([padded[..., start : start + height, :] for start in range(2 * reach + 1)]).amax(0)
    return torch.stack([rows[..., start : start + width] for start in range(2 * reach + 1)]).amax(0)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True).clamp(min=1)


def _high_level(values: Tensor) -> Tensor:
    """Each channel's mean of what lies above its mean, twice over: a high quantile that needs no sorting."""
    level = values.mean((2, 3), keepdim=True)
    for _ in range(2):
        above = _above(values, level)
        level = ((values * above).sum((2, 3), keepdim=True) + 1e-3 * level) / (above.sum((2, 3), keepdim=True) + 1e-3)
    return level


def _above(values: Tensor, level: Tensor) -> Tensor:
    """A steep ramp and not a step, so that rounding in another runtime cannot move a whole pixel across it."""
    return (100 * (values - level) + 0.5).clamp(0, 1)


def densest(stain: Tensor) -> Tensor:
    """(batch, 3, 1, 1): the mean density of the most stained matter, such as a nucleus."""
    grey = stain.mean(1, keepdim=True)
    return _mean(stain, _above(grey, _high_level(grey))).clamp(min=0)


def nuclei(stain: Tensor) -> Tensor:
    """From 0 to 1, how much each pixel looks like the image's nuclei. Give it an image that has been made coarse.

    A nucleus's dyes absorb red and green light, and haemoglobin green and blue, so even dense red cells stay out.
    """
    azure = (stain[:, :1] + stain[:, 1:2] - stain[:, 2:]).clamp(min=0)
    return ((azure / (_high_level(azure) + 1e-3) - 0.5) / 0.3).clamp(0, 1)


def nuclei_in(images: Tensor, architecture: Architecture, side: int) -> Tensor:
    """(batch, 1, side, side): weights with a mean of 1, which lie on the nuclei in a backbone's input."""
    mean, std = images.new_tensor([architecture.mean, architecture.std])[..., None, None]
    stain = -images if architecture.image.colour == "faint" else -(images * std + mean).clamp(min=1e-3).log()
    found = functional.interpolate(nuclei(functional.avg_pool2d(stain, COARSE)), COARSE * int(side), mode="bilinear")
    weights = functional.avg_pool2d(found, COARSE) + 1e-3
    return weights / weights.mean((2, 3), keepdim=True)


def above_white(pixels: Tensor, plasma: Tensor | float = PLASMA) -> Tensor:
    """Density that is 0 at the image's own white. A black surround becomes plasma, so a cut-out cell looks boxed."""
    black = surround(pixels)
    levels = density(pixels + black * (_mean(pixels, 1 - black) - pixels)) - black * plasma
    return levels + _high_level(-levels[..., ::2, ::2])


def levelled(stain: Tensor, colour: str) -> Tensor:
    """Densities on a scale that is the same in every stain. `colour` is `faint`, `dense` or `nuclear`."""
    if colour == "faint":  # a fixed gain, since scaling would blow up an empty cell. What is paler hardly counts
        return (FAINT_GAIN * (stain - stain.mean((2, 3), keepdim=True))).clamp(min=-0.5)
    if colour == "nuclear":  # half of the nuclei's hue stays: a channel that they hardly absorb must not be blown up
        coarse = functional.avg_pool2d(stain, COARSE)
        level = _mean(coarse, nuclei(coarse)).clamp(min=0)
        return stain / ((level + level.mean(1, keepdim=True)) / 2 + 0.1)
    return stain / (densest(stain) + 0.1)


def as_input(stain: Tensor, architecture: Architecture) -> Tensor:
    """Levelled densities as a pretrained backbone takes them."""
    if architecture.image.colour == "faint":
        return -stain
    mean, std = stain.new_tensor([architecture.mean, architecture.std])[..., None, None]
    return (torch.exp(-stain.clamp(min=-0.3)) - mean) / std


def zoomed(stain: Tensor, zoom: float) -> Tensor:
    """The central `zoom` of each side, at the same size. Beyond the image lies plasma."""
    if zoom == 1:
        return stain
    line = zoom * ((2 * torch.arange(size := stain.shape[-1], device=stain.device) + 1) / size - 1)
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1).expand(stain.shape[0], -1, -1, -1)
    return functional.grid_sample(stain, grid, align_corners=False)


def contrast(pixels: Tensor) -> Tensor:
    """(batch,): how far the densest 2% of an image lie above its median, in the channel where that is most, up to 1.

    It is high where there is a nucleus, and low for a red cell, with or without a parasite.
    """
    levels = density(pixels).where(surround(pixels) == 0, torch.nan).flatten(2)
    high, middle = levels.nanquantile(levels.new_tensor([0.98, 0.5]), dim=2)
    return (high - middle).amax(1).nan_to_num().clamp(max=1)
