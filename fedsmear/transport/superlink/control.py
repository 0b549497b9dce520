"""How `coordinator run` and `status` reach the running SuperLink: a socket inside the coordinator's private folder.

A call is one JSON frame, followed by raw frames for a message's parts. Nothing is pickled.
"""

import json
import os
import socket
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, Self

from flwr.app import Message
from flwr.proto.message_pb2 import Message as MessageHeader
from flwr.proto.message_pb2 import ObjectTree

from fedsmear.errors import Refusal, UserError
from fedsmear.faults import WRONG_SHAPE
from fedsmear.transport.grid import BaseGrid, failure
from fedsmear.transport.objects import MEGABYTE, TooLarge, deserialize, serialize
from fedsmear.transport.superlink.home import CoordinatorHome
from fedsmear.transport.superlink.registry import NodeRegistry

HOLD_SECONDS = 0.2
LONGEST_ADDRESS = 100  # bytes. A Unix socket's has room for 104 to 108
OPEN_FILES = Path("/proc/self/fd")


@contextmanager
def _address(desk: Path) -> Iterator[str]:
    """A name for the socket that is short enough, however long its folder's is. The folder still guards it."""
    if len(os.fsencode(desk)) <= LONGEST_ADDRESS:
        yield str(desk)
    elif OPEN_FILES.is_dir():
        folder = os.open(desk.parent, os.O_RDONLY)
        try:
            yield f"{OPEN_FILES}/{folder}/{desk.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # TMPDIR may be long too
            Path(short, "home").symlink_to(desk.parent)
            yield f"{short}/home/{desk.name}"


def _say(line: Connection, content: Any) -> None:
    line.send_bytes(json.dumps(content).encode())


def _hear(line: Connection) -> Any:
    return json.loads(line.recv_bytes())


class ControlServer:
    """The SuperLink's end of the socket. It serves one study at a time."""

    def __init__(self, home: CoordinatorHome, registry: NodeRegistry) -> None:
        home.desk.unlink(missing_ok=True)
        self._listener, self._registry, self._one_study = socket.socket(socket.AF_UNIX), registry, threading.Lock()
        with _address(home.desk) as address:
            self._listener.bind(address)
        self._listener.listen()

    def serve(self) -> None:
        while True:
            line = Connection(self._listener.accept()[0].detach())
            threading.Thread(target=self._attend, args=(line,), daemon=True).start()

    def _attend(self, line: Connection) -> None:
        with line, suppress(EOFError, OSError):
            if _hear(line) == "status":
                _say(line, {"labs": self._registry.labs(), "busy": self._one_study.locked()})
            elif not self._one_study.acquire(timeout=2):
                _say(line, None)
            else:
                try:
                    _say(line, {"run": self._registry.begin_run(), "labs": self._registry.labs()})
                    self._carry(line)
                finally:
                    self._registry.end_run()
                    self._one_study.release()

    def _carry(self, line: Connection) -> None:
        registry = self._registry
        while registry.keep_house():
            if not line.poll(5):
                continue
            keys = _hear(line)
            if keys == "push":
                header, tree = MessageHeader.FromString(line.recv_bytes()), ObjectTree.FromString(line.recv_bytes())
                _say(line, wanted := registry.wanted_objects(tree))
                for name in wanted:
                    registry.objects.put(name, line.recv_bytes())
                registry.post(header)
                continue
            end = time.monotonic() + HOLD_SECONDS
            while not (settled := next(registry.settled(keys), None)) and time.monotonic() < end:
                time.sleep(0.01)
            _say(line, settled)
            if settled:  # one at a time, so that the study holds one lab's answer at a time
                key, names = settled
                for name in names or ():
                    line.send_bytes(registry.objects.get(name) or b"")
                registry.forget(key)


class LinkDown(UserError):
    def __init__(self) -> None:
        super().__init__(
            "There is no connection to the coordinator. If it is not running, use `fedsmear coordinator start`."
        )


def _call(home: CoordinatorHome, purpose: str) -> tuple[Connection, Any]:
    try:
        with _address(home.desk) as address:
            line = Client(address, "AF_UNIX")
        _say(line, purpose)
        return line, _hear(line)
    except (OSError, EOFError) as error:
        raise LinkDown from error


def link_status(home: CoordinatorHome) -> dict[str, Any]:
    line, status = _call(home, "status")
    line.close()
    return dict(status)


class SuperLinkGrid(BaseGrid):
    """The study's end of the socket: a grid of the labs that are connected to the SuperLink."""

    def __init__(self, home: CoordinatorHome, labs: Collection[str] = ()) -> None:
        """`labs` are those whose mask keys each lab is to compare with its roster."""
        self._line, opened = _call(home, "study")
        if opened is None:
            raise UserError("Another study is running on this coordinator. Wait for it, or stop it.")
        keys = {name: card.mask_key for name, card in home.cards().items() if name in labs}
        super().__init__(opened["run"], {name: lab["node"] for name, lab in opened["labs"].items()}, keys)
        self._megabytes = home.settings().max_message_mb

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._line.close()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        keys = []
        try:
            for message in messages:
                if message.content.array_records["arrays"].count_bytes() > self._megabytes * MEGABYTE:
                    raise UserError(f"The study stopped: {TooLarge(self._megabytes)} in coordinator.yaml.")
                header, tree, objects = serialize(message)
                _say(self._line, "push")
                self._line.send_bytes(header.SerializeToString())
                self._line.send_bytes(tree.SerializeToString())
                for name in _hear(self._line):
                    self._line.send_bytes(objects[name].deflate())
                keys.append(header.metadata.message_id)
        except (OSError, EOFError) as error:
            raise LinkDown from error
        return keys

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        try:
            _say(self._line, list(message_ids))
            settled = _hear(self._line)
            if settled is None:
                return []
            key, names = settled
            contents = {name: self._line.recv_bytes() for name in names or ()}
        except (OSError, EOFError) as error:
            raise LinkDown from error
        if not names:
            return [failure(key, "it is not connected")]
        try:
            reply = deserialize(names[-1], contents, self._megabytes)
        except Refusal as refusal:
            return [failure(key, str(refusal))]
        except WRONG_SHAPE:
            return [failure(key, "its reply could not be read")]
        usable = reply.has_content() and reply.metadata.reply_to_message_id == key
        return [reply if usable else failure(key, "its reply could not be read")]
