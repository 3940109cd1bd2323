"""Waiting for a condition, on an event loop."""

from collections.abc import Callable

import anyio
import anyio.lowlevel


class Changes:
    """A condition variable without a lock: tasks wait `until` a condition holds, and whoever changes it announces."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def until(self, condition: Callable[[], object]) -> None:
        if condition():
            await anyio.lowlevel.checkpoint()
        while not condition():
            self._event = self._event or anyio.Event()
            await self._event.wait()

    def announce(self) -> None:
        if self._event:
            self._event.set()
            self._event = None
