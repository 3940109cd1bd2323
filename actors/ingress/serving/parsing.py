"""Keeps the doors' decoding and encoding from holding up the loop."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from callboard.engine.threads import no_thread

T = TypeVar("T")

# Up to about a millisecond of work stays on the loop, where it costs less than a hop to a thread.
_LARGE_BYTES = 32 * 1024
_HUGE_BYTES = 512 * 1024
_locks = RunVar[defaultdict[int, anyio.Semaphore]]("locks")


async def compute(heavy: bool, work: Callable[[], T]) -> T:
    """Raises `OverloadedError` if heavy work can get no thread."""
    if not heavy:
        return work()
    has_begun = False

    def begin() -> T:
        nonlocal has_begun
        has_begun = True
        return work()

    try:
        return await anyio.to_thread.run_sync(begin)
    except RuntimeError as error:
        if has_begun:
            raise
        raise no_thread(error) from None


async def parse(size: int, work: Callable[[], T]) -> T:
    """A body can grow fortyfold, and the GIL lets no two advance together. Each waits for those of about its size."""
    if size <= _LARGE_BYTES:
        return work()
    if (locks := _locks.get(None)) is None:
        _locks.set(locks := defaultdict(lambda: anyio.Semaphore(1)))
    async with locks[min(size, _HUGE_BYTES).bit_length() // 2]:
        return await compute(True, work)
