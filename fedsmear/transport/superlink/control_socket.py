"""Reaching the running SuperLink's socket, inside the coordinator's private folder. It needs no Flower."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from fedsmear.transport.superlink.home import CoordinatorHome, Unavailable

LONGEST_ADDRESS = 100  # bytes. A Unix socket's has room for 104 to 108
OPEN_FILES = Path("/proc/self/fd")


@contextmanager
def short_address(control_socket: Path) -> Iterator[str]:
    """A name for the socket that is short enough, however long its folder's is. The folder still guards it."""
    if len(os.fsencode(control_socket)) <= LONGEST_ADDRESS:
        yield str(control_socket)
    elif OPEN_FILES.is_dir():
        folder = os.open(control_socket.parent, os.O_RDONLY)
        try:
            yield f"{OPEN_FILES}/{folder}/{control_socket.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # TMPDIR may be long too
            Path(short, "home").symlink_to(control_socket.parent)
            yield f"{short}/home/{control_socket.name}"


def send_json(connection: Connection, content: Any) -> None:
    """Sends one JSON frame."""
    connection.send_bytes(json.dumps(content).encode())


def receive_json(connection: Connection) -> Any:
    """Waits for one JSON frame."""
    return json.loads(connection.recv_bytes())


class LinkDown(Unavailable):
    """The SuperLink's control socket does not answer."""

    def __init__(self) -> None:
        super().__init__(
            "There is no connection to the coordinator. If it is not running, use `fedsmear coordinator start`."
        )


@contextmanager
def link_errors() -> Iterator[None]:
    """Raises any failure of the socket as `LinkDown`."""
    try:
        yield
    except (OSError, EOFError) as error:
        raise LinkDown from error


def connect(home: CoordinatorHome, purpose: str) -> tuple[Connection, Any]:
    """A connection for that purpose, and the SuperLink's first answer."""
    with link_errors():
        with short_address(home.control_socket) as address:
            connection = Client(address, "AF_UNIX")
        send_json(connection, purpose)
        return connection, receive_json(connection)


def link_status(home: CoordinatorHome) -> dict[str, Any]:
    """The running SuperLink's labs, and whether a study is under way."""
    connection, status = connect(home, "status")
    connection.close()
    return dict(status)
