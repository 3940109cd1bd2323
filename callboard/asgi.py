"""The server as a plain ASGI application."""

from collections.abc import Collection, Sequence

from starlette.types import ASGIApp

from callboard.actors.ingress.serving.access import Access, Authenticate
from callboard.actors.ingress.serving.models import Service

from .local import Engine

DEFAULT_PING_INTERVAL = 15.0


def create_app(
    engine: Engine | Sequence[Engine],
    *,
    api_key: str | None = None,
    authenticate: Authenticate | None = None,
    allowed_origins: Collection[str] = (),
    allowed_hosts: Collection[str] = (),
    ping_interval: float | None = DEFAULT_PING_INTERVAL,
) -> ASGIApp:
    """The HTTP API, the chat page and the WebSocket, to serve alone or to mount under a prefix.

    Start and close the engines yourself, on the loop that serves the app. Until then, requests get 503.

    Args:
        engine: One engine or several. A request goes to the model that it names, else to the last that can
            do its task. Those that start after this call divide the default memory budget between them.
        api_key: Required of every caller, except for `/health` and the page's files.
        authenticate: Maps a key to its tenant, or to None to refuse it. The caller cannot choose another tenant.
            It runs on the event loop, and may be async.
        allowed_origins: Other sites whose pages may call the server, as `https://example.com` or `*`.
        allowed_hosts: Public names that a server without a key answers to, or `*`.
        ping_interval: Seconds of silence after which an event stream gets a comment. `None` sends none.
    """
    # An application that serves nothing should not pay for importing the routes.
    from callboard.actors.ingress.http.app import build_app
    from callboard.page import page_routes

    engines = list(engine) if isinstance(engine, Sequence) else [engine]
    if not all(isinstance(each, Engine) for each in engines):
        raise TypeError("create_app takes an Engine, or a list of them")
    app = build_app(
        Service([each._system for each in engines]),
        page_routes(),
        access=Access(api_key, authenticate),
        allowed_origins=allowed_origins,
        allowed_hosts=allowed_hosts,
        ping_interval=ping_interval,
    )
    # An engine that nobody holds is closed.
    app.state.engines = engines
    return app
