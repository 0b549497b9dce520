"""The one Flower ClientApp and the one ServerApp, which run unchanged on every grid."""

from collections.abc import Callable
from typing import Protocol

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsmear.errors import Refusal
from fedsmear.faults import WRONG_SHAPE
from fedsmear.protocol.messages import Packet, UnknownRequest
from fedsmear.transport.channel import Channel
from fedsmear.transport.codec import from_records, to_records
from fedsmear.transport.grid import COORDINATOR, BaseGrid, context_of


class Endpoint(Protocol):
    """A lab's gate, as a runtime sees it."""

    @property
    def name(self) -> str:
        """The lab's name."""

    @property
    def max_message_mb(self) -> int:
        """The size beyond which the lab does not fetch a message."""

    def handle(self, packet: Packet) -> Packet:
        """The reply to an instruction."""

    def turn_down(self, refusal: Refusal) -> Packet:
        """The reply to a message that could not be read."""


def client_app(endpoint_of: Callable[[int], Endpoint]) -> ClientApp:
    """The app that answers for a lab. `endpoint_of` says which lab a node is."""
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        endpoint = endpoint_of(context.node_id)
        try:
            packet = from_records(message.content)
        except WRONG_SHAPE:
            return Message(to_records(endpoint.turn_down(UnknownRequest())), reply_to=message)
        return Message(to_records(endpoint.handle(packet)), reply_to=message)

    return app


def run_server_app(grid: BaseGrid, study: Callable[[Channel], None]) -> None:
    """Runs the app that coordinates, with `study` as its main function."""
    app = ServerApp()
    app.main()(lambda *_: study(Channel(grid)))
    app(grid, context_of(grid.run.run_id, COORDINATOR))
