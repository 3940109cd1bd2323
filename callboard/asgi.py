"""The server as a plain ASGI application."""

from collections.abc import Collection

from starlette.types import ASGIApp

from .local import Engine

DEFAULT_PING_INTERVAL = 15.0


def create_app(
    engine: Engine,
    *,
    api_key: str | None = None,
    allowed_origins: Collection[str] = (),
    allowed_hosts: Collection[str] = (),
    ping_interval: float | None = DEFAULT_PING_INTERVAL,
) -> ASGIApp:
    """The HTTP API, the chat page and the WebSocket, to serve alone or to mount under a prefix.

    Start and close the engine yourself, on the loop that serves the app. Until it has started, requests get 503.

    Args:
        api_key: Required of every caller, except for `/health` and the page's files.
        allowed_origins: Other sites whose pages may call the server, as `https://example.com` or `*`.
        allowed_hosts: Public names that a server without a key answers to, or `*`.
        ping_interval: Seconds of silence after which an event stream gets a comment. `None` sends none.
    """
    # An application that serves nothing should not pay for importing the routes.
    from callboard.actors.ingress.http.app import build_app
    from callboard.page import page_routes

    return build_app(
        engine._system,
        page_routes(),
        api_key=api_key,
        allowed_origins=allowed_origins,
        allowed_hosts=allowed_hosts,
        ping_interval=ping_interval,
    )
