"""Accepts the connections of every door, counts them, and closes them."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard.engine.log import get_logger
from callboard.protocols.events import Failed
from callboard.protocols.raw_stream import DISCONNECTED, RawStream

from .http.connection import HttpConnection, http_config
from .http.guards import refuse
from .service import Service
from .session import converse
from .sockets.door import SocketLink

log = get_logger(__name__)

# Connections that are being refused or seen off. Any more are dropped without a word.
MAX_CLOSING = 256
_REFUSAL_SECONDS = 2.0
_LINGER_SECONDS = 2.0
_ACCEPT_RETRY_SECONDS = 0.1
_POLL_SECONDS = 0.01

Door = Callable[[RawStream, bool], Awaitable[None]]


class Server:
    def __init__(self, service: Service, app: ASGIApp, api_key: str | None = None) -> None:
        self._service = service
        self._app = app
        self._api_key = api_key
        self._limits = service.settings.limits
        self._config = http_config(self._limits)
        self._http: set[HttpConnection] = set()
        self._closing = 0
        self.connections = 0
        reason = f"the server has reached its limit of {self._limits.max_connections} connections"
        self._full = Failed(id=None, code="overloaded", message=reason)

    @asynccontextmanager
    async def listening(
        self, http: socket.socket, protocol: Sequence[socket.socket] = ()
    ) -> AsyncIterator[None]:
        """Takes over the sockets. Leaving the block drops every connection at once."""
        doors = [(http, self._serve_http), *((each, self._serve_protocol) for each in protocol)]
        failure: Exception | None = None
        try:
            async with anyio.create_task_group() as tasks:
                for listener, door in doors:
                    tasks.start_soon(self._accept, listener, door, tasks)
                try:
                    yield
                except Exception as error:
                    # The caller's own exception should not come out inside a group.
                    failure = error
                tasks.cancel_scope.cancel()
        finally:
            for listener, _ in doors:
                listener.close()
        if failure:
            raise failure

    async def finish_responses(self) -> None:
        """Returns when all that was left to send has gone out. Call it after closing the engine, with a deadline."""
        while self.connections:
            for connection in self._http:
                connection.close_when_idle()
            await anyio.sleep(_POLL_SECONDS)

    async def _accept(self, listener: socket.socket, door: Door, tasks: TaskGroup) -> None:
        listener.setblocking(False)
        while True:
            try:
                tasks.start_soon(self._attend, RawStream(listener.accept()[0]), door)
                await anyio.lowlevel.checkpoint()
            except BlockingIOError:
                await anyio.wait_readable(listener)
            except OSError as error:
                # Out of file descriptors, most likely. That passes.
                log.warning("could not accept a connection", error=str(error))
                await anyio.sleep(_ACCEPT_RETRY_SECONDS)

    async def _attend(self, stream: RawStream, door: Door) -> None:
        admitted = self.connections < self._limits.max_connections
        async with stream:
            if admitted:
                self.connections += 1
                try:
                    await _contained(door(stream, True))
                finally:
                    self.connections -= 1
            if self._closing < MAX_CLOSING:
                self._closing += 1
                try:
                    with anyio.move_on_after(_REFUSAL_SECONDS + _LINGER_SECONDS):
                        if not admitted:
                            await _contained(door(stream, False))
                        await _linger(stream)
                finally:
                    self._closing -= 1

    async def _serve_http(self, stream: RawStream, admitted: bool) -> None:
        app, patience = (
            (self._app, self._limits.max_send_seconds) if admitted else (self._busy, _REFUSAL_SECONDS)
        )
        connection = HttpConnection(stream, app, self._config, patience)
        self._http.add(connection)
        try:
            await connection.run()
        finally:
            self._http.remove(connection)

    async def _serve_protocol(self, stream: RawStream, admitted: bool) -> None:
        if admitted:
            await converse(self._service, SocketLink(stream), self._api_key)
        else:
            await SocketLink(stream).refuse(self._full, _REFUSAL_SECONDS)

    async def _busy(self, scope: Scope, receive: Receive, send: Send) -> None:
        await refuse(scope, receive, send, self._full, 503, {"retry-after": "1", "connection": "close"})


async def _contained(work: Awaitable[None]) -> None:
    try:
        await work
    except OSError:
        pass  # The peer left before we got to it.
    except Exception:
        log.exception("connection failed")


async def _linger(stream: RawStream) -> None:
    """Closing with input unread resets the connection, and the peer would lose our last words."""
    with anyio.move_on_after(_LINGER_SECONDS), suppress(*DISCONNECTED):
        await stream.send_eof()
        while True:
            await stream.receive()
