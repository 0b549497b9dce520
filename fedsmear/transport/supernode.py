"""The lab's SuperNode: Flower's Fleet protocol around the installed ClientApp.

Flower's stock SuperNode fetches and runs whatever app the server names. This one has no call that fetches an
app, listens on no port, and starts no process.
"""

import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Self

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsmear.errors import Refusal
from fedsmear.faults import WRONG_SHAPE
from fedsmear.protocol.cards import FederationFile
from fedsmear.protocol.messages import UnknownRequest
from fedsmear.transport.apps import Endpoint, client_app
from fedsmear.transport.codec import (
    MEGABYTE,
    MESSAGE_TYPE,
    TooLarge,
    check_announced_size,
    deserialize,
    object_ids,
    serialize,
    to_records,
)
from fedsmear.transport.grid import context_of

HEARTBEAT_SECONDS = 10  # the least that Flower allows; a lab counts as gone after twice that
LinkError = httpx.HTTPError


class UploadDropped(LinkError):
    """The coordinator will never get this answer. Connecting again makes it see that, and ask anew."""


class SuperNode:
    """A lab's connection to the SuperLink. Entering it activates the node and starts its heartbeat."""

    def __init__(self, federation: FederationFile, key: ec.EllipticCurvePrivateKey) -> None:
        self._public_key = public_key_to_bytes(key.public_key())
        trust = ssl.create_default_context(cadata=federation.authority)  # this authority, and no other
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._fleet = FleetHttpClient(f"https://{federation.address}", interceptors=[signer], verify=trust, timeout=120)
        self._fleet._client.follow_redirects = False  # or the coordinator could point us at the hospital's own hosts
        self._node, self._leaving = Node(), threading.Event()

    @property
    def id(self) -> int:
        """The node id that the SuperLink gave this lab."""
        return self._node.node_id

    def __enter__(self) -> Self:
        request = fleet.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_SECONDS)
        try:
            self._node = Node(node_id=self._fleet.ActivateNode(request).node_id)
        except BaseException:
            self._fleet.close()
            raise
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._fleet._client.timeout = httpx.Timeout(3)
        with suppress(LinkError):
            self._fleet.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.id))
        self._fleet.close()

    def _beat(self) -> None:
        while not self._leaving.wait(HEARTBEAT_SECONDS / 2):
            with suppress(LinkError, RuntimeError):  # the main loop meets the same fault, and reports it
                self._fleet.SendNodeHeartbeat(
                    SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
                )

    def serve_one(self, gate: Callable[[], Endpoint]) -> None:
        """Answers the next message, if one comes within a few seconds. `gate` gives the one now in force."""
        pulled = self._fleet.PullMessages(fleet.PullMessagesRequest(node=self._node))
        if not pulled.messages_list:
            return
        header, current = message_from_proto(pulled.messages_list[0]), gate()
        app, context = client_app(lambda _: current), context_of(header.metadata.run_id, self.id)
        try:
            if header.metadata.message_type != MESSAGE_TYPE:
                raise UnknownRequest
            self._send(app(self._receive(header, pulled.message_object_trees[0], current.max_message_mb), context))
        except Refusal as refusal:
            self._send(Message(to_records(current.turn_down(refusal)), reply_to=header))

    def _receive(self, header: Message, tree: ObjectTree, megabytes: int) -> Message:
        check_announced_size(tree, megabytes)
        run, contents, size = header.metadata.run_id, {}, 0
        for name in object_ids(tree):
            pulled = self._fleet.PullObject(PullObjectRequest(node=self._node, run_id=run, object_id=name))
            contents[name] = pulled.object_content
            size += len(contents[name])
            if size > megabytes * MEGABYTE:
                raise TooLarge(megabytes)
        self._fleet.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self._node, run_id=run, message_object_id=tree.object_id)
        )
        try:
            return deserialize(tree.object_id, contents, megabytes)
        except WRONG_SHAPE as error:
            raise Refusal("it could not read the message") from error

    def _send(self, reply: Message) -> None:
        header, tree, objects = serialize(reply)
        request = fleet.PushMessagesRequest(node=self._node, messages_list=[header], message_object_trees=[tree])
        try:
            session = self._fleet.PushMessages(request)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                raise
            raise Refusal("its answer is larger than the coordinator's max_message_mb") from error
        for name in dict.fromkeys(session.objects_to_push):  # Flower may list one twice, but takes it only once
            pushed = self._fleet.PushObject(
                PushObjectRequest(
                    node=self._node,
                    run_id=header.metadata.run_id,
                    session_id=session.session_id,
                    object_id=name,
                    object_content=objects[name].deflate(),
                )
            )
            if not pushed.stored:
                raise UploadDropped("the coordinator dropped an answer whose upload had stalled or come too late")


def explain(error: LinkError) -> str:
    """Why the coordinator cannot be reached, for the lab's staff."""
    if isinstance(error, UploadDropped):
        return str(error)
    if not isinstance(error, httpx.HTTPStatusError):
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"the coordinator's certificate is expired, or not from the authority that this lab joined ({error})"
        return f"the coordinator does not answer ({error})"
    response = error.response
    if response.status_code == httpx.codes.FORBIDDEN:
        return "the coordinator does not accept this lab's key: it was never added, or has been revoked"
    if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
        if abs(ahead) > 4:
            return (
                f"this machine's clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the coordinator's"
            )
    return f"the coordinator restarted, or still holds an earlier connection of this lab (HTTP {response.status_code})"
