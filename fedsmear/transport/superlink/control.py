"""How a study talks to the running SuperLink, over its control socket.

A call is one JSON frame, followed by raw frames for a message's parts. Nothing is pickled.
"""

import socket
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

from flwr.app import Message
from flwr.proto.message_pb2 import Message as MessageHeader
from flwr.proto.message_pb2 import ObjectTree

from fedsmear.errors import Refusal, UserError
from fedsmear.faults import WRONG_SHAPE
from fedsmear.transport.codec import MEGABYTE, TooLarge, deserialize, serialize
from fedsmear.transport.grid import BaseGrid, failure
from fedsmear.transport.superlink.control_socket import connect, link_errors, receive_json, send_json, short_address
from fedsmear.transport.superlink.home import CoordinatorHome, Unavailable
from fedsmear.transport.superlink.registry import NodeRegistry

HOLD_SECONDS = 0.2


class ControlServer:
    """The SuperLink's end of the socket. It serves one study at a time, and notices beside it."""

    def __init__(self, home: CoordinatorHome, registry: NodeRegistry) -> None:
        home.control_socket.unlink(missing_ok=True)
        self._listener, self._registry, self._one_study = socket.socket(socket.AF_UNIX), registry, threading.Lock()
        with short_address(home.control_socket) as address:
            self._listener.bind(address)
        self._listener.listen()

    def serve(self) -> None:
        """Accepts connections for ever, each on a thread of its own."""
        while True:
            connection = Connection(self._listener.accept()[0].detach())
            threading.Thread(target=self._serve_connection, args=(connection,), daemon=True).start()

    def _serve_connection(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            if (purpose := receive_json(connection)) == "status":
                send_json(connection, {"labs": self._registry.labs(), "busy": self._one_study.locked()})
            elif purpose == "notices":
                self._serve_run(connection)
            elif not self._one_study.acquire(timeout=2):
                send_json(connection, None)
            else:
                try:
                    self._serve_run(connection)
                finally:
                    self._one_study.release()

    def _serve_run(self, connection: Connection) -> None:
        run = self._registry.begin_run()
        try:
            send_json(connection, {"run": run, "labs": self._registry.labs()})
            self._relay(connection, run)
        finally:
            self._registry.end_run(run)

    def _relay(self, connection: Connection, run: int) -> None:
        registry = self._registry
        while registry.heartbeat(run):
            if not connection.poll(5):
                continue
            keys = receive_json(connection)
            if keys == "push":
                header, tree = (
                    MessageHeader.FromString(connection.recv_bytes()),
                    ObjectTree.FromString(connection.recv_bytes()),
                )
                send_json(connection, wanted := registry.wanted_objects(run, tree))
                for name in wanted:
                    registry.objects.put(name, connection.recv_bytes())
                registry.store_message(header)
                continue
            end = time.monotonic() + HOLD_SECONDS
            while not (settled := next(registry.settled(run, keys), None)) and time.monotonic() < end:
                time.sleep(0.01)
            send_json(connection, settled)
            if settled:  # one at a time, so that the study holds one lab's answer at a time
                key, names = settled
                for name in names or ():
                    connection.send_bytes(registry.objects.get(name) or b"")
                registry.delete_message(key)


class SuperLinkGrid(BaseGrid):
    """The study's end of the socket: a grid of the labs that are connected to the SuperLink."""

    def __init__(self, home: CoordinatorHome, labs: Collection[str] = (), notices: bool = False) -> None:
        """`labs` are those whose mask keys each lab is to compare with its roster. `notices` pass beside a study."""
        self._connection, opened = connect(home, "notices" if notices else "study")
        if opened is None:
            raise Unavailable("Another study is running on this coordinator. Wait for it, or stop it.")
        keys = {name: card.mask_key for name, card in home.cards().items() if name in labs}
        super().__init__(opened["run"], {name: lab["node"] for name, lab in opened["labs"].items()}, keys)
        self._megabytes = home.settings().max_message_mb

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        keys = []
        with link_errors():
            for message in messages:
                if message.content.array_records["arrays"].count_bytes() > self._megabytes * MEGABYTE:
                    raise UserError(f"The study stopped: {TooLarge(self._megabytes)} in coordinator.yaml.")
                header, tree, objects = serialize(message)
                send_json(self._connection, "push")
                self._connection.send_bytes(header.SerializeToString())
                self._connection.send_bytes(tree.SerializeToString())
                for name in receive_json(self._connection):
                    self._connection.send_bytes(objects[name].deflate())
                keys.append(header.metadata.message_id)
        return keys

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with link_errors():
            send_json(self._connection, list(message_ids))
            settled = receive_json(self._connection)
            if settled is None:
                return []
            key, names = settled
            contents = {name: self._connection.recv_bytes() for name in names or ()}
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
