"""The embedded runtime: a Flower grid whose nodes are threads of this process."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count
from typing import Self

import torch
from flwr.app import Message

from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.stopping import obey
from fedsmear.transport.apps import Endpoint, client_app
from fedsmear.transport.grid import COORDINATOR, BaseGrid, context_of

RUN_ID = 1
FIRST_NODE = COORDINATOR + 1


class EmbeddedGrid(BaseGrid):
    """A grid of labs that work side by side, a core each: that is faster than one at a time on all cores."""

    def __init__(self, gates: Sequence[Endpoint], side_by_side: bool = True, workers: int | None = None) -> None:
        super().__init__(RUN_ID, {gate.name: node for node, gate in enumerate(gates, FIRST_NODE)})
        reuse_freed_memory()
        self._app = client_app(lambda node: gates[node - FIRST_NODE])
        self._longest = dict.fromkeys(self.nodes.values(), 0.0)
        self._ids = count()
        self._pending: dict[str, Future[Message]] = {}
        self._threads_before = torch.get_num_threads()
        self._lanes = (workers or min(len(gates), usable_cores())) if side_by_side else 1
        self._called_off = threading.Event()
        lane = (max(1, usable_cores() // self._lanes), self._called_off)
        self._pool = ThreadPoolExecutor(self._lanes, "lab", _open_lane, lane)
        # A given number of workers is a limit.
        self._spare = self._pool if workers else ThreadPoolExecutor(self._lanes, "lab", _open_lane, lane)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._called_off.set()  # after Ctrl-C or one lab's failure, others may be in mid-round
        self._pool.shutdown(cancel_futures=True)
        self._spare.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        numbered = {str(next(self._ids)): message for message in messages}
        # The slowest labs go first, so that no core waits for one of them at the end of a round.
        queue = sorted(numbered.items(), key=lambda item: -self._longest[item[1].metadata.dst_node_id])
        # The fifth lab on two cores shares them from the start: in a turn of its own it would leave one idle.
        in_turns = len(queue) - len(queue) % self._lanes or len(queue)
        for place, (key, message) in enumerate(queue):
            message.metadata.__dict__["_message_id"] = key  # a SuperLink's job, so it has no setter
            self._pending[key] = (self._pool if place < in_turns else self._spare).submit(self._deliver, message)
        return list(numbered)

    def _deliver(self, message: Message) -> Message:
        node, started = message.metadata.dst_node_id, time.monotonic()
        reply = self._app(message, context_of(RUN_ID, node))
        self._longest[node] = max(0.9 * self._longest[node], time.monotonic() - started)
        return reply

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = {key: self._pending[key] for key in message_ids if key in self._pending}
        wait(asked.values(), timeout=0.2, return_when=FIRST_COMPLETED)
        return [self._pending.pop(key).result() for key, future in asked.items() if future.done()]


def _open_lane(threads: int, called_off: threading.Event) -> None:
    obey(called_off)
    torch.get_num_threads()  # a thread's first call resets its count, so get that over with
    torch.set_num_threads(threads)
