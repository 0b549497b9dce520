"""The coordinator's socket and a lab's uploads, without a study."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message
from flwr.proto.node_pb2 import Node

from fedsmear.protocol.messages import Reply, pack
from fedsmear.transport.codec import MESSAGE_TYPE, object_ids, to_records
from fedsmear.transport.grid import BaseGrid
from fedsmear.transport.superlink import control, control_socket
from fedsmear.transport.superlink.home import CoordinatorHome
from fedsmear.transport.supernode import LinkError, SuperNode, explain


@pytest.mark.parametrize("has_proc", [True, False])
def test_the_socket_works_in_a_home_with_a_long_path(has_proc, tmp_path, monkeypatch):
    home = CoordinatorHome(tmp_path / ("é" * 100) / ("long" * 50))
    home.folder.mkdir(parents=True)
    if not has_proc:
        monkeypatch.setattr(control_socket, "OPEN_FILES", tmp_path / "none")
    threading.Thread(target=control.ControlServer(home, SimpleNamespace(labs=dict)).serve, daemon=True).start()
    assert control_socket.link_status(home) == {"labs": {}, "busy": False} and home.control_socket.is_socket()


class Fleet:
    """Like Flower's, it stores an object once, and none after its session has expired."""

    def __init__(self, expired):
        self.expired, self.wanted = expired, set()

    def PushMessages(self, request):
        names = object_ids(request.message_object_trees[0])
        self.wanted = set() if self.expired else set(names)
        return SimpleNamespace(session_id="session", objects_to_push=names + names[:1])

    def PushObject(self, request):
        stored = request.object_id in self.wanted
        self.wanted.discard(request.object_id)
        return SimpleNamespace(stored=stored)


def test_a_lab_hangs_up_when_its_upload_is_dropped():
    BaseGrid.__init__(SimpleNamespace(), 1, {})  # lets messages be made
    node, message = (
        SuperNode.__new__(SuperNode),
        Message(to_records(pack(Reply(), {"a": np.zeros(3)})), 2, MESSAGE_TYPE),
    )
    node._node, node._fleet = Node(node_id=2), Fleet(expired=False)
    node._send(message)
    assert not node._fleet.wanted
    node._fleet = Fleet(expired=True)
    with pytest.raises(LinkError) as dropped:
        node._send(message)
    assert "stalled" in explain(dropped.value)
