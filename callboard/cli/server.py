"""Accepts the connections of every door, and closes them."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from starlette.types import ASGIApp

from callboard.actors.ingress.http.door import HttpDoor
from callboard.actors.ingress.serving.access import Access
from callboard.actors.ingress.serving.connections import REFUSAL_SECONDS, ConnectionLimit
from callboard.actors.ingress.serving.models import Service
from callboard.actors.ingress.sockets.door import SocketLink
from callboard.actors.ingress.sockets.session import converse
from callboard.engine.log import get_logger
from callboard.protocols.raw_stream import DISCONNECTED, RawStream

log = get_logger(__name__)

_LINGER_SECONDS = 2.0
_ACCEPT_RETRY_SECONDS = 0.1
_POLL_SECONDS = 0.01


class Server:
    def __init__(self, service: Service, app: ASGIApp, access: Access | None = None) -> None:
        self._service = service
        self._access = access or Access()
        self._connection_limit = ConnectionLimit(service.limits.max_connections)
        self._http = HttpDoor(app, service.limits, self._connection_limit)

    @property
    def connections(self) -> int:
        return self._connection_limit.taken

    @asynccontextmanager
    async def listening(
        self, http: socket.socket | None, protocol: Sequence[socket.socket] = ()
    ) -> AsyncIterator[None]:
        """Takes over the sockets. Leaving the block drops every connection at once. `http` needs asyncio."""
        failure: Exception | None = None
        try:
            async with anyio.create_task_group() as tasks:
                if http:
                    tasks.start_soon(self._http.listen, http)
                for listener in protocol:
                    tasks.start_soon(self._accept, listener, tasks)
                try:
                    yield
                except Exception as error:
                    # The caller's own exception should not come out inside a group.
                    failure = error
                tasks.cancel_scope.cancel()
        finally:
            for listener in protocol:
                listener.close()
        if failure:
            raise failure

    async def finish_responses(self) -> None:
        """Returns when all that was left to send has gone out. Call it after closing the engine, with a deadline."""
        while self.connections:
            self._http.close_idle()
            await anyio.sleep(_POLL_SECONDS)

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        listener.setblocking(False)
        while True:
            try:
                tasks.start_soon(self._attend, RawStream(listener.accept()[0]))
                await anyio.lowlevel.checkpoint()
            except BlockingIOError:
                await anyio.wait_readable(listener)
            except OSError as error:
                # Out of file descriptors, most likely. That passes.
                log.warning("could not accept a connection", error=str(error))
                await anyio.sleep(_ACCEPT_RETRY_SECONDS)

    async def _attend(self, stream: RawStream) -> None:
        async with stream:
            if (admitted := self._connection_limit.take()) is None:
                return
            try:
                if admitted:
                    await converse(self._service, SocketLink(stream), self._access)
                else:
                    await SocketLink(stream).refuse(self._connection_limit.refusal, REFUSAL_SECONDS)
                await _linger(stream)
            except Exception:
                log.exception("connection failed")
            finally:
                self._connection_limit.leave(admitted)


async def _linger(stream: RawStream) -> None:
    """Closing with input unread resets the connection, and the peer would lose our last words."""
    with anyio.move_on_after(_LINGER_SECONDS), suppress(*DISCONNECTED):
        await stream.send_eof()
        while True:
            await stream.receive()
