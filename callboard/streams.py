"""One request, as its caller sees it."""

import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

import anyio

from callboard.protocols.channel import Channel
from callboard.protocols.checking import check_priority, converted, plain
from callboard.protocols.errors import CallboardError, UnavailableError, error_from
from callboard.protocols.events import Delta, Done, Event, Failed, Finished, Progress, RequestEvent, Usage
from callboard.protocols.limits import Limits
from callboard.protocols.loop import HostLoop
from callboard.protocols.replies import Parsed, Reply, ReplyBuilder
from callboard.protocols.requests import Priority, Update

from .tools import Toolbox
from .typed_output import Shape, with_parsed

T = TypeVar("T")

# The engine ends a request whose time is up, and says what it had written. It gets this long to do so.
GRACE_SECONDS = 1.0


def seconds_of(timeout: object) -> float:
    """Infinite for none, and for a bad one, which the engine refuses with the reason."""
    return timeout if isinstance(timeout, int | float) and 0 < timeout <= 1e9 else math.inf


class Stream(Generic[Parsed]):
    """Deltas, as they are written. Use it in `async with`: leaving the block cancels the request."""

    def __init__(
        self,
        send: Callable[[], Awaitable[Channel]],
        request_id: str,
        timeout: object,
        shape: Shape | None,
        toolbox: Toolbox,
        limits: Limits,
        on_progress: Callable[[Progress], object] | None,
    ) -> None:
        self._send = send
        self._id = request_id
        self._timeout = seconds_of(timeout)
        self._shape = shape
        self._toolbox = toolbox
        self._limits = limits
        self._on_progress = on_progress
        self._unsent_updates: deque[Update] = deque()
        self._channel: Channel | None = None
        self._builder = ReplyBuilder()
        self._cancelled = False
        self._ended = False
        self._closed = False
        self._error: CallboardError | None = None

    async def __aenter__(self) -> Self:
        """Raises here if the request is refused."""
        if self._channel:
            raise RuntimeError("a stream can be entered only once")
        self._loop = HostLoop()
        self._deadline = anyio.current_time() + self._timeout
        self._channel = await self._in_time(self._send)
        try:
            self._send_updates()
            if self._cancelled:
                self.cancel()
            await self._receive(self._channel)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._channel and not self._closed:
            # Never at once: the collector may have interrupted the engine's own code.
            self._loop.call_from_thread(self._channel.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while isinstance(event := await self._next(), Progress):
            if self._on_progress and inspect.isawaitable(result := self._on_progress(event)):
                await result
        if event is None:
            raise StopAsyncIteration
        return event

    @property
    def id(self) -> str:
        """The request's id, as hooks, the log and a policy's `Job.request_id` have it."""
        return self._id

    def set_priority(self, priority: int) -> None:
        """Gives the request another priority. Never waits, and works from any thread."""
        priority = converted(plain(priority, self._limits), Priority, "priority")
        check_priority(priority, self._limits)
        self._update(Update(id=self._id, priority=priority))

    def pause(self) -> None:
        """Frees the request's slots until `resume`. Never waits, and works from any thread.

        What has been written still arrives, and `timeout` runs on. The answer is the same as without the pause.
        """
        self._update(Update(id=self._id, paused=True))

    def resume(self) -> None:
        """Lets a paused request go on. Never waits, and works from any thread."""
        self._update(Update(id=self._id, paused=False))

    def cancel(self) -> None:
        """Never waits, and works from any thread. Iteration ends after the text that was already written."""
        self._cancelled = True
        if self._channel:
            self._channel.cancel(self._id)

    def close(self) -> None:
        """Does what leaving the block does. Never waits, and works from any thread."""
        self._cancelled = True
        if not self._ended:
            self._error, self._ended = UnavailableError("the stream was left before it ended"), True
        if self._channel:
            self._closed = True
            self._channel.close()

    async def reply(self) -> Reply[Parsed]:
        """Waits for the end, and returns the whole reply, including the deltas that were already read."""
        async for _ in self:
            pass
        reply = self._builder.reply()
        if self._shape:
            reply = with_parsed(reply, self._shape)
        reply._keep(self._toolbox)
        return reply

    async def _until_finished(self) -> Usage:
        """For a pin, which stays open after its one choice."""
        while self._channel and not self._ended:
            if (
                isinstance(event := await self._receive(self._channel), Finished)
                and event.finish_reason == "length"
            ):
                return event.usage
        raise UnavailableError("the pin ended before its prefix was computed")

    async def _next(self) -> Delta | Progress | None:
        if self._channel is None:
            raise RuntimeError("use the stream in `async with`")
        while not self._ended:
            if isinstance(event := await self._receive(self._channel), Delta | Progress):
                return event
        if self._error:
            raise self._error
        return None

    def _update(self, update: Update) -> None:
        self._unsent_updates.append(update)
        if self._channel:
            self._loop.call(self._send_updates)

    def _send_updates(self) -> None:
        while self._channel and self._unsent_updates:
            self._channel._update(self._unsent_updates.popleft())

    async def _in_time(self, wait: Callable[[], Awaitable[T]], attempts: int = 1) -> T:
        """Keeps the request's timeout where the engine cannot, as when its server has frozen.

        Each attempt waits for a part of the grace. So a late reader, or one whose loop was blocked, gets what has come.
        """
        if self._deadline == math.inf:
            return await wait()
        for _ in range(attempts):
            with anyio.CancelScope(
                deadline=max(self._deadline, anyio.current_time()) + GRACE_SECONDS / attempts
            ):
                return await wait()
        self._builder.time_out()
        failure = Failed(
            id=self._id, code="timeout", message="the request timed out, and the engine is not answering"
        )
        self._error, self._ended = error_from(failure, self._builder.reply()), True
        self.close()
        raise self._error

    async def _receive(self, channel: Channel) -> Event:
        event = await self._in_time(channel.receive, attempts=4)
        if isinstance(event, RequestEvent):
            self._builder.add(event)
        if isinstance(event, Done | Failed):
            self._ended = True
        if isinstance(event, Failed):
            self._error = error_from(event, self._builder.reply())
            raise self._error
        return event
