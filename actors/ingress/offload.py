"""Keeps the doors' decoding and encoding from holding up the loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

T = TypeVar("T")

# Up to about a millisecond of work stays on the loop, where it costs less than a hop to a thread.
_LARGE_BYTES = 32 * 1024
_HUGE_BYTES = 1024 * 1024
_huge_turns = RunVar[anyio.Semaphore]("huge_turns")


async def compute(heavy: bool, work: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(work) if heavy else work()


async def parse(size: int, work: Callable[[], T]) -> T:
    """Huge bodies go one at a time: each grows severalfold, and the loop would wait for every thread's turn."""
    if size <= _HUGE_BYTES:
        return await compute(size > _LARGE_BYTES, work)
    if (turns := _huge_turns.get(None)) is None:
        _huge_turns.set(turns := anyio.Semaphore(1))
    async with turns:
        return await compute(True, work)
