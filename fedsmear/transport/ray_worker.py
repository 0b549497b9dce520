"""What runs in a Ray actor: the ClientApp, which pauses whenever a lab needs something of the driver."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any

from flwr.app import Message

from fedsmear.machine import reuse_freed_memory
from fedsmear.transport.apps import Endpoint, client_app
from fedsmear.transport.embedded import FIRST_NODE, RUN_ID, start_worker
from fedsmear.transport.grid import context_of

AtDriver = Callable[..., Any]  # `at_driver(function, *arguments)` is `function(records, *arguments)`, run there
GateMaker = Callable[[int, AtDriver], Endpoint]  # from a lab's number
Step = Message | tuple[Any, ...]  # the reply, or a function and its arguments for the driver
Outcome = tuple[Any, Exception | None]  # what such a function returned, or raised


class Runner:
    """Answers one message at a time. An actor cannot call its driver, so it returns each call and is then resumed."""

    def __init__(self, maker: GateMaker, threads: int) -> None:
        reuse_freed_memory()
        self._maker, self._app = maker, client_app(self._gate)
        self._gates: dict[int, Endpoint] = {}
        self._deal = 0
        self._steps = SimpleQueue[Future[Message] | tuple[Any, ...]]()
        self._outcomes = SimpleQueue[Outcome]()
        self._thread = ThreadPoolExecutor(1, "lab", start_worker, (threads, Event()))

    def answer(self, message: Message, deal: int) -> Step:
        """Begins on a message. `deal` changes when labs move, after which a gate's memory may be out of date."""
        if deal != self._deal:
            self._gates, self._deal = {}, deal
        context = context_of(RUN_ID, message.metadata.dst_node_id)
        self._thread.submit(self._app, message, context).add_done_callback(self._steps.put)
        return self._next()

    def resume(self, outcome: Outcome) -> Step:
        """Goes on, with what the last call returned or raised."""
        self._outcomes.put(outcome)
        return self._next()

    def _next(self) -> Step:
        step = self._steps.get()
        return step.result() if isinstance(step, Future) else step

    def _gate(self, node: int) -> Endpoint:
        if node not in self._gates:
            self._gates[node] = self._maker(node - FIRST_NODE, self._at_driver)
        return self._gates[node]

    def _at_driver(self, *call: Any) -> Any:
        self._steps.put(call)
        value, error = self._outcomes.get()
        if error:
            raise error
        return value
