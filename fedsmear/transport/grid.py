"""What our Flower grids have in common."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Self

from flwr.app import Context, Error, Message, Metadata, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

COORDINATOR = 1  # the SuperLink's node id


def context_of(run_id: int, node: int) -> Context:
    """An empty context: all state lives in our own stores, which outlast a restart."""
    return Context(run_id, node, node_config={}, state=RecordDict(), run_config={})


class BaseGrid(Grid):
    """A Flower grid over named labs. A subclass pushes and pulls messages."""

    def __init__(self, run_id: int, nodes: dict[str, int], mask_keys: Mapping[str, str] | None = None) -> None:
        # Flower sets these only inside its own runners, and no message can be made without them.
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, run_id, COORDINATOR
        self._run, self.nodes, self.mask_keys = Run.create_empty(run_id), nodes, dict(mask_keys or {})

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None:
        """Lets go of the labs."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes.values())

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        waiting, started, replies = set(self.push_messages(messages)), time.monotonic(), list[Message]()
        while waiting and (timeout is None or time.monotonic() - started < timeout):
            replies += self.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies


def failure(message_id: str, reason: str) -> Message:
    """An error message that stands for a reply that will never come."""
    metadata = Metadata(0, "", COORDINATOR, COORDINATOR, message_id, "", time.time(), 0, SYSTEM_MESSAGE_TYPE)
    return Message(error=Error(0, reason), metadata=metadata)  # type: ignore[call-overload]
