"""The engine's calls, answered by a server in another process."""

import os
import warnings
import weakref
from typing import Self

import anyio

from callboard.calls import Calls, Functions, unpicklable
from callboard.protocols.channel import Channel
from callboard.protocols.errors import InvalidRequestError, UnavailableError
from callboard.protocols.events import ModelInfo, Status, Welcome
from callboard.protocols.limits import Limits
from callboard.protocols.requests import Request

from .channel import PrivateChannel, RemoteChannel
from .shared import SharedConnection
from .wires import Address

DEFAULT_ADDRESS = "http://127.0.0.1:8080"


class Client(Calls):
    """Takes the place of an `Engine`, on asyncio or trio. All calls share one connection.

    If it is lost, the open calls raise `UnavailableError`, and the client connects again by itself.

    Args:
        address: The server's `http://host:port` (with any prefix), `tcp://host:port` or `unix:path`.
        api_key: The server's key, if it has one.
    """

    _shared: SharedConnection | None = None

    def __init__(
        self, address: str | os.PathLike[str] = DEFAULT_ADDRESS, *, api_key: str | None = None
    ) -> None:
        self._address = Address.parse(address)
        self._api_key = api_key
        self._channels: set[PrivateChannel] = set()
        self._last_welcome: Welcome | None = None
        self._why_not = "the client has not started"

    async def start(self) -> None:
        """Connects, for where `async with` does not fit. Also after a close, or a start that failed."""
        if self._shared:
            raise RuntimeError("the client has already started")
        shared = self._connect()
        try:
            self._last_welcome = await shared.subscribed()
        except BaseException:
            self._shared = None
            shared.connection.close("the client is closed")
            await shared.connection.finished()
            raise

    async def aclose(self) -> None:
        """Ends open requests with `UnavailableError`, and cancels them on the server. Any task may call it."""
        shared, self._shared, self._why_not = self._shared, None, "the client is closed"
        connections = [each.connection for each in (*self._channels, shared) if each]
        for connection in connections:
            connection.close(self._why_not)
        with anyio.CancelScope(shield=True):
            for connection in connections:
                await connection.finished()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __getstate__(self) -> object:
        if self._shared:
            raise unpicklable(self)
        return super().__getstate__()

    def __del__(self) -> None:
        if self._shared and not (connection := self._shared.connection).failure:
            # Never at once: the collector may have interrupted the connection's own code.
            connection.loop.call_from_thread(lambda: connection.close("the client was dropped"))
            warnings.warn(f"unclosed client of {self._address.text}", ResourceWarning, stacklevel=1)

    @property
    def model(self) -> ModelInfo:
        """The server's model. Of several, the last that generates."""
        return self._welcome.model

    @property
    def models(self) -> list[ModelInfo]:
        """Every model that the server had when the client connected. A call picks one with `model=`."""
        return self._welcome.models

    def status(self, model: str = "") -> Status:
        """The latest that the server has pushed, of the named model or of `self.model`. It never waits."""
        return self._current().status(model)

    def connect(self) -> Channel:
        """A channel for protocol messages, on a connection of its own. Use it in `async with`."""
        self._current()
        channel = PrivateChannel(self._address, self._api_key, self._channels.discard)
        self._channels.add(channel)
        return channel

    @property
    def _welcome(self) -> Welcome:
        if self._shared and self._shared.connection.welcome:
            self._last_welcome = self._shared.connection.welcome
        if self._last_welcome is None:
            raise UnavailableError("the client has not started")
        return self._last_welcome

    @property
    def _limits(self) -> Limits:
        return self._last_welcome.limits if self._last_welcome else Limits()

    async def _send(self, request: Request, functions: Functions) -> Channel:
        for name in functions:
            raise InvalidRequestError(
                "cannot be sent to a server: it needs an `Engine`", "unsupported", path=name
            )
        connection = self._connected().connection
        await connection.ready()
        self._last_welcome = connection.welcome
        if request.id not in connection.receivers:
            (shared := RemoteChannel(connection)).post(request)
            return shared
        # Callers may use one id for several requests at once, and a connection may not.
        channel = self.connect()
        try:
            await channel.send(request)
        except BaseException:
            channel.close()
            raise
        return channel

    def _connected(self) -> SharedConnection:
        """The shared connection, or a new one if that was lost."""
        if not (shared := self._current()).connection.failure:
            return shared
        shared.connection.close("it has been replaced")
        return self._connect()

    def _connect(self) -> SharedConnection:
        # The connection's task must not keep a dropped client alive.
        owner = weakref.ref(self)

        def retry() -> None:
            if (client := owner()) and client._shared:
                client._connected()

        self._shared = SharedConnection(self._address, self._api_key, retry)
        return self._shared

    def _current(self) -> SharedConnection:
        if self._shared is None:
            raise UnavailableError(self._why_not)
        return self._shared
