"""`map`: work on any number of items, with the slots full, the queue short and memory flat."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from operator import length_hint
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import anyio
from anyio.abc import TaskGroup
from tqdm import tqdm

from callboard.protocols.changes import Changes
from callboard.protocols.errors import RequestTimeoutError
from callboard.protocols.limits import Limits

from .streams import seconds_of

Result = TypeVar("Result")

# How many items may start behind one that holds up the order, for each that may run at once.
_OVERTAKING = 64


class QueueQuota:
    """The part of the engine's queue that one `map` may fill. The rest is left for other callers."""

    def __init__(self, target: object, slots: int, limits: Limits) -> None:
        self.target = target
        """The engine or client whose queue it is."""
        # Never the whole queue: what the `map` before has just cancelled may still be in it.
        self.prompts = min(max(1, limits.max_queue // 2), max(2 * slots, limits.max_queue // 4))
        # A prompt waits behind each one that runs, so that no slot stands idle between two.
        self.items = min(2 * slots, self.prompts)
        self._held = 0
        self._line = anyio.Lock()
        self._changes = Changes()

    @asynccontextmanager
    async def holding(self, prompts: int, timeout: object) -> AsyncIterator[object]:
        """Gives what is left of the call's timeout, which counts the wait for room too."""
        with anyio.move_on_after(seconds := seconds_of(timeout)) as waiting:
            async with self._line:
                await self._changes.until(lambda: not self._held or self._held + prompts <= self.prompts)
                self._held += prompts
        if waiting.cancelled_caught:
            raise RequestTimeoutError("the request's timeout ran out while it waited for room in the queue")
        try:
            yield timeout if seconds == math.inf else max(1e-6, waiting.deadline - anyio.current_time())
        finally:
            self._held -= prompts
            self._changes.announce()


current_quota: ContextVar[QueueQuota | None] = ContextVar("callboard_quota", default=None)
"""Set while a `map`'s work runs."""


def room_for(prompts: int, target: object, timeout: object) -> AbstractAsyncContextManager[object]:
    """An async context in which a call of a `map`'s work has room in the queue. Other calls never wait."""
    quota = current_quota.get()
    return quota.holding(prompts, timeout) if quota and quota.target is target else nullcontext(timeout)


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class Tally:
    """What `map` tells its caller of each item: a step of the progress bar, and which item an exception is for."""

    def __init__(self, items: object, shows_progress: bool) -> None:
        self._total = length_hint(items) if shows_progress else 0
        self._shows_progress = shows_progress
        self._bar: tqdm[Any] | None = None

    def open(self) -> None:
        if self._shows_progress:
            self._bar = tqdm(total=self._total or None, unit=" items")

    def count(self, item: object, index: int, outcome: Outcome) -> None:
        if isinstance(outcome.error, Exception):
            # The note leaves the item out, because tracebacks get logged. A frozen exception takes neither.
            with suppress(AttributeError, TypeError):
                outcome.error.add_note(f"The work failed for item {index} of the map, counted from 0.")
                vars(outcome.error).setdefault("item", item)
                vars(outcome.error)["item_index"] = index
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Window:
    """Decides when an item may start, and which result is next. It never waits."""

    def __init__(self, width: int, ordered: bool, return_exceptions: bool) -> None:
        self.width = width
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._started = self._finished = self._taken = 0
        self._outcomes: dict[int, Outcome] = {}
        self._end: Outcome | None = None

    @property
    def has_room(self) -> bool:
        # Running far ahead is worth it behind a slow item, and not for a slow reader.
        most_ahead = self.width * (2 if self.has_result else _OVERTAKING)
        running, ahead = self._started - self._finished, self._started - self._taken
        return self._end is None and running < self.width and ahead < most_ahead

    @property
    def has_result(self) -> bool:
        return self._taken in self._outcomes

    @property
    def is_over(self) -> bool:
        return self._end is not None and self._taken == self._started

    def start(self) -> int:
        self._started += 1
        return self._started - 1

    def finish(self, number: int, outcome: Outcome) -> None:
        self._outcomes[number if self._ordered else self._finished] = outcome
        self._finished += 1

    def end(self, error: Exception | None = None) -> None:
        """There are no more items, or reading them failed, which comes out after the results."""
        self._end = Outcome(error=error)

    def take(self, stop: type[Exception]) -> Any:
        if self.is_over:
            assert self._end
            raise self._end.error or stop
        outcome = self._outcomes.pop(self._taken)
        self._taken += 1
        if outcome.error is None:
            return outcome.result
        if self._return_exceptions and isinstance(outcome.error, Exception):
            return outcome.error
        if isinstance(outcome.error, stop):
            raise RuntimeError(f"the work raised {stop.__name__}") from outcome.error
        raise outcome.error


class Results(Generic[Result]):
    """What `map` gives. Use it in `async with`: leaving the block cancels the work that is left."""

    def __init__(
        self,
        work: Callable[[Any], Awaitable[Result]],
        items: Iterable[Any] | AsyncIterable[Any],
        window: Window,
        quota: QueueQuota,
        tally: Tally | None = None,
    ) -> None:
        self._tally = tally
        self._work = work
        self._items = aiter(items) if isinstance(items, AsyncIterable) else _AsyncItems(iter(items))
        self._window = window
        self._quota = quota
        self._changes = Changes()
        self._tasks: TaskGroup | None = None

    async def __aenter__(self) -> Self:
        if self._tally:
            self._tally.open()
        self._tasks = await anyio.create_task_group().__aenter__()
        self._tasks.start_soon(self._feed, self._tasks)
        return self

    async def __aexit__(self, *exception: object) -> None:
        tasks, self._tasks = self._tasks, None
        assert tasks
        tasks.cancel_scope.cancel()
        self._changes.announce()
        if self._tally:
            self._tally.close()
        # Told of the caller's exception, the group would wrap it in an ExceptionGroup.
        await tasks.__aexit__(None, None, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        window = self._window
        await self._changes.until(lambda: window.has_result or window.is_over or not self._tasks)
        if not self._tasks:
            raise RuntimeError("use the results in `async with`")
        self._changes.announce()
        return cast("Result", window.take(StopAsyncIteration))

    async def _feed(self, tasks: TaskGroup) -> None:
        try:
            while True:
                await self._changes.until(lambda: self._window.has_room)
                tasks.start_soon(self._run, await anext(self._items), self._window.start())
        except Exception as error:
            self._window.end(None if isinstance(error, StopAsyncIteration) else error)
            self._changes.announce()

    async def _run(self, item: Any, number: int) -> None:
        current_quota.set(self._quota)
        try:
            self._finish(item, number, Outcome(await self._work(item)))
        except Exception as error:
            self._finish(item, number, Outcome(error=error))
        except BaseException:
            # On asyncio, work that awaits something cancelled ends like this, and nobody else would notice.
            self._finish(item, number, Outcome(error=RuntimeError("the work was cancelled")))
            raise

    def _finish(self, item: Any, number: int, outcome: Outcome) -> None:
        self._window.finish(number, outcome)
        self._changes.announce()
        if self._tally and self._tasks:
            self._tally.count(item, number, outcome)


class _AsyncItems:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    async def __anext__(self) -> Any:
        for item in self._items:
            return item
        raise StopAsyncIteration
