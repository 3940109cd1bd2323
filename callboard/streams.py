"""One request, as its caller sees it."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, Self

from msgspec.structs import replace

from callboard.protocols.errors import CallboardError, UnavailableError, error_from
from callboard.protocols.events import Delta, Done, Event, Failed, RequestEvent
from callboard.protocols.replies import Choice, Reply, ReplyBuilder
from callboard.protocols.requests import Request

from . import typed_output


class Exchange(Protocol):
    """The events of one request that has been sent."""

    async def receive(self) -> Event: ...

    def cancel(self, request_id: str) -> object: ...

    def close(self) -> None:
        """Cancels the request if it is still open. Never waits."""


class Stream:
    """Deltas, as they are written. Use it in `async with`: leaving the block cancels the request."""

    def __init__(
        self, send: Callable[[Request], Awaitable[Exchange]], request: Request, response_format: Any = None
    ) -> None:
        self._send = send
        self._request = request
        self._response_format = response_format
        self._exchange: Exchange | None = None
        self._builder = ReplyBuilder()
        self._cancelled = False
        self._ended = False
        self._error: CallboardError | None = None

    async def __aenter__(self) -> Self:
        """Raises here if the request is refused."""
        if self._exchange:
            raise RuntimeError("a stream can be entered only once")
        self._exchange = await self._send(self._request)
        try:
            if self._cancelled:
                self.cancel()
            await self._receive(self._exchange)
        except BaseException:
            self._exchange.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._ended:
            self._ended, self._error = True, UnavailableError("the stream was left before it ended")
        if self._exchange:
            self._exchange.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._exchange is None:
            raise RuntimeError("use the stream in `async with`")
        while not self._ended:
            if isinstance(event := await self._receive(self._exchange), Delta):
                return event
        if self._error:
            raise self._error
        raise StopAsyncIteration

    def cancel(self) -> None:
        """Never waits. Iteration ends after the text that was already written."""
        self._cancelled = True
        if self._exchange:
            self._exchange.cancel(self._request.id)

    async def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply, including the deltas that were already read."""
        async for _ in self:
            pass
        reply = self._builder.reply()
        if self._response_format is None:
            return reply
        return replace(reply, choices=[self._with_parsed(choice) for choice in reply.choices])

    async def _receive(self, exchange: Exchange) -> Event:
        event = await exchange.receive()
        if isinstance(event, RequestEvent):
            self._builder.add(event)
        self._ended = isinstance(event, Done | Failed)
        if isinstance(event, Failed):
            self._error = error_from(event, self._builder.reply())
            raise self._error
        return event

    def _with_parsed(self, choice: Choice) -> Choice:
        if choice.finish_reason != "stop":
            return choice
        return replace(choice, parsed=typed_output.parse(self._response_format, choice.text))
