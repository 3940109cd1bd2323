"""The ASGI application: the HTTP API, the chat page and the WebSocket, behind the guard."""

from collections.abc import Collection

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, WebSocketRoute

from ..serving.access import Access
from ..serving.models import Service
from .api import api_routes
from .guards import Guard
from .websocket import WebSocketDoor


def build_app(
    service: Service,
    pages: list[BaseRoute],
    *,
    access: Access,
    allowed_origins: Collection[str],
    allowed_hosts: Collection[str],
    ping_interval: float | None,
) -> Starlette:
    if isinstance(allowed_origins, str) or isinstance(allowed_hosts, str):
        raise TypeError("allowed_origins and allowed_hosts are lists of strings")
    if ping_interval is not None and not ping_interval > 0:
        raise ValueError(f"ping_interval must be a positive number of seconds or None, not {ping_interval!r}")
    origins = [_checked_origin(origin) for origin in allowed_origins]
    routes = [
        *api_routes(service, ping_interval=ping_interval),
        WebSocketRoute("/ws", WebSocketDoor(service, access)),
        *pages,
    ]
    # CORS comes first: a preflight carries no key, and a page should be able to read its 401.
    cors = Middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["retry-after", "x-request-id"])
    guard = Middleware(Guard, access, origins, allowed_hosts)
    return Starlette(routes=routes, middleware=[cors, guard] if origins else [guard])


def _checked_origin(given: str) -> str:
    origin = given.lower().removesuffix("/")
    _, separator, host = origin.partition("://")
    if origin not in ("*", "null") and not (separator and host and "/" not in host):
        raise ValueError(f"an origin looks like https://example.com or http://localhost:3000, not {given!r}")
    return origin
