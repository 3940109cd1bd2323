"""The host's event loop, which a channel and a client both run on."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import anyio
import anyio.lowlevel


class HostLoop:
    """The loop that is running now, with what anyio does not offer across asyncio and trio."""

    def __init__(self) -> None:
        self._call_soon: Callable[[Callable[[], None]], object]
        self._spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], object]
        self._is_running: Callable[[], bool]
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._token = anyio.lowlevel.current_token()
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            loop = asyncio.get_running_loop()
            self._call_soon = loop.call_soon_threadsafe
            self._spawn = lambda function: loop.create_task(function(), name="callboard")
            self._is_running = loop.is_running
        else:
            import trio

            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
            # With the caller's context variables, as on asyncio.
            self._spawn = lambda function: trio.lowlevel.spawn_system_task(function, context=copy_context())
            # A run of trio cannot stop before its tasks have ended.
            self._is_running = lambda: True

    @property
    def is_current(self) -> bool:
        try:
            return not self.is_inherited and anyio.lowlevel.current_token() == self._token
        except RuntimeError:
            return False

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork's copy. Its threads are gone, and the locks that they held stay locked."""
        return os.getpid() != self._process

    @property
    def is_stopped(self) -> bool:
        """Whether our tasks may have been left unfinished, with nothing to run them."""
        return self.is_inherited or not self._is_running()

    def call(self, callback: Callable[[], None]) -> None:
        """At once on the loop's own thread, and from any other as soon as the loop gets to it."""
        if threading.get_ident() == self._thread and not self.is_stopped:
            callback()
        else:
            self.call_from_thread(callback)

    def call_from_thread(self, callback: Callable[[], None]) -> None:
        """Does not wait for the loop, which may be busy or gone. The callback must not raise."""
        if not self.is_inherited:
            with suppress(RuntimeError):
                self._call_soon(callback)

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts a task outside the caller's scopes, so that any task can end it. It must not raise."""
        self._task = self._spawn(function)
