"""Smear augmentation, a batch at a time, on standardised images."""

import numpy as np
import torch
from torch.nn import functional

from fedsmear.configs.schema import AugmentSettings

# A larger patch would often hide the one parasite that the label is about.
ERASED_SIDE = (0.05, 0.15)


def augment(images: torch.Tensor, settings: AugmentSettings, rng: np.random.Generator) -> torch.Tensor:
    if not settings.enabled:
        return images
    images = _recolour(_warp(images, settings, rng), settings.colour, rng)
    if settings.noise:
        level = settings.noise * rng.random((len(images), 1, 1, 1), dtype=np.float32)
        generator = torch.Generator(images.device).manual_seed(int(rng.integers(2**62)))
        noise = torch.randn(images.shape, generator=generator, device=images.device)
        images = images + _like(images, level) * noise
    return _erase(images, settings.erasing, rng)


def restain(images: torch.Tensor, settings: AugmentSettings, rng: np.random.Generator) -> torch.Tensor:
    """For the detector's crops, which were already turned together with their boxes."""
    return _recolour(images, settings.colour, rng) if settings.enabled else images


def _like(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(values, dtype=images.dtype, device=images.device)


def _warp(images: torch.Tensor, settings: AugmentSettings, rng: np.random.Generator) -> torch.Tensor:
    """Flips, rotation, zoom, shear and shift in one resampling."""
    count = len(images)
    angle = np.radians(rng.uniform(-settings.rotation, settings.rotation, count))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    zoom = 1 + settings.affine * rng.uniform(-1, 1, (count, 1, 1))
    shear = np.eye(2) + settings.affine / 4 * rng.uniform(-1, 1, (count, 2, 2))
    flips = rng.choice([-1, 1], (count, 1, 2)) if settings.flips else 1
    shift = settings.affine / 2 * rng.uniform(-1, 1, (count, 2, 1))
    matrices = np.concatenate([rotation @ shear * zoom * flips, shift], axis=2)
    grid = functional.affine_grid(_like(images, matrices), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolour(images: torch.Tensor, strength: float, rng: np.random.Generator) -> torch.Tensor:
    """Another stain and lamp: mixed channels, contrast and brightness."""
    count = len(images)
    mixing = np.eye(3) + strength / 3 * rng.standard_normal((count, 3, 3))
    contrast = np.exp(strength * rng.standard_normal((count, 1, 1)))
    brightness = strength / 3 * rng.standard_normal((count, 1, 1))
    mixed = torch.baddbmm(_like(images, brightness), _like(images, mixing * contrast), images.flatten(2))
    return mixed.view(images.shape)


def _erase(images: torch.Tensor, probability: float, rng: np.random.Generator) -> torch.Tensor:
    size = images.shape[-1]
    for index in np.flatnonzero(rng.random(len(images)) < probability):
        height, width = np.ceil(size * rng.uniform(*ERASED_SIDE, 2)).astype(int)
        top, left = rng.integers(size - height + 1), rng.integers(size - width + 1)
        images[int(index), :, top : top + height, left : left + width] = 0
    return images
