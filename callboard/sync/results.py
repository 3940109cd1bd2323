"""What the blocking calls return: replies, streams, channels and the results of `map`."""

import queue
from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, Self, cast

from msgspec.structs import asdict

from callboard.bulk import Outcome, QueueQuota, Result, Tally, Window, current_quota
from callboard.engine.threads import ThreadPool
from callboard.protocols.channel import Channel
from callboard.protocols.errors import OverloadedError, UnavailableError
from callboard.protocols.events import Delta, Event, Progress
from callboard.protocols.replies import Parsed, Reply
from callboard.protocols.requests import Message
from callboard.streams import Stream
from callboard.tools import Toolbox

from .loop import BackgroundLoop, Latch, given_up


class SyncReply(Reply[Parsed], frozen=True, kw_only=True):
    """A `Reply` whose `call_tools` blocks."""

    def call_tools(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Runs the functions that the model called, on this thread, and returns a message with each result."""
        if not self.tool_calls:
            return []
        toolbox, loop = cast("Toolbox", self._toolbox()), vars(self)["loop"]
        return toolbox.run_blocking(self.tool_calls, lambda result: loop.run(lambda: result))


def sync_reply(reply: Reply[Parsed], loop: BackgroundLoop) -> SyncReply[Parsed]:
    blocking: SyncReply[Parsed] = SyncReply(**asdict(reply))
    vars(blocking).update(vars(reply), loop=loop)
    return blocking


class SyncStream(Generic[Parsed]):
    """A `Stream`, for `with` and `for`."""

    def __init__(self, stream: Stream[Parsed], loop: BackgroundLoop) -> None:
        self._stream = stream
        self._loop = loop

    def __enter__(self) -> Self:
        try:
            self._loop.run(self._stream.__aenter__)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        # On the reader's thread, or a slow function would hold up every request.
        while isinstance(event := self._loop.run(self._stream._next), Progress):
            if self._stream._on_progress:
                self._stream._on_progress(event)
        if event is None:
            raise StopIteration
        return event

    @property
    def id(self) -> str:
        """The request's id, as hooks, the log and a policy's `Job.request_id` have it."""
        return self._stream.id

    def set_priority(self, priority: int) -> None:
        """Gives the request another priority. Never waits, and works from any thread."""
        self._stream.set_priority(priority)

    def pause(self) -> None:
        """Frees the request's slots until `resume`. Never waits, and works from any thread."""
        self._stream.pause()

    def resume(self) -> None:
        """Lets a paused request go on. Never waits, and works from any thread."""
        self._stream.resume()

    def cancel(self) -> None:
        """Never waits, and works from any thread. Iteration ends after the text that was already written."""
        self._stream.cancel()

    def close(self) -> None:
        """Does what leaving the block does. Never waits, and works from any thread."""
        self._stream.close()

    def reply(self) -> SyncReply[Parsed]:
        """Waits for the end, and returns the whole reply, including the deltas that were already read."""
        for _ in self if self._stream._on_progress else ():
            pass
        return sync_reply(self._loop.run(self._stream.reply), self._loop)


class SyncChannel:
    """A `Channel`, for `with` and `for`."""

    def __init__(self, channel: Channel, loop: BackgroundLoop) -> None:
        self._channel = channel
        self._loop = loop

    def __enter__(self) -> Self:
        self._loop.run(self._channel.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return self.receive()
        except UnavailableError:
            raise StopIteration from None

    def send(self, message: Message) -> None:
        """Sends a message. A refusal comes back as a `Failed` event."""
        self._loop.run(lambda: self._channel.send(message))

    def receive(self) -> Event:
        """The next event. Raises `UnavailableError` once the channel has closed and none is unread."""
        return self._loop.run(self._channel.receive)

    def cancel(self, request_id: str) -> bool:
        """Cancels a request, and says whether it was still open. Never waits, and works from any thread."""
        return self._channel.cancel(request_id)

    def close(self) -> None:
        """Cancels the open requests. Never waits, and works from any thread."""
        self._channel.close()


class SyncResults(Generic[Result]):
    """The work runs on threads. The items are read on the caller's, as a database cursor needs."""

    def __init__(
        self,
        work: Callable[[Any], Result],
        items: Iterable[Any],
        window: Window,
        quota: QueueQuota,
        tally: Tally,
    ) -> None:
        self._tally = tally
        self._work = work
        self._items = iter(items)
        self._window = window
        self._quota = quota
        self._outcomes = queue.SimpleQueue[tuple[object, int, Outcome]]()
        self._left = Latch()
        self._threads: ThreadPool | None = None

    def __enter__(self) -> Self:
        self._tally.open()
        self._threads = ThreadPool(self._window.width, "callboard-map")
        return self

    def __exit__(self, *exception: object) -> None:
        threads, self._threads = self._threads, None
        assert threads
        self._left.set()
        self._tally.close()
        threads.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if (threads := self._threads) is None:
            raise RuntimeError("use the results in `with`")
        window = self._window
        while True:
            while not self._outcomes.empty():
                self._take_outcome()
            self._feed(threads)
            if window.has_result or window.is_over:
                return cast("Result", window.take(StopIteration))
            self._take_outcome()

    def _take_outcome(self) -> None:
        item, number, outcome = self._outcomes.get()
        self._window.finish(number, outcome)
        self._tally.count(item, number, outcome)

    def _feed(self, threads: ThreadPool) -> None:
        while self._window.has_room:
            try:
                item = next(self._items)
            except Exception as error:
                self._window.end(None if isinstance(error, StopIteration) else error)
            else:
                self._submit(threads, item, self._window.start())

    def _submit(self, threads: ThreadPool, item: Any, number: int) -> None:
        try:
            threads.submit(partial(copy_context().run, self._run, item, number))
        except OverloadedError as error:
            self._outcomes.put((item, number, Outcome(error=error)))

    def _run(self, item: Any, number: int) -> None:
        current_quota.set(self._quota)
        given_up.set(self._left)
        try:
            self._outcomes.put((item, number, Outcome(self._work(item))))
        except BaseException as error:
            self._outcomes.put((item, number, Outcome(error=error)))
