"""The engine's calls, answered by a server in another process."""

import os
from collections.abc import Callable
from typing import Self

import anyio

from callboard.calls import Calls
from callboard.protocols.errors import UnavailableError, error_from
from callboard.protocols.events import Acknowledged, Done, Event, Failed, ModelInfo, Status
from callboard.protocols.requests import Cancel, Request, Subscribe

from .remote import Changes, Connection, RemoteChannel, Unread, pack
from .wires import Address


class Client(Calls):
    """Takes the place of an `Engine`, on asyncio or trio. All calls share one connection.

    If it is lost, the open calls raise `UnavailableError`, and the next call connects again.

    Args:
        address: The server's `http://host:port` (with any prefix), `tcp://host:port` or `unix:path`.
        api_key: The server's key, if it has one.
    """

    def __init__(
        self, address: str | os.PathLike[str] = "http://127.0.0.1:8080", *, api_key: str | None = None
    ) -> None:
        self._address = Address.parse(address)
        self._api_key = api_key
        self._connection: Connection | None = None
        self._exchanges: dict[str, _Exchange] = {}
        self._channels: set[RemoteChannel] = set()
        self._changes = Changes()
        self._status: Status | None = None
        self._model: ModelInfo | None = None
        self._closed = False

    async def start(self) -> None:
        """Connects, for where `async with` does not fit. If that fails, it may be tried again."""
        if self._connection or self._closed:
            raise RuntimeError("a client can be started only once")
        connection = self._dial()
        try:
            await self._changes.until(lambda: self._status or connection.failure)
            await connection.ready()
        except BaseException:
            self._connection = None
            await _closed([connection])
            raise

    async def aclose(self) -> None:
        """Ends open requests with `UnavailableError`, and cancels them on the server. Any task may call it."""
        self._closed = True
        connections = [channel.connection for channel in self._channels]
        await _closed([*connections, self._connection] if self._connection else connections)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def model(self) -> ModelInfo:
        if self._model is None:
            raise UnavailableError("the client has not started")
        return self._model

    def status(self) -> Status:
        """The latest that the server has pushed. It never waits."""
        if failure := self._current().failure:
            raise error_from(failure)
        if self._status is None:
            raise UnavailableError("the client is still connecting")
        return self._status

    def connect(self) -> RemoteChannel:
        """A channel for protocol messages, on a connection of its own. Use it in `async with`."""
        self._current()
        channel = RemoteChannel(self._address, self._api_key, self._channels.discard)
        self._channels.add(channel)
        return channel

    async def _send(self, request: Request) -> "_Exchange":
        connection = self._dial() if self._current().failure else self._current()
        await connection.ready()
        connection.post(pack(request))
        exchange = self._exchanges[request.id] = _Exchange(connection, request.id, self._exchanges.pop)
        return exchange

    def _current(self) -> Connection:
        if self._closed or self._connection is None:
            raise UnavailableError("the client is closed" if self._closed else "the client has not started")
        return self._connection

    def _dial(self) -> Connection:
        self._status = None
        self._connection = Connection(self._address, self._api_key, self._route, self._on_end)
        self._connection.post(pack(Subscribe(status=True)))
        return self._connection

    def _route(self, event: Event) -> None:
        if isinstance(event, Status) and self._connection and self._connection.welcome:
            self._status, self._model = event, self._connection.welcome.model
            self._changes.announce()
        elif not isinstance(event, Acknowledged) and (
            exchange := self._exchanges.get(getattr(event, "id", ""))
        ):
            exchange.deliver(event)

    def _on_end(self) -> None:
        self._changes.announce()
        for exchange in self._exchanges.values():
            exchange.unread.changes.announce()


class _Exchange:
    def __init__(
        self, connection: Connection, request_id: str, forget: Callable[[str, None], object]
    ) -> None:
        self.unread = Unread()
        self._connection = connection
        self._id = request_id
        self._forget = forget
        self._needs_cancel = True

    def deliver(self, event: Event) -> None:
        self._needs_cancel &= not isinstance(event, Done | Failed)
        self.unread.mailbox.put(event)

    async def receive(self) -> Event:
        return await self.unread.take(self._connection)

    def cancel(self, request_id: str) -> None:
        if self._needs_cancel:
            self._needs_cancel = False
            self._connection.post(pack(Cancel(id=request_id)))

    def close(self) -> None:
        self.cancel(self._id)
        self._forget(self._id, None)
        # Another task may still be waiting in `receive`.
        self.unread.mailbox.put(Failed(id=self._id, code="unavailable", message="the stream was left"))


async def _closed(connections: list[Connection]) -> None:
    for connection in connections:
        connection.close("the client is closed")
    with anyio.CancelScope(shield=True):
        for connection in connections:
            await connection.finished.wait()
