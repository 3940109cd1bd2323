"""Who may come in: the key, and what keeps other sites' pages away from a local server."""

import ipaddress
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard.protocols.dialects.errors import error_response_for
from callboard.protocols.errors import CallboardError, failure_from
from callboard.protocols.events import Failed

from ..serving.access import Access, Caller
from .bodies import Header, send_early

# Nobody can register these, so no outside name server can point one at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc", ".home.arpa")
_PATHS_WITHOUT_KEY = frozenset({"", "/health", "/v1/health"})
_CALLER = "callboard.caller"


class Guard:
    def __init__(
        self, app: ASGIApp, access: Access, origins: Collection[str], hosts: Collection[str]
    ) -> None:
        self._app = app
        self._access = access
        self._origins = frozenset(origins)
        self._hosts = frozenset(map(_host_name, hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif reason := self._stranger(scope):
            await refuse(scope, receive, send, Failed(id=None, code="unauthorized", message=reason), 403)
        else:
            await self._check_key(scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            caller = await self._access.identify(_keys_in(scope))
        except CallboardError as error:
            await refuse(scope, receive, send, failure_from(error, None), 500)
            return
        if caller is None and _needs_key(scope):
            reason = "this server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            failure = Failed(id=None, code="unauthorized", message=reason)
            await refuse(scope, receive, send, failure, 401, [(b"www-authenticate", b"Bearer")])
        else:
            scope[_CALLER] = caller
            await self._app(scope, receive, send)

    def _stranger(self, scope: Scope) -> str | None:
        headers = Headers(raw=list(scope["headers"]))
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is not None and not self._knows_origin(origin.lower(), headers):
            return (
                f"pages from {origin!r:.200} may not use this server (see --allow-origin, or allowed_origins)"
            )
        # A page that has rebound its name to our address has no key. Browsers send `Origin` with all that
        # could start work, so on a network address, where routers use any name, that is all we check.
        exposed = self._access.is_open and (origin is not None or _came_by_loopback(scope))
        if exposed and not self._knows_host(_host_name(host)):
            return (
                f"this server has no API key, and does not answer to the name {host!r:.200} "
                "(see --allow-host, or allowed_hosts)"
            )
        return None

    def _knows_origin(self, origin: str, headers: Headers) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        # Behind a proxy, `Host` may be rewritten. Another site's page can forge neither of the other two.
        ours = {headers.get(name, "").lower() for name in ("host", "x-forwarded-host")} - {""}
        return origin.partition("://")[2] in ours or headers.get("sec-fetch-site") == "same-origin"

    def _knows_host(self, name: str) -> bool:
        private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name) is not None
        return private or name in self._hosts or "*" in self._hosts


def caller_of(scope: Scope) -> Caller | None:
    """Whom the guard found. It is None only on a route that needs no key."""
    caller: Caller | None = scope[_CALLER]
    return caller


def _keys_in(scope: Scope) -> list[str]:
    """Anthropic's SDK may send both headers. Any more are not tried."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    return [key.decode(errors="replace") for key in dict.fromkeys(keys)]


async def refuse(
    scope: Scope,
    receive: Receive,
    send: Send,
    failure: Failed,
    status: int,
    headers: Sequence[Header] = (),
) -> None:
    """Answers in the dialect of the route that was asked for."""
    _, body = error_response_for(_route_path(scope), failure, status)
    if scope["type"] == "http":
        await send_early(receive, send, status, body, headers)
    elif "websocket.http.response" in (scope.get("extensions") or {}):
        await Response(body, status, Headers(raw=list(headers)), "application/json")(scope, receive, send)
    else:
        await send({"type": "websocket.close", "code": 1008})


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _needs_key(scope: Scope) -> bool:
    path = _route_path(scope)
    if scope["type"] == "websocket":
        return path != "/ws"
    return path.rstrip("/") not in _PATHS_WITHOUT_KEY and not path.startswith("/static/")


def _route_path(scope: Scope) -> str:
    """The path below the prefix that the app is mounted at."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path


def _came_by_loopback(scope: Scope) -> bool:
    server = scope.get("server")
    return server is not None and is_loopback(server[0])


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
