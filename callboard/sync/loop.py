"""An event loop on a thread of its own, for callers that block.

A signal handler may call `close` at any point of another call on the same thread. So no caller ever holds a lock that
`close` or the loop needs: callers wait on a `SimpleQueue`, and not on a future, whose lock both sides take.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import sniffio

from callboard.bulk import Outcome
from callboard.protocols.errors import UnavailableError

Result = TypeVar("Result")
Answers = SimpleQueue["Outcome | Latch"]

# Longer than writing the disk cache may take. It runs out if the caller has interrupted code that holds a lock which
# the loop needs, such as `logging`'s.
_CLOSE_SECONDS = 15.0
_CLOSED = "the engine or client is closed"


class Latch:
    """Is set once, and then ends the wait of every caller, also of those who come later."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiting: set[Answers] = set()

    def set(self) -> None:
        self._is_set = True
        for answers in self._waiting.copy():
            answers.put(self)

    @contextmanager
    def waking(self, answers: Answers) -> Iterator[None]:
        try:
            self._waiting.add(answers)
            if self._is_set:
                answers.put(self)
            yield
        finally:
            self._waiting.discard(answers)


given_up: ContextVar[Latch | None] = ContextVar("callboard_given_up", default=None)
"""Once this is set, the context's calls are cancelled. A thread has no other way to be interrupted."""


class BackgroundLoop:
    """Not anyio's portal, which waits for the loop before it hands back the means to cancel a call."""

    def __init__(self) -> None:
        self.is_closed = False
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._ended = Latch()
        # The thread does not refer to this object, so dropping it ends the thread.
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._stopping, self._ended), name="callboard-loop", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._loop.close()
            raise UnavailableError(f"the event loop cannot be started: {error}") from None

    @property
    def is_inherited(self) -> bool:
        """A fork's child has this object, but not its thread."""
        return os.getpid() != self._process

    def run(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Blocks until the call ends. Whatever interrupts the wait, such as Ctrl-C, cancels the call."""
        self._check_caller()
        if self.is_closed:
            raise UnavailableError(_CLOSED)
        job, answer, caller = _Job(call), None, given_up.get()
        try:
            with self._ended.waking(job.answers), caller.waking(job.answers) if caller else nullcontext():
                self._call_soon(job.begin)
                answer = job.answers.get()
            if answer is caller:
                # Not an `Exception`, which the work might catch and try again.
                raise asyncio.CancelledError
            if not isinstance(answer, Outcome) or isinstance(answer.error, asyncio.CancelledError):
                raise UnavailableError(_CLOSED)
            if answer.error is not None:
                raise answer.error
            return cast("Result", answer.result)
        finally:
            if not isinstance(answer, Outcome):
                self._call_soon(job.cancel)
            # An error's traceback has this frame, and the cycle would keep the caller's locals.
            del answer

    def close(self, last_call: Callable[[], Awaitable[object]] | None = None) -> None:
        """Ends the loop after this call, unless it is ending already. If that takes long, it goes on unwatched."""
        self._check_caller()
        stopping = self._stopping

        async def finish() -> None:
            try:
                if last_call:
                    await last_call()
            finally:
                stopping.set()

        job = _Job(finish)
        if not self.is_closed:
            self._call_soon(job.begin)
            self.is_closed = True
        self._thread.join(_CLOSE_SECONDS)
        outcome = None if job.answers.empty() else job.answers.get()
        if isinstance(outcome, Outcome) and isinstance(outcome.error, Exception):
            raise outcome.error

    def __del__(self) -> None:
        if not (self.is_closed or self.is_inherited):
            self._call_soon(self._stopping.set)

    def _check_caller(self) -> None:
        if self.is_inherited:
            raise UnavailableError("this was started before the process forked: start one in each process")
        if threading.current_thread() is self._thread:
            raise RuntimeError("a hook or an async tool runs on the engine's loop, and cannot wait for it")

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has ended, and `_ended` says so.
            self._loop.call_soon_threadsafe(callback)


class _Job:
    """One call. `begin` and `cancel` run on the loop."""

    def __init__(self, call: Callable[[], Awaitable[Any]]) -> None:
        self.answers = Answers()
        self._call = call
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        # The task has a copy of the caller's context, which may say that trio is running.
        sniffio.current_async_library_cvar.set("asyncio")
        try:
            self.answers.put(Outcome(await self._call()))
        # Also `sys.exit()`, which is for the caller's thread to carry out.
        except BaseException as error:
            self.answers.put(Outcome(error=error))


def _serve(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event, ended: Latch) -> None:
    try:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            while not stopping.is_set():
                # A task that a tool has started may call `sys.exit()`. Whoever awaits that task gets it too.
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.run(stopping.wait())
    finally:
        ended.set()
