"""The Ray runtime: the same ClientApp in Ray actors, on this machine or on a cluster.

A worker keeps nothing that must last. While it answers a message it calls back to the driver, which is the process
that runs the study, for all that a lab reads or writes. So a lost worker's messages can simply be sent to another.
"""

import heapq
import logging
import os
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from flwr.app import Message
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from fedsmear.configs.federation import RaySettings
from fedsmear.errors import UserError, brief
from fedsmear.machine import usable_cores
from fedsmear.progress import say
from fedsmear.stopping import resume_hint
from fedsmear.transport.embedded import FIRST_NODE, RUN_ID
from fedsmear.transport.grid import BaseGrid
from fedsmear.transport.ray_worker import GateMaker, Outcome, Runner
from fedsmear.version import __version__

SPARE_TRIES = 2  # of a message, beyond one at each worker. It may itself be what kills them
START_SECONDS = 300  # for a first worker, on a cluster that is busy
STRAGGLER_SECONDS = 10  # for the others, which may also join later


@dataclass
class _Delivery:
    """A message on its way. `records` is what the lab's calls are made on, however many workers it takes."""

    message: Message
    records: object
    losses: int = 0


def _actor_class() -> Any:
    class LabWorker:
        """Defined here so that Ray sends it whole, and it runs on a node that lacks fedsmear."""

        def describe(self) -> tuple[str, str | None]:
            try:
                from fedsmear.version import __version__ as version
            except ImportError:
                return ray.util.get_node_ip_address(), None
            return ray.util.get_node_ip_address(), version

        def start(self, make_runner: bytes) -> None:
            self.runner = cloudpickle.loads(make_runner)()

        def answer(self, *arguments: Any) -> Any:
            return self.runner.answer(*arguments)

        def resume(self, *arguments: Any) -> Any:
            return self.runner.resume(*arguments)

    return ray.remote(LabWorker)


class _Worker:
    """A Ray actor, and the driver's thread that talks to it."""

    def __init__(self, actor: Any, make_runner: bytes) -> None:
        self._actor, self.thread = actor, ThreadPoolExecutor(1, "ray")
        self.started = self.thread.submit(self._start, make_runner)

    def _start(self, make_runner: bytes) -> None:
        node, version = ray.get(self._actor.describe.remote())
        mend = f"Install fedsmear {__version__} with its extras there, and start Ray from that environment."
        if version != __version__:
            raise UserError(f"The Ray node {node} has {f'fedsmear {version}' if version else 'no fedsmear'}. {mend}")
        try:
            ray.get(self._actor.start.remote(make_runner))
        except RayTaskError as error:
            raise UserError(f"The Ray node {node} cannot run a lab ({brief(error.cause)}). {mend}") from error

    def deliver(self, delivery: _Delivery, deal: int) -> Message:
        """The reply. Only this thread makes the lab's calls, so a worker that is given up can write nothing."""
        step = ray.get(self._actor.answer.remote(delivery.message, deal))
        while not isinstance(step, Message):
            function, *arguments = step
            try:
                outcome: Outcome = function(delivery.records, *arguments), None
            except Exception as error:
                outcome = None, error
            step = ray.get(self._actor.resume.remote(outcome))
        return step

    def kill(self) -> None:
        """Ends the actor. What its thread still has to send then fails at once."""
        ray.kill(self._actor)


class RayGrid(BaseGrid):
    """A grid of labs in Ray actors. A lab stays with one worker until a worker is lost or joins."""

    def __init__(
        self, sizes: Mapping[str, int], maker: GateMaker, records_of: Callable[[int], object], settings: RaySettings
    ) -> None:
        """`sizes` are the labs' shares of the work. `records_of` is called with a lab's number, once a message."""
        super().__init__(RUN_ID, {name: node for node, name in enumerate(sizes, FIRST_NODE)})
        self._sizes, self._records_of, self._settings = list(sizes.values()), records_of, settings
        self._make_runner = cloudpickle.dumps(partial(Runner, maker, settings.cpus))
        self._workers: list[_Worker] = []  # those that are starting too
        self._dealt_to: list[_Worker] = []
        self._homes: dict[int, _Worker] = {}
        self._deal, self._ids = 0, count()
        self._finished = SimpleQueue[tuple[_Delivery, _Worker, Future[Message]]]()
        self._replies: dict[str, Message] = {}
        with ExitStack() as self._cleanup:
            self._start_ray()
            if not (places := self._places()):
                raise _fault("Ray has no machine with that many ray.cpus and ray.gpus. Lower them.")
            self._actors = _actor_class().options(
                num_cpus=settings.cpus, num_gpus=settings.gpus, scheduling_strategy="SPREAD", enable_task_events=False
            )
            for _ in range(min(places, len(sizes))):
                self._hire()
            self._ready()
            wait([worker.started for worker in self._workers], STRAGGLER_SECONDS)
            self._cleanup = self._cleanup.pop_all()

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start_ray(self) -> None:
        """Ray asks cloud metadata addresses about the machine, unless its home says that it is a cluster already."""
        home, address = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())), self._settings.address
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        local: dict[str, Any] = {"num_cpus": usable_cores(), "include_dashboard": False}
        local["object_spilling_directory"] = str(home / "spilled")  # Ray's own folder is open to every user
        # At Ray's low priority for workers, each call to the driver would wait for all else on the machine.
        with patch.dict(os.environ, {} if address else {"HOME": str(home), "RAY_worker_niceness": "0"}):
            self._cleanup.callback(ray.shutdown)
            try:
                if (head := urlsplit(f"//{address or ''}")).port:  # Ray itself would try for over ten minutes
                    socket.create_connection((head.hostname, head.port), timeout=10).close()
                ray.init(
                    address or "local",
                    logging_level=logging.ERROR,
                    log_to_driver=False,  # a lab's errors are in its own errors.log
                    **({} if address else local),
                )
            except (OSError, ValueError, RuntimeError) as error:
                raise _fault(
                    f"Cannot reach Ray at {address or 'this machine'}: {brief(error).removesuffix('.')}."
                    + " Start the cluster, and run fedsmear on one of its nodes." * bool(address)
                ) from error

    def _places(self) -> int:
        """How many workers the nodes that are alive have room for."""
        needs = {"CPU": self._settings.cpus, "GPU": self._settings.gpus}
        return sum(
            min(int(node["Resources"].get(name, 0) / need) for name, need in needs.items() if need)
            for node in ray.nodes()
            if node["Alive"]
        )

    def _hire(self) -> None:
        self._workers.append(worker := _Worker(self._actors.remote(), self._make_runner))
        self._cleanup.callback(worker.thread.shutdown, cancel_futures=True)
        self._cleanup.callback(worker.kill)

    def _ready(self) -> list[_Worker]:
        """The workers that have started. It waits for one, for as long as one may come."""
        end = time.monotonic() + START_SECONDS
        while True:
            ready = [worker for worker in self._workers if worker.started.done()]
            for worker in ready:
                if isinstance(error := worker.started.exception(), UserError):
                    raise _fault(str(error)) from error
                if error:  # not replaced, or a worker that cannot start would be tried for ever
                    self._workers.remove(worker)
            if ready := [worker for worker in ready if worker in self._workers]:
                return ready
            if not (self._workers and self._places()):
                raise _fault("No Ray node is left that can run a lab. Start one.")
            if time.monotonic() > end:
                raise _fault(f"Ray has started no worker in {START_SECONDS} s. See what `ray status` says is in use.")
            time.sleep(0.2)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        numbered = {str(next(self._ids)): message for message in messages}
        self._deal_labs()
        for key, message in numbered.items():
            message.metadata.__dict__["_message_id"] = key  # a SuperLink's job, so it has no setter
            self._send(_Delivery(message, self._records_of(message.metadata.dst_node_id - FIRST_NODE)))
        return list(numbered)

    def _deal_labs(self) -> None:
        """If the workers have changed, gives each lab, from the largest, to the one with the least work so far."""
        if (ready := self._ready()) != self._dealt_to:
            self._dealt_to, self._deal = ready, self._deal + 1
            loads = [(0, place) for place in range(len(ready))]
            for node, size in sorted(enumerate(self._sizes, FIRST_NODE), key=lambda pair: -pair[1]):
                load, place = loads[0]
                self._homes[node] = ready[place]
                heapq.heapreplace(loads, (load + max(size, 1), place))

    def _send(self, delivery: _Delivery) -> None:
        worker = self._homes[delivery.message.metadata.dst_node_id]
        reply = worker.thread.submit(worker.deliver, delivery, self._deal)
        reply.add_done_callback(lambda done: self._finished.put((delivery, worker, done)))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with suppress(Empty):
            self._take(*self._finished.get(timeout=0.2))
            for _ in range(self._finished.qsize()):
                self._take(*self._finished.get())
        return [self._replies.pop(key) for key in self._replies.keys() & message_ids]

    def _take(self, delivery: _Delivery, worker: _Worker, done: Future[Message]) -> None:
        """Keeps a reply or, if its worker is lost, sends the message to another."""
        if not isinstance(error := done.exception(), RayError) or isinstance(error, RayTaskError):
            self._replies[delivery.message.metadata.message_id] = done.result()
            return
        delivery.losses += 1
        if delivery.losses > len(self._workers) + SPARE_TRIES:
            raise _fault("Ray's workers keep dying. If they lack memory, raise ray.cpus so that a node runs fewer.")
        if worker in self._workers:
            say("A Ray worker was lost. Its labs start their step again on another.")
            worker.kill()
            self._workers.remove(worker)
            self._hire()  # it starts as soon as any node has room
        self._deal_labs()
        self._send(delivery)


def _fault(text: str) -> UserError:
    """An error of the cluster, with how to go on: all that the study has done is kept."""
    return UserError(f"{text}\n{resume_hint(threading.current_thread())}".strip())
