"""Waiting for a condition, on an event loop."""

from collections.abc import Callable

import anyio
import anyio.lowlevel


class Changes:
    """Wakes those who wait for some state to change."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def until(self, condition: Callable[[], object]) -> None:
        await anyio.lowlevel.checkpoint()
        while not condition():
            self._event = self._event or anyio.Event()
            await self._event.wait()

    def announce(self) -> None:
        if self._event:
            self._event.set()
            self._event = None
