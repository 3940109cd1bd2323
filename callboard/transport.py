"""httpx2 transports that hand each request to the HTTP API in this process, with no socket.

httpx2's own `ASGITransport` waits for the whole response, and has no blocking form. Here the application runs as a task
on the engine's loop, and hands over one chunk at a time, so a reader that stops holds up only its own request.
"""

import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
import httpx2
from starlette.types import ASGIApp, Message

from callboard.actors.ingress.http.api import is_for
from callboard.actors.ingress.http.app import build_app
from callboard.actors.ingress.http.relay import DEFAULTS
from callboard.actors.ingress.serving.access import Access
from callboard.actors.ingress.serving.models import Service
from callboard.engine.log import get_logger
from callboard.protocols.changes import Changes
from callboard.protocols.errors import UnavailableError
from callboard.protocols.loop import HostLoop
from callboard.protocols.requests import JsonObject

from .local import Engine
from .sync.calls import SyncEngine
from .sync.loop import BackgroundLoop

log = get_logger(__name__)

Result = TypeVar("Result")


class _Exchange:
    """One request and its response. Only `close` may be called from another thread than the loop's."""

    def __init__(self, app: ASGIApp, request: httpx2.Request, defaults: JsonObject) -> None:
        self._app = app
        self._request = request
        self._defaults = defaults
        self._patience: float | None = request.extensions.get("timeout", {}).get("read")
        self._changes = Changes()
        self._loop: HostLoop | None = None
        self._message: Message | None = None
        self._has_sent_body = self._is_whole = self._has_ended = self._is_closed = False

    async def begin(self) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Returns the status and the headers."""
        self._loop = HostLoop()
        self._loop.spawn(self._run)
        start = await self._next()
        return start["status"], list(start["headers"])

    async def read(self) -> bytes | None:
        """The next chunk, or None after the last."""
        if self._is_whole:
            return None
        message = await self._next()
        self._is_whole = not message.get("more_body")
        return bytes(message.get("body", b""))

    def close(self) -> None:
        """The application sees its client leave, which cancels the request."""
        self._is_closed = True
        if self._loop:
            self._loop.call_from_thread(self._changes.announce)

    async def _next(self) -> Message:
        try:
            with anyio.move_on_after(self._patience) as waiting:
                await self._changes.until(lambda: self._message or self._has_ended or self._is_closed)
            if waiting.cancelled_caught:
                raise httpx2.ReadTimeout(
                    f"the engine sent nothing for {self._patience:g} s", request=self._request
                )
            if self._message is None:
                raise httpx2.ReadError("the response ended early", request=self._request)
        except BaseException:
            self.close()
            raise
        message, self._message = self._message, None
        self._changes.announce()
        return message

    async def _run(self) -> None:
        try:
            await self._app(self._scope(), self._receive, self._send)
        except Exception:
            log.exception("a request in this process failed")
        finally:
            self._has_ended = True
            self._changes.announce()

    def _scope(self) -> dict[str, Any]:
        request, url = self._request, self._request.url
        return {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": url.scheme,
            "path": _path_of(request),
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            DEFAULTS: self._defaults,
        }

    async def _receive(self) -> Message:
        if not self._has_sent_body:
            self._has_sent_body = True
            return {"type": "http.request", "body": self._request.content}
        await self._changes.until(lambda: self._is_closed)
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        await self._changes.until(lambda: self._message is None or self._is_closed)
        if not self._is_closed:
            self._message = message
            self._changes.announce()


class _Body:
    """A response that is dropped unread ends its request, as a socket would."""

    def __init__(self, exchange: _Exchange) -> None:
        self._exchange = exchange
        weakref.finalize(self, exchange.close).atexit = False


class _AsyncBody(_Body, httpx2.AsyncByteStream):
    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if (chunk := await self._exchange.read()) is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        self._exchange.close()


class _BlockingBody(_Body, httpx2.SyncByteStream):
    def __init__(self, exchange: _Exchange, loop: BackgroundLoop) -> None:
        super().__init__(exchange)
        self._loop = loop

    def __iter__(self) -> Iterator[bytes]:
        return iter(partial(_run_on, self._loop, self._exchange.read), None)

    def close(self) -> None:
        self._exchange.close()


class _Transport:
    """Closing a client ends its open requests, as closing its sockets would."""

    def __init__(self, defaults: JsonObject) -> None:
        self._defaults = defaults
        self._exchanges: weakref.WeakSet[_Exchange] = weakref.WeakSet()
        self._lock = threading.Lock()

    def _exchange(self, app: ASGIApp, request: httpx2.Request) -> _Exchange:
        with self._lock:
            self._exchanges.add(exchange := _Exchange(app, request, self._defaults))
        return exchange

    def close(self) -> None:
        with self._lock:
            for exchange in self._exchanges:
                exchange.close()


class AsyncTransport(_Transport, httpx2.AsyncBaseTransport):
    def __init__(self, engines: Sequence[Engine], defaults: JsonObject) -> None:
        super().__init__(defaults)
        # An engine that nobody holds is closed.
        self._engines = engines
        self._app = _app_for(Service([each._system for each in engines]))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        exchange = self._exchange(self._app, request)
        status, headers = await exchange.begin()
        return httpx2.Response(status, headers=headers, stream=_AsyncBody(exchange))

    async def aclose(self) -> None:
        self.close()


class BlockingTransport(_Transport, httpx2.BaseTransport):
    """Each `SyncEngine` has a loop of its own, so a request runs on that of the engine which will answer it."""

    def __init__(self, engines: Sequence[SyncEngine], defaults: JsonObject) -> None:
        super().__init__(defaults)
        self._services = {each: Service([one._target._system for one in engines]) for each in engines}
        self._apps = {each: _app_for(service) for each, service in self._services.items()}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        engine, loop = self._server_of(request)
        exchange = self._exchange(self._apps[engine], request)
        # Made first, so that Ctrl-C at any later point ends the request.
        stream = _BlockingBody(exchange, loop)
        status, headers = _run_on(loop, exchange.begin)
        return httpx2.Response(status, headers=headers, stream=stream)

    def _server_of(self, request: httpx2.Request) -> tuple[SyncEngine, BackgroundLoop]:
        """The engine that the request is for, or where any will do the first that is open."""
        named = [
            engine
            for engine, service in self._services.items()
            if len(self._services) > 1
            and is_for(engine._target._system, service, _path_of(request), request.content)
        ]
        for engine in named or self._services:
            try:
                return engine, engine._loop
            except UnavailableError as error:
                problem = str(error)
        raise httpx2.ConnectError(problem, request=request)


def _path_of(request: httpx2.Request) -> str:
    """Without what comes before `/v1/`, which an SDK may have taken from `OPENAI_BASE_URL`."""
    return request.url.path[max(0, request.url.path.find("/v1/")) :]


def _app_for(service: Service) -> ASGIApp:
    # Pings would keep a client's timeout from ever running out.
    return build_app(service, [], access=Access(), allowed_origins=(), allowed_hosts=(), ping_interval=None)


def _run_on(loop: BackgroundLoop, call: Callable[[], Awaitable[Result]]) -> Result:
    try:
        return loop.run(call)
    except UnavailableError as error:
        raise httpx2.ReadError(str(error)) from error
