"""A frontend's connection to an engine, in its own process or in a server."""

from abc import ABC, abstractmethod
from typing import Self

from .changes import Changes
from .errors import CallboardError, UnavailableError
from .events import Event
from .mailbox import MAX_UNREAD_EVENTS, Mailbox
from .requests import Message, Update


class Channel(ABC):
    """Sends protocol messages, and receives their events. `connect()` of an `Engine` or a `Client` makes one.

    Request ids are the channel's own, and closing the channel cancels its requests.

        async with engine.connect() as channel:
            await channel.send(Complete(id="a", prompt="Once upon a time"))
            async for event in channel:
                ...
    """

    def __init__(self) -> None:
        self._changes = Changes()
        # Not an anyio stream: a native `Task.cancel()` can lose the item that one has just handed over.
        self._mailbox = Mailbox(self._changes.announce)

    @abstractmethod
    async def send(self, message: Message) -> None:
        """Sends a message. It waits only while very many events are unread. A refusal comes back as `Failed`."""

    @abstractmethod
    def cancel(self, request_id: str) -> bool:
        """Cancels a request, and says whether it was still open. Never waits, and works from any thread."""

    @abstractmethod
    def close(self) -> None:
        """Cancels the open requests. Never waits, works from any thread, and may be repeated."""

    async def receive(self) -> Event:
        """The next event. Raises `UnavailableError` once the channel or the engine has closed and none is unread."""
        await self._changes.until(lambda: self._mailbox or self._closure())
        if not self._mailbox and (error := self._closure()):
            raise error
        self._changes.announce()
        return self._mailbox.take()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return await self.receive()
        except UnavailableError:
            raise StopAsyncIteration from None

    @abstractmethod
    def _update(self, update: Update) -> None:
        """For a stream, whose update needs no answer. Never waits, and works from any thread."""

    @abstractmethod
    def _closure(self) -> CallboardError | None:
        """Why the channel has closed, if it has."""

    async def _wait_to_send(self) -> None:
        await self._changes.until(lambda: len(self._mailbox) < MAX_UNREAD_EVENTS or self._closure())
        if error := self._closure():
            raise error
