"""One run of an engine, from loading its model to freeing it."""

import _thread
from typing import Any
from weakref import WeakSet

import anyio
import anyio.to_thread

from callboard.engine.log import get_logger
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader
from callboard.engine.user_calls import waiting_call
from callboard.protocols.errors import CallboardError, ModelError, UnavailableError
from callboard.protocols.loop import HostLoop

from .base import Actor
from .ingress.channel import Channel
from .metrics import Metrics
from .slot_dispatcher.decode_thread import DecodeThread
from .wiring import Actors

log = get_logger(__name__)


class Supervisor:
    """Runs in a task of its own, so a failure here never cancels the host, and any task may close it."""

    def __init__(self, settings: Settings, load: Loader, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._loop = HostLoop()
        self._scope, self._running, self._done = anyio.CancelScope(), anyio.Event(), anyio.Event()
        self._channels = WeakSet[Channel]()
        self._ended: str | None = None
        self.thread = DecodeThread(settings, load, self._loop)
        self.actors: Actors | None = None

    @property
    def ended(self) -> str | None:
        """Why the run is over."""
        if self._loop.is_inherited:
            return "the engine was started before this process was forked: start it again here"
        return self._ended

    def connect(self, for_door: bool, owner: str) -> Channel:
        if self.ended or (actors := self.actors) is None:
            raise UnavailableError(self.ended or "the engine has not started")
        thread = self.thread
        channel = Channel(
            actors.ingress,
            self._loop,
            actors.info,
            actors.status,
            actors.result_queue.inbox.send,
            self._channels.discard,
            lambda: thread.user_call,
            for_door,
            owner,
        )
        self._channels.add(channel)
        return channel

    async def start(self) -> Actors:
        self.thread.start()
        try:
            return await self._launch()
        except Exception as error:
            self._stop(f"the engine failed to start: {error}")
            await self.aclose()
            raise
        except BaseException:
            # The thread frees what it has loaded by itself, and a download may take a while to notice.
            self._stop("the engine's start was cancelled")
            raise

    def _stop(self, reason: str) -> None:
        """From any thread. The actors end when they see the decode thread stop."""
        self._ended = self._ended or reason
        self.thread.stop()

    def abandon(self) -> None:
        """A finalizer may have interrupted code that holds the gate's lock, or one of `threading`'s."""
        self._ended = "the engine was dropped without being closed"
        try:
            _thread.start_new_thread(self.thread.stop, ())
        except RuntimeError:
            self._loop.call_from_thread(self.thread.stop)

    async def aclose(self) -> None:
        """Ends open requests with an error, and waits until the model is freed."""
        thread = self.thread
        self._stop("the engine is closed")
        if (caller := waiting_call()) and caller is thread.user_call:
            # The decode thread is waiting for this call, and frees the model afterwards.
            await self._end_actors()
            return
        if not self._loop.is_current:
            # Our events belong to the other loop, which may be gone.
            await anyio.to_thread.run_sync(thread.join)
            return
        await self._end_actors()
        with anyio.CancelScope(shield=True):
            while not thread.freed.is_set() and not thread.stuck:
                with anyio.move_on_after(1):
                    await thread.freed.wait()
        if thread.freed.is_set():
            thread.join()
            if self.actors:
                self.actors.ingress.workers.join()

    async def _end_actors(self) -> None:
        if self.actors and self._loop.is_current:
            self._scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._done.wait()

    async def _launch(self) -> Actors:
        thread = self.thread
        await thread.loaded.wait()
        if self._ended:
            raise UnavailableError(self._ended)
        if (runtime := thread.runtime) is None:
            raise _failure_to_start(thread.take_error())
        actors = self.actors = Actors(self._settings, runtime, thread, self._loop, self._metrics)
        self._loop.spawn(lambda: self._supervise(actors))
        # If asyncio's loop ends before a task's first turn, Python prints a warning.
        await self._running.wait()
        return actors

    async def _supervise(self, actors: Actors) -> None:
        """State that an actor's death has left half changed cannot be trusted, so one death ends them all."""
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for actor in actors.all:
                        tasks.start_soon(self._watch, actor)
                    await self.thread.stopped_stepping.wait()
                    self._fail("decode thread", self.thread.error)
        finally:
            self._ended = self._ended or "the engine's event loop has ended"
            self.thread.stop()
            actors.end_every_request(self._ended)
            for channel in list(self._channels):
                channel.close()
            self._running.set()
            self._done.set()

    async def _watch(self, actor: Actor[Any]) -> None:
        self._running.set()
        try:
            await actor.run()
        except Exception as error:
            self._fail(type(actor).__name__, error)

    def _fail(self, part: str, error: BaseException | None) -> None:
        if error is None:
            # The thread was stopped from outside, as when the interpreter exits.
            self._ended = self._ended or "the engine is closed"
        if not self._ended:
            self._ended = f"the engine has stopped, because its {part} failed: {error!r}"
            log.error("engine failed", part=part, exc_info=error)
        self._scope.cancel()


def _failure_to_start(error: BaseException | None) -> CallboardError:
    if isinstance(error, CallboardError):
        return error
    failure = ModelError(f"the engine failed to start: {str(error) or type(error).__name__}")
    failure.__cause__ = error
    return failure
