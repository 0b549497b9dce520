"""The Ray runtime: the same ClientApp in the actor pool of Flower's simulation engine."""

import logging
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import ray
import torch
from flwr.app import Context, Message
from flwr.common.constant import PARTITION_ID_KEY
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

from fedsmear.client.app import client_app
from fedsmear.client.gate import Gate
from fedsmear.client.lab import LocalDataset
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.errors import UserError
from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.protocol.grid import context_of
from fedsmear.simulation.candid import gates_for
from fedsmear.simulation.embedded import FIRST_NODE, RUN_ID, EmbeddedGrid
from fedsmear.simulation.labs import simulated_labs
from fedsmear.simulation.world import FederatedDataset

_gates: dict[bytes, list[Gate]] = {}  # in an actor, which outlives a message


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


@dataclass(frozen=True)
class _Labs:
    """Sent with every message, so the images are only a reference."""

    settings: Settings
    stores: Path
    secrets: Mapping[str, bytes]
    dataset: Any

    def __call__(self, context: Context) -> Gate:
        study = next(iter(self.secrets.values()))
        if study not in _gates:
            reuse_freed_memory()
            torch.set_num_threads(self.settings.ray.cpus)
            if not self.stores.is_dir():
                raise UserError(f"A Ray worker cannot see {self.stores}. Put the run on a shared file system.")
            labs = simulated_labs(self.settings, ray.get(self.dataset), self.stores, self.secrets)
            _gates[study] = gates_for(labs, self.settings)
        return _gates[study][context.node_id - FIRST_NODE]


class RayGrid(EmbeddedGrid):
    def __init__(self, dataset: FederatedDataset, stores: Path) -> None:
        settings, self._cleanup = dataset.settings, ExitStack()
        secrets = {name: os.urandom(32) for name in dataset.spec.labs}
        pixels = SharedPixels(dataset.images.cache, len(dataset.images))
        local = {
            name: LocalDataset(
                {split: replace(own, cache=pixels) for split, own in held.splits.items()}, held.has_patient_ids
            )
            for name, held in dataset.local_datasets().items()
        }
        gates = [Gate(lab) for lab in simulated_labs(settings, local, stores, secrets)]  # makes the stores, once
        with self._cleanup:
            self._start_ray(settings)
            self._backend = RayBackend(
                {"client_resources": {"num_cpus": settings.ray.cpus, "num_gpus": settings.ray.gpus}}
            )
            labs = _Labs(settings, stores, secrets, ray.put(local))
            try:
                self._backend.build(lambda: client_app(labs))
            except ValueError as error:
                raise UserError("Ray has no machine with that many ray.cpus and ray.gpus. Lower them.") from error
            self._actors: list[Any] = list(self._backend.pool.pool) if self._backend.pool else []
            self._cleanup.callback(self._backend.terminate)
            self._cleanup = self._cleanup.pop_all()
        super().__init__(gates, workers=self._backend.num_workers)

    def _start_ray(self, settings: Settings) -> None:
        """Ray asks cloud metadata addresses about the machine, unless its home says that it is a cluster already."""
        home = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        logging.getLogger("flwr").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        local: dict[str, Any] = {"num_cpus": usable_cores(), "include_dashboard": False}
        with patch.dict(os.environ, HOME=str(home)):
            self._cleanup.callback(ray.shutdown)
            try:
                ray.init(
                    settings.ray.address or "local",
                    logging_level=logging.ERROR,
                    log_to_driver=False,  # a lab's errors are in its own errors.log
                    **({} if settings.ray.address else local),
                )
            except (ConnectionError, ValueError) as error:
                raise UserError(f"Cannot reach Ray at {settings.ray.address}: {error}") from error

    def _deliver(self, message: Message) -> Message:
        context = context_of(RUN_ID, message.metadata.dst_node_id)
        context.node_config[PARTITION_ID_KEY] = context.node_id
        return self._backend.process_message(message, context)[0]

    def __exit__(self, *_: object) -> None:
        if any(not answer.done() for answer in self._pending.values()):  # nobody waits for these any more
            logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it would report each as a crash
            for actor in self._actors:
                ray.kill(actor)
        super().__exit__()
        self._cleanup.close()
