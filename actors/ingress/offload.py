"""Keeps the doors' decoding and encoding from holding up the loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio.to_thread

T = TypeVar("T")

# Up to about a millisecond of work stays on the loop, where it costs less than a hop to a thread.
LARGE_BYTES = 32 * 1024


async def compute(heavy: bool, work: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(work) if heavy else work()
