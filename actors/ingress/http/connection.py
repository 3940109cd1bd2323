"""One HTTP/1.1 connection, spoken by anycorn's protocol on a socket that we own.

anycorn's own loop shields its writes, so a peer that stopped reading would hold up shutdown, and an exception
in one connection ends them all. This reaches below its public API, which is why its version is pinned.
"""

import logging
import math
from typing import Any

import anyio
import anyio.lowlevel
import h11
from anycorn.app_wrappers import ASGIWrapper
from anycorn.config import Config
from anycorn.events import Closed, Event, RawData, Updated
from anycorn.protocol import events as stream_events
from anycorn.protocol.h11 import H11Protocol
from anycorn.protocol.ws_stream import WebsocketBuffer, WSStream
from anycorn.task_group import TaskGroup
from anycorn.typing import ConnectionState
from anycorn.utils import parse_socket_addr
from anycorn.worker_context import WorkerContext
from starlette.types import ASGIApp, Receive, Scope, Send
from wsproto.events import Message
from wsproto.utilities import LocalProtocolError

from callboard.protocols.limits import Limits
from callboard.protocols.raw_stream import DISCONNECTED, RawStream

from ..session import MAX_HELLO_BYTES

# For the application to notice a disconnect by itself, before it is cancelled.
_NOTICE_SECONDS = 1.0
_HANDOVER_SECONDS = 0.05
_READ_AHEAD_BYTES = 16 * 1024
_CLOSE = (b"connection", b"close")


def http_config(limits: Limits) -> Config:
    config = Config()
    config.errorlog = logging.getLogger("callboard.http")
    config.include_server_header = False
    config.keep_alive_max_requests = 2**62
    config.h11_max_incomplete_size = 64 * 1024
    config.max_app_queue_size = 3
    config.websocket_max_message_size = max(limits.max_body_bytes, MAX_HELLO_BYTES)
    # A small frame could inflate to any size, and compressing each token costs more than it saves.
    config.websocket_permessage_deflate = False
    return config


def _without_path_send(app: ASGIApp) -> ASGIApp:
    """anycorn offers to send a file by its path, which only its own loop can do."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        scope.get("extensions", {}).pop("http.response.pathsend", None)
        await app(scope, receive, send)

    return call


class HttpConnection:
    """`patience` is the time allowed for a request's headers, counted from the last response."""

    def __init__(self, stream: RawStream, app: ASGIApp, config: Config, patience: float) -> None:
        self._stream = stream
        self._app: Any = _without_path_send(app)
        self._config = config
        self._patience = patience
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + patience)
        self._writing = anyio.Lock(fast_acquire=True)
        self._idle = True
        self._last_request = False

    async def run(self) -> None:
        raw = self._stream.socket
        client, server = (
            parse_socket_addr(raw.family, end) for end in (raw.getpeername(), raw.getsockname())
        )
        with self._scope:
            async with TaskGroup() as tasks:
                app, state = ASGIWrapper(self._app), ConnectionState({})
                protocol = _Protocol(
                    app, self._config, WorkerContext(None), tasks, state, client, server, self._send, None
                )
                protocol.can_read = _WatchfulPause(self._stream, protocol)  # type: ignore[assignment]
                try:
                    while True:
                        await protocol.handle(RawData(await self._stream.receive()))
                except (
                    *DISCONNECTED,
                    LocalProtocolError,
                ):  # The last means frames after a WebSocket's close.
                    self._last_request = True
                    self._scope.deadline = anyio.current_time() + _NOTICE_SECONDS
                    await protocol.handle(Closed())

    def close_when_idle(self) -> None:
        self._last_request = True
        if self._idle:
            self._scope.cancel()

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData):
            if event.data:
                await self._write(event.data)
        elif isinstance(event, Updated) and not (event.idle and self._last_request):
            self._idle = event.idle
            self._scope.deadline = anyio.current_time() + self._patience if event.idle else math.inf
        else:
            self._scope.cancel()

    async def _write(self, data: bytes) -> None:
        try:
            async with self._writing:
                await self._stream.send(data)
        except BaseException as error:
            # Whether the peer left or the writer was cancelled, the response now has a hole in it.
            self._scope.cancel()
            if not isinstance(error, DISCONNECTED):
                raise
            await anyio.lowlevel.checkpoint()


class _Protocol(H11Protocol):
    async def stream_send(self, event: stream_events.Event) -> None:
        # anycorn follows a cancelled response with a 500, which h11 would reject with an exception.
        await anyio.lowlevel.checkpoint_if_cancelled()
        # An answer that comes before the body has been read ends the connection, so say so.
        early = self.connection.their_state is h11.SEND_BODY
        if early and isinstance(event, stream_events.Response) and _CLOSE not in event.headers:
            event.headers.append(_CLOSE)
        await super().stream_send(event)

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never switches to HTTP/2, whose streams would escape the limit on connections."""

    async def _create_stream(self, request: h11.Request) -> None:
        await super()._create_stream(request)
        if isinstance(self.stream, WSStream):
            self.stream.buffer = _TruncatingBuffer(self.config.websocket_max_message_size)

    async def _close_stream(self) -> None:
        """An application that answered without reading the body would wait for ever on its own full queue."""
        stream, self.stream = self.stream, None
        if stream:
            with anyio.move_on_after(_HANDOVER_SECONDS):
                await stream.handle(stream_events.StreamClosed(stream_id=stream.stream_id))


class _WatchfulPause:
    """anycorn waits here for the response when a request offers an upgrade or has bytes after it.

    Its own wait reads nothing, so a client that left would not cancel its request.
    """

    def __init__(self, stream: RawStream, protocol: H11Protocol) -> None:
        self._stream = stream
        self._protocol = protocol
        self._until_set = anyio.CancelScope()

    async def clear(self) -> None:
        self._until_set = anyio.CancelScope()

    async def set(self) -> None:
        self._until_set.cancel()

    async def wait(self) -> None:
        connection = self._protocol.connection
        with self._until_set:
            while len(connection.trailing_data[0]) < _READ_AHEAD_BYTES:
                connection.receive_data(await self._stream.receive())
            await anyio.sleep_forever()


class _TruncatingBuffer(WebsocketBuffer):
    """Keeps just enough of an oversized message for the application to refuse it and carry on."""

    def __init__(self, most: int) -> None:
        super().__init__(2**62)
        self._most = most

    def extend(self, event: Message[Any]) -> None:
        if self.length <= self._most:
            super().extend(event)
