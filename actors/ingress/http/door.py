"""HTTP and the WebSocket for `callboard serve`: uvicorn, and the limits that it has no setting for."""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import h11
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.wsproto_impl import WSProtocol

from callboard.protocols.limits import Limits

from ..serving.connections import REFUSAL_SECONDS, ConnectionLimit
from .guards import refuse
from .websocket import UNFINISHED

_READ_AHEAD_BYTES = 16 * 1024
_MAX_HEADER_BYTES = 64 * 1024


class HttpDoor(uvicorn.Server):
    """uvicorn with our limits: it would count only its own connections, and wait for ever for a client's headers."""

    def __init__(self, app: ASGIApp, limits: Limits, connection_limit: ConnectionLimit) -> None:
        self._app, self._limits, self._connection_limit = app, limits, connection_limit
        self._connections: dict[object, _Connection] = {}
        http, websocket = _protocols(self._opened, self._closed, self._got_piece)
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http=http,
            ws=websocket,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(limits.max_send_seconds),
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            ws_ping_interval=None,
            # A small frame could inflate to any size, and compressing each token costs more than it saves.
            ws_per_message_deflate=False,
        )
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leaves signals to the command, which keeps `/health` answering while the server drains."""
        return nullcontext()

    async def listen(self, listener: socket.socket) -> None:
        """Runs until it is cancelled, which drops every connection at once."""
        with anyio.CancelScope(shield=True):
            serving = asyncio.create_task(self.serve([listener]))
            while not (self.started or serving.done()):  # noqa: ASYNC110
                await asyncio.sleep(0)
        try:
            await serving
        finally:
            for server in self.servers:
                server.close()
            with anyio.move_on_after(REFUSAL_SECONDS, shield=True):
                await asyncio.sleep(0)  # For a connection that was accepted just now.
                while self._connections or self.server_state.tasks:
                    for connection in self._connections.values():
                        connection.transport.abort()
                    await asyncio.sleep(0.001)

    def close_idle(self) -> None:
        for connection in self._connections.values():
            if not connection.requests:
                connection.transport.close()

    def _opened(self, transport: asyncio.Transport) -> None:
        admitted = self._connection_limit.take()
        if admitted is None:
            transport.abort()
        else:
            idle_seconds = self._limits.max_send_seconds if admitted else REFUSAL_SECONDS
            self._connections[_peer(transport)] = _Connection(transport, admitted, idle_seconds)

    def _closed(self, transport: asyncio.Transport) -> None:
        if connection := self._connections.pop(_peer(transport), None):
            connection.timer.cancel()
            self._connection_limit.leave(connection.admitted)

    def _got_piece(self, transport: asyncio.Transport, unfinished: bool) -> None:
        if connection := self._connections.get(_peer(transport)):
            connection.unfinished.append(unfinished)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (connection := self._connections.get(scope["client"])) is None:
            return  # The client has left already.
        with connection:
            if connection.admitted:
                await self._app(scope, partial(connection.receive, receive), send)
            else:
                await refuse(
                    scope, receive, send, self._connection_limit.refusal, 503, [(b"retry-after", b"1")]
                )


class _Connection:
    """A connection that closes after `idle_seconds` without a request. Each request runs in its `with` block."""

    def __init__(self, transport: asyncio.Transport, admitted: bool, idle_seconds: float) -> None:
        self.transport, self.admitted, self.requests = transport, admitted, 0
        self._start_timer = partial(asyncio.get_running_loop().call_later, idle_seconds, transport.close)
        self.timer = self._start_timer()
        self.unfinished: deque[bool] = deque()
        """For each unread piece of a WebSocket's frames, whether more of its frame follows."""

    async def receive(self, receive: Receive) -> Message:
        message = await receive()
        if message["type"] == "websocket.receive":
            message[UNFINISHED] = self.unfinished.popleft()
        return message

    def __enter__(self) -> None:
        self.requests += 1
        self.timer.cancel()

    def __exit__(self, *exception: object) -> None:
        self.requests -= 1
        if not self.requests and not self.transport.is_closing():
            self.timer = self._start_timer()


def _protocols(
    opened: Callable[[asyncio.Transport], None],
    closed: Callable[[asyncio.Transport], None],
    got_piece: Callable[[asyncio.Transport, bool], None],
) -> tuple[type[H11Protocol], type[WSProtocol]]:
    class Http(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            opened(transport)

        def connection_lost(self, exc: Exception | None) -> None:
            closed(self.transport)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            # uvicorn stops reading at the first byte after a request, and would miss the client's leaving.
            if self.conn.their_state is h11.DONE and len(self.conn.trailing_data[0]) < _READ_AHEAD_BYTES:
                self.flow.resume_reading()

    class WebSocket(WSProtocol):
        def connection_lost(self, exc: Exception | None) -> None:
            closed(self.transport)
            super().connection_lost(exc)

        def handle_message(self, event: Any) -> None:
            """uvicorn would gather a frame with no bound over all connections, and close on an oversized one."""
            got_piece(self.transport, not event.message_finished)
            super().handle_message(replace(event, message_finished=True))

    return Http, WebSocket


def _peer(transport: asyncio.Transport) -> object:
    """The peer's address, as a scope's `client` has it. A peer that reset the connection at once has no name."""
    return (transport.get_extra_info("peername") or ())[:2] or transport
