"""An event loop on a thread of its own, for callers that block."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import sniffio

from callboard.protocols.errors import UnavailableError

Result = TypeVar("Result")

given_up: ContextVar["futures.Future[None] | None"] = ContextVar("callboard_given_up", default=None)
"""Once this is done, the context's calls are cancelled. A thread has no other way to be interrupted."""


class BackgroundLoop:
    """Not anyio's portal, which waits for the loop before it hands back the means to cancel a call."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.Lock()
        # The thread does not refer to this object, so dropping it ends the thread.
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._stopping), name="callboard-loop", daemon=True
        )
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """A fork's child has this object, but not its thread."""
        return os.getpid() != self._process

    def run(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Blocks until the call ends. Whatever interrupts the wait, such as Ctrl-C, cancels the call."""

        async def awaited() -> Result:
            # The task has a copy of the caller's context, which may say that trio is running.
            sniffio.current_async_library_cvar.set("asyncio")
            return await call()

        if self.is_inherited:
            raise UnavailableError("this was started before the process forked: start one in each process")
        if threading.current_thread() is self._thread:
            raise RuntimeError("a hook or an async tool runs on the engine's loop, and cannot wait for it")
        with self._lock:
            if self._stopped:
                raise UnavailableError("the engine or client is closed")
            future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            if (signal := given_up.get()) is not None:
                either: list[futures.Future[Any]] = [future, signal]
                futures.wait(either, return_when=futures.FIRST_COMPLETED)
                if signal.done():
                    # Not an `Exception`, which the work might catch and try again.
                    raise asyncio.CancelledError
            return future.result()
        except futures.CancelledError:
            raise UnavailableError("the engine or client is closed") from None
        finally:
            future.cancel()

    def close(self) -> None:
        self._stop()
        self._thread.join()

    def __del__(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if not self.is_inherited:
            with self._lock, suppress(RuntimeError):
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)


def _serve(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopping.wait())
