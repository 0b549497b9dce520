"""The embedded runtime: a Flower grid whose nodes are threads of this process."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import count

import torch
from flwr.app import Message

from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.protocol.digests import shared_digests
from fedsmear.stopping import cancel_on
from fedsmear.transport.apps import Endpoint, client_app
from fedsmear.transport.grid import COORDINATOR, BaseGrid, context_of

RUN_ID = 1
FIRST_NODE = COORDINATOR + 1


class EmbeddedGrid(BaseGrid):
    """A grid of labs that work side by side, a core each: that is faster than one at a time on all cores."""

    def __init__(self, gates: Sequence[Endpoint], side_by_side: bool = True) -> None:
        super().__init__(RUN_ID, {gate.name: node for node, gate in enumerate(gates, FIRST_NODE)})
        reuse_freed_memory()
        self._app = client_app(lambda node: gates[node - FIRST_NODE])
        self._longest = dict.fromkeys(self.nodes.values(), 0.0)
        self._ids = count()
        self._pending: dict[str, Future[Message]] = {}
        self._done, self._arrival = set[str](), threading.Condition()
        self._threads_before = torch.get_num_threads()
        self._workers = min(len(gates), usable_cores()) if side_by_side else 1
        self._cancelled = threading.Event()
        setup = (max(1, usable_cores() // self._workers), self._cancelled)
        self._pool = ThreadPoolExecutor(self._workers, "lab", start_worker, setup)
        self._spare = ThreadPoolExecutor(self._workers, "lab", start_worker, setup)

    def __exit__(self, *_: object) -> None:
        self._cancelled.set()  # after Ctrl-C or one lab's failure, others may be in mid-round
        self._pool.shutdown(cancel_futures=True)
        self._spare.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        numbered = {str(next(self._ids)): message for message in messages}
        # The slowest labs go first, so that no core waits for one of them at the end of a round.
        queue = sorted(numbered.items(), key=lambda item: -self._longest[item[1].metadata.dst_node_id])
        # The fifth lab on two cores shares the last turn. Before or after that, one lab could be left to finish alone.
        in_turns = len(queue) - len(queue) % self._workers or len(queue)
        last_turn = None
        with shared_digests():
            for place, (key, message) in enumerate(queue):
                message.metadata.__dict__["_message_id"] = key  # a SuperLink's job, so it has no setter
                if place == in_turns - 1:
                    last_turn = self._pool.submit(lambda: None)
                pool, turn = (self._pool, None) if place < in_turns else (self._spare, last_turn)
                # The context has the call's objects.
                self._pending[key] = pool.submit(copy_context().run, self._deliver_in, turn, message)
                self._pending[key].add_done_callback(partial(self._arrive, key))
        return list(numbered)

    def _deliver_in(self, turn: Future[None] | None, message: Message) -> Message:
        if turn:
            turn.result()
        return self._deliver(message)

    def _deliver(self, message: Message) -> Message:
        node, started = message.metadata.dst_node_id, time.monotonic()
        reply = self._app(message, context_of(RUN_ID, node))
        self._longest[node] = max(0.9 * self._longest[node], time.monotonic() - started)
        return reply

    def _arrive(self, key: str, _: Future[Message]) -> None:
        with self._arrival:
            self._done.add(key)
            self._arrival.notify_all()

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = list(message_ids)
        with self._arrival:  # waiting on the futures themselves would lock every lab's for each reply
            done = self._arrival.wait_for(lambda: self._done.intersection(asked), timeout=0.2)
            self._done -= done
        return [self._pending.pop(key).result() for key in sorted(done, key=int)]


def start_worker(threads: int, cancelled: threading.Event) -> None:
    """Prepares a thread that runs labs."""
    cancel_on(cancelled)
    torch.get_num_threads()  # a thread's first call resets its count, so get that over with
    torch.set_num_threads(threads)
