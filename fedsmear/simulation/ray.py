"""Simulated labs on Ray, with their images in its object store."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedsmear.client.gate import Gate
from fedsmear.client.lab import LocalDataset
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.errors import UserError
from fedsmear.files import make_folder
from fedsmear.simulation.dataset import FederatedDataset
from fedsmear.simulation.labs import gates_for, simulated_labs
from fedsmear.transport.ray import RayGrid


class SharedPixels(PixelCache):
    """The cache as one array in Ray's object store, which actors on a machine read without copying."""

    def __init__(self, cache: PixelCache, rows: int) -> None:
        self._images = [cache.band(row) for row in range(rows)]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._images[row] for row in rows])

    def size(self, row: int) -> tuple[int, int]:
        height, width, _ = self._images[row].shape
        return width, height

    def band(self, row: int, top: int = 0, bottom: int | None = None) -> np.ndarray:
        return self._images[row][top:bottom]


def ray_grid(dataset: FederatedDataset, stores: Path) -> RayGrid:
    """The grid of the data set's labs, which keep their records in `stores`."""
    pixels = SharedPixels(dataset.images.cache, len(dataset.images))
    keys = {name: os.urandom(32) for name in dataset.spec.labs}
    local = {
        name: replace(held, splits={split: replace(own, cache=pixels) for split, own in held.splits.items()})
        for name, held in dataset.local_datasets().items()
    }
    make_folder(stores, 0o700)
    return RayGrid(partial(_gates, dataset.settings, stores, keys), local, dataset.settings.ray)


def _gates(
    settings: Settings, stores: Path, keys: Mapping[str, bytes], local: Mapping[str, LocalDataset]
) -> list[Gate]:
    if not stores.is_dir():
        raise UserError(f"A Ray worker cannot see {stores}. Put the run on a shared file system.")
    return gates_for(simulated_labs(settings, local, stores, keys), settings)
