"""The host's event loop, which a channel and a client both run on."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel


class HostLoop:
    """The loop that is running now, with what anyio does not offer across asyncio and trio."""

    def __init__(self) -> None:
        self._call_soon: Callable[[Callable[[], None]], object]
        self._spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], object]
        self._token = anyio.lowlevel.current_token()
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            loop = asyncio.get_running_loop()
            self._call_soon = loop.call_soon_threadsafe
            self._spawn = lambda function: loop.create_task(function(), name="callboard")
        else:
            import trio

            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
            self._spawn = trio.lowlevel.spawn_system_task

    @property
    def is_current(self) -> bool:
        return anyio.lowlevel.current_token() == self._token

    def call_from_thread(self, callback: Callable[[], None]) -> None:
        """Does not wait for the loop, which may be busy or gone. The callback must not raise."""
        with suppress(RuntimeError):
            self._call_soon(callback)

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts a task outside the caller's scopes, so that any task can end it. It must not raise."""
        self._task = self._spawn(function)
