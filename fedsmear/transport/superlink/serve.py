"""`fedsmear coordinator start`: Flower's SuperLink in this process, behind TLS and `AuthMiddleware`."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from flwr.superlink.main import create_app

from fedsmear.errors import UserError
from fedsmear.listening import listen
from fedsmear.progress import say
from fedsmear.transport.superlink.auth import AuthMiddleware
from fedsmear.transport.superlink.control import ControlServer
from fedsmear.transport.superlink.home import CoordinatorHome
from fedsmear.transport.superlink.registry import NodeRegistry


def serve(home: CoordinatorHome, when_ready: Callable[[], None]) -> None:
    """Runs the SuperLink and its control socket until stopped."""
    with home.service.running():
        host, port = home.settings().where_to_listen()
        try:
            listener = listen(host, port)
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port} ({error.strerror}). See `listen` in {home.settings_file}."
            ) from error
        logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it calls every refused or repeated call an error
        superlink = create_app()  # its state is in memory: the run folder is what survives a crash
        superlink.state.enable_supernode_auth = True
        registry = NodeRegistry(home, superlink.state.linkstate_factory.state())
        registry.read_roster()
        config = uvicorn.Config(
            AuthMiddleware(superlink, registry),
            interface="asgi3",
            loop="asyncio",  # uvloop would take the signal pipe by which Ctrl-C is held to its two seconds
            lifespan="off",
            ws="none",
            ssl_certfile=home.certificate,
            log_level="error",
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=5,
        )
        config.load()
        assert config.ssl
        config.ssl.minimum_version = ssl.TLSVersion.TLSv1_3
        threading.Thread(target=ControlServer(home, registry).serve, daemon=True).start()
        threading.Thread(target=_follow_changes, args=(home, registry, config.ssl), daemon=True).start()
        say(f"Listening for labs on {host}:{port}.")
        when_ready()
        uvicorn.Server(config).run([listener])


def _follow_changes(home: CoordinatorHome, registry: NodeRegistry, tls: ssl.SSLContext) -> None:
    """Applies added and revoked labs, and a renewed certificate, within a second."""
    in_use = b""
    while True:
        with suppress(OSError, UserError):  # a file that was moved as we read it is there on the next pass
            registry.read_roster()
            if (certificate := home.certificate.read_bytes()) != in_use:
                tls.load_cert_chain(home.certificate)
                in_use = certificate
        time.sleep(0.5)
