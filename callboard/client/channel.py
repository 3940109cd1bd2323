"""A channel to a server."""

from collections.abc import Callable
from functools import partial
from typing import Self

from callboard.protocols.channel import Channel
from callboard.protocols.checking import checked
from callboard.protocols.errors import CallboardError, InvalidRequestError, UnavailableError, error_from
from callboard.protocols.events import Done, Event, Failed
from callboard.protocols.framing import refusal
from callboard.protocols.requests import Cancel, Message, Request, Update

from .connection import Connection
from .wires import Address


class RemoteChannel(Channel):
    """Some of a connection's requests. Their deltas merge here, so the connection never waits for a slow reader."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection
        self._uncancelled: set[str] = set()
        self._is_closed = False

    async def send(self, message: Message) -> None:
        await self._wait_to_send()
        await self.connection.ready()
        self.post(message)

    def post(self, message: Message) -> None:
        """Call it only while the connection is ready."""
        assert self.connection.welcome
        request_id = message.id if isinstance(message, Request) else None
        if isinstance(request_id, str) and request_id in self.connection.receivers:
            self._refuse(f"the id {request_id!r} belongs to a request that is still open", None)
            return
        try:
            message, _ = checked(message, self.connection.welcome.limits)
            self.connection.post(message)
        except InvalidRequestError as error:
            self._mailbox.put(refusal(error, request_id))
        except (OverflowError, RecursionError) as error:
            self._refuse(f"the request cannot be sent: {error}", request_id)
        else:
            if isinstance(message, Request):
                self.connection.receivers[message.id] = self._deliver
                self._uncancelled.add(message.id)
            elif isinstance(message, Cancel):
                self._uncancelled.discard(message.id)

    def cancel(self, request_id: str) -> bool:
        is_open = not self._is_closed and self.connection.receivers.get(request_id) == self._deliver
        self.connection.loop.call(partial(self._cancel, request_id))
        return is_open

    def close(self) -> None:
        self.connection.loop.call(self._close)

    def _update(self, update: Update) -> None:
        def post() -> None:
            if update.id in self._uncancelled:
                self.connection.post(update)

        self.connection.loop.call(post)

    def _closure(self) -> CallboardError | None:
        if self.connection.failure:
            return error_from(self.connection.failure)
        return UnavailableError("the channel is closed") if self._is_closed else None

    def _close(self) -> None:
        self._is_closed = True
        for request_id in list(self._uncancelled):
            self._cancel(request_id)
        self._changes.announce()

    def _cancel(self, request_id: str) -> None:
        if request_id in self._uncancelled:
            self._uncancelled.remove(request_id)
            self.connection.cancel_quietly(request_id)

    def _refuse(self, reason: str, request_id: str | None) -> None:
        self._mailbox.put(refusal(InvalidRequestError(reason), request_id))

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Done | Failed):
            self._uncancelled.discard(event.id)
        if not self._is_closed:
            self._mailbox.put(event)


class PrivateChannel(RemoteChannel):
    """Has a connection to itself, and so gets the events that belong to no request too."""

    def __init__(
        self, address: Address, api_key: str | None, on_close: Callable[["PrivateChannel"], None]
    ) -> None:
        def on_end() -> None:
            self._changes.announce()
            on_close(self)

        def on_other(event: Event) -> None:
            # The first `welcome` answers the connection's own `hello`.
            if event is not self.connection.welcome:
                self._mailbox.put(event)

        super().__init__(Connection(address, api_key, on_other, on_end))

    def close(self) -> None:
        super().close()
        self.connection.close("the channel is closed")

    async def __aenter__(self) -> Self:
        try:
            await self.connection.ready()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        await self.connection.finished()
