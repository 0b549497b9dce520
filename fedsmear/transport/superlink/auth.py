"""What stands between the labs' port and Flower's SuperLink.

Stock Flower serves its Control API, which has no authentication, on the same port. Here only the calls that
carry messages get through, only with an enrolled key, and only for that lab's own replies.
"""

import asyncio
import time
from base64 import b64decode
from datetime import datetime
from http import HTTPStatus

from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedsmear.transport.codec import MEGABYTE, OBJECT_MEGABYTES, TooLarge, check_announced_size
from fedsmear.transport.superlink.registry import NodeRegistry

CALLS = {
    f"/v1/fleet/{call}"
    for call in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "pull-messages",
        "push-messages",
        "pull-object",
        "push-object",
        "confirm-message-received",
    )
}
HOLD_SECONDS = 3  # a poll is held until there is a message, so that labs neither spin nor lag


class AuthMiddleware:
    """ASGI middleware that passes on only an enrolled lab's signed Fleet calls."""

    def __init__(self, superlink: ASGIApp, registry: NodeRegistry) -> None:
        self._superlink, self._registry = superlink, registry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            verdict = await self._inspect(Request(scope, receive))
        except ClientDisconnect:
            return
        if isinstance(verdict, HTTPStatus):
            await Response(status_code=verdict)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": verdict}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._superlink(scope, replay, send)

    async def _inspect(self, request: Request) -> bytes | HTTPStatus:
        """The body to pass on, or why not."""
        call = request.scope["path"]
        if request.method != "POST" or call not in CALLS:
            return HTTPStatus.NOT_FOUND
        caller = self._caller(request.headers)
        if caller is None:
            return HTTPStatus.FORBIDDEN
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > (OBJECT_MEGABYTES + 1) * MEGABYTE:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if call.endswith("push-messages"):
            return self._check_reply(bytes(body), caller) or bytes(body)
        if call.endswith("activate-node"):
            self._registry.disconnect(caller)  # a lab that was killed is back before Flower has missed it
        end = time.monotonic() + HOLD_SECONDS
        while call.endswith("pull-messages") and not self._registry.has_messages(caller) and time.monotonic() < end:
            await asyncio.sleep(0.02)
        return bytes(body)

    def _caller(self, headers: Headers) -> int | None:
        """The node that signed the call. Flower then checks the time, but would not say whose clock is wrong."""
        try:
            key, signed = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER]), headers[TIMESTAMP_HEADER]
            node = self._registry.node_of(key)
            signature = b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
            if node is None or not verify_signature(bytes_to_public_key(key), signed.encode(), signature):
                return None
            self._registry.clocks[node] = datetime.fromisoformat(signed).timestamp() - time.time()
        except (KeyError, ValueError):
            return None
        return node

    def _check_reply(self, body: bytes, caller: int) -> HTTPStatus | None:
        """Refuses all but the caller's own reply. Flower would let a lab instruct others, or reply in their name."""
        try:
            pushed = PushMessagesRequest.FromString(body)
            (message,), (tree,) = pushed.messages_list, pushed.message_object_trees
            check_announced_size(tree, self._registry.megabytes)
        except TooLarge:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        except (DecodeError, ValueError):
            return HTTPStatus.BAD_REQUEST
        own_reply = message.metadata.reply_to_message_id and message.metadata.src_node_id == caller
        return None if own_reply and tree.object_id == message.metadata.message_id else HTTPStatus.BAD_REQUEST
