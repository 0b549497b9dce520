"""The socket on which the coordinator or a console serves."""

import socket


def listen(host: str, port: int) -> socket.socket:
    """A listening socket whose connections send at once.

    asyncio leaves Nagle's algorithm on for a socket that it did not make, and each answer would wait 40 ms for an ACK.
    """
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
