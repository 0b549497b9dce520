"""The Flower ClientApp. The runtime says which lab a node is."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsmear.client.gate import Gate


def client_app(gate_of: Callable[[Context], Gate]) -> ClientApp:
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        return Message(gate_of(context).handle(message.content), reply_to=message)

    return app
