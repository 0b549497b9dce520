"""A console as an ASGI application, and serving it on loopback."""

import gc
from collections.abc import Callable, Sequence

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from fedsmear.console.access import LOOPBACK, Access, Guard
from fedsmear.console.section import Section
from fedsmear.console.visit import Console, Home, NotFound, Visit
from fedsmear.errors import UserError
from fedsmear.listening import listen
from fedsmear.service import until_stopped


def open_console(
    home: Home, name: str, sections: Sequence[Section[Home]], access: Access
) -> tuple[Guard, Console[Home]]:
    """The guarded application, and the console whose jobs the caller must stop."""
    console = Console(home, name, {section.path: section.title for section in sections}, access)
    static = Mount("/static", StaticFiles(packages=[("fedsmear.console", "static")]))
    front = Route("/", lambda _: RedirectResponse(sections[0].path, 303))  # unless a section has that path
    routes = [static, *(route for section in sections for route in section.routes), front]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((HTTPException, UserError, Exception), _error_page))
    app.router.redirect_slashes = False  # it would name the address behind a proxy
    app.state.console = console
    return Guard(app, access), console


def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, reason = error.status_code, "There is no such page." if error.status_code == 404 else error.detail
    elif isinstance(error, UserError):
        status, reason = 404 if isinstance(error, NotFound) else 400, str(error)
    else:
        status, reason = 500, "The console met an error. The terminal or journal in which it runs has the details."
    response = Visit(request.app.state.console, request).render("error.html", status=status, reason=reason)
    response.status_code = status
    return response


def serve(
    home: Home,
    name: str,
    sections: Sequence[Section[Home]],
    port: int,
    url: str | None,
    announce: Callable[[str], object],
) -> None:
    """Serves a console until it is stopped. Port 0 is any free one. `announce` gets the link once it works."""
    try:
        listener = listen(LOOPBACK, port)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {LOOPBACK}:{port}. Give another --port, or none for a free one.") from error
    with listener, until_stopped():
        app, console = open_console(home, name, sections, Access.at(listener.getsockname()[1], url))
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="asyncio",  # uvloop would take the signal pipe by which Ctrl-C is held to its two seconds
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,  # addresses hold the token and patients' ids
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        try:
            for prepare in (prepare for section in sections for prepare in section.on_start):
                prepare(console)
            gc.freeze()  # a sweep of all that was imported would hold up some page
            announce(console.access.link)
            uvicorn.Server(config).run([listener])
        finally:
            console.jobs.stop()
