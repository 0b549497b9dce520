"""The Ray runtime: the same ClientApp in the actor pool of Flower's simulation engine."""

import logging
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
import torch
from flwr.app import Message
from flwr.common.constant import PARTITION_ID_KEY
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

from fedsmear.configs.federation import RaySettings
from fedsmear.errors import UserError
from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.transport.apps import Endpoint, client_app
from fedsmear.transport.embedded import FIRST_NODE, RUN_ID, EmbeddedGrid
from fedsmear.transport.grid import context_of

_gates: dict[str, Sequence[Endpoint]] = {}  # in an actor, which outlives a message


@dataclass(frozen=True)
class _Labs:
    """Sent with every message, so the images are only a reference."""

    key: str
    threads: int
    make_gates: Callable[[Any], Sequence[Endpoint]]
    shared: Any

    def __call__(self, node: int) -> Endpoint:
        if self.key not in _gates:
            reuse_freed_memory()
            torch.set_num_threads(self.threads)
            _gates[self.key] = self.make_gates(ray.get(self.shared))
        return _gates[self.key][node - FIRST_NODE]


class RayGrid(EmbeddedGrid):
    """A grid of labs in Ray actors. Each actor calls `make_gates(shared)` once, with `shared` from the object store."""

    def __init__(self, make_gates: Callable[[Any], Sequence[Endpoint]], shared: Any, settings: RaySettings) -> None:
        gates, self._cleanup = make_gates(shared), ExitStack()  # here first, so that actors do not race to make files
        with self._cleanup:
            self._start_ray(settings)
            self._backend = RayBackend({"client_resources": {"num_cpus": settings.cpus, "num_gpus": settings.gpus}})
            labs = _Labs(secrets.token_hex(), settings.cpus, make_gates, ray.put(shared))
            try:
                self._backend.build(lambda: client_app(labs))
            except ValueError as error:
                raise UserError("Ray has no machine with that many ray.cpus and ray.gpus. Lower them.") from error
            self._actors: list[Any] = list(self._backend.pool.pool) if self._backend.pool else []
            self._cleanup.callback(self._backend.terminate)
            self._cleanup = self._cleanup.pop_all()
        super().__init__(gates, workers=self._backend.num_workers)

    def _start_ray(self, settings: RaySettings) -> None:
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
                    settings.address or "local",
                    logging_level=logging.ERROR,
                    log_to_driver=False,  # a lab's errors are in its own errors.log
                    **({} if settings.address else local),
                )
            except (ConnectionError, ValueError) as error:
                raise UserError(f"Cannot reach Ray at {settings.address}: {error}") from error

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
