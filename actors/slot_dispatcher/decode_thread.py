"""The thread that loads the model, runs step after step, and frees it. No step waits for the event loop."""

import atexit
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial

import anyio

from callboard.engine.log import get_logger
from callboard.engine.machine import return_freed_memory
from callboard.engine.messages import Command, Internal, Posted
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader, Runtime
from callboard.engine.step.stepper import Stepper
from callboard.engine.user_calls import UserCall, call_on, calling
from callboard.protocols.errors import UnavailableError
from callboard.protocols.loop import HostLoop

from .outbox import Outbox
from .wake_ups import WakeUps

log = get_logger(__name__)

STUCK_SECONDS = 60.0
_STUCK_FACTOR = 20
_EXIT_WAIT_SECONDS = 10.0


class ThreadLoaded(Internal, frozen=True):
    runtime: Runtime


class ThreadPosted(Internal, frozen=True):
    """The outbox is no longer empty."""


class ThreadStopped(Internal, frozen=True):
    """No step follows. Freeing the model may still take seconds."""

    error: BaseException | None


class ThreadEnded(Internal, frozen=True):
    """The model has been freed, or could not be loaded."""

    error: BaseException | None


ThreadNews = ThreadLoaded | ThreadPosted | ThreadStopped | ThreadEnded


class DecodeThread:
    def __init__(
        self, settings: Settings, load: Loader, loop: HostLoop, to_slots: Callable[[ThreadNews], None]
    ) -> None:
        self._settings = settings
        self._load = load
        self._loop = loop
        self._to_slots = to_slots
        self._thread = threading.Thread(target=self._run, name="callboard-decode", daemon=True)
        self._stopping = False
        self._step_began: float | None = None
        self.outbox = Outbox()
        self.runtime: Runtime | None = None
        self.has_loaded = False
        """Stays true when the thread has ended and `runtime` is gone."""
        self.is_unloading = False
        """Whether it was stopped only to free an idle model."""
        self.freed = anyio.Event()

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._end(error)

    @property
    def user_call(self) -> UserCall | None:
        """The user's function that the thread is in."""
        return call_on(self._thread.native_id)

    def post(self, command: Command) -> None:
        if runtime := self.runtime:
            runtime.stepper.gate.post(command)

    def stop(self) -> None:
        self._stopping = True
        if (runtime := self.runtime) and not self._loop.is_inherited:
            runtime.stepper.gate.close()
            self.outbox.abandon()

    def join(self) -> None:
        """Returns at once after `freed`."""
        if self._thread.ident:
            self._thread.join(_EXIT_WAIT_SECONDS)

    async def wait_until_freed(self) -> None:
        """Gives up on a thread that is stuck."""
        while not self.freed.is_set():
            if self.stuck:
                return
            with anyio.move_on_after(1):
                await self.freed.wait()
        self.join()

    @property
    def stuck(self) -> bool:
        began = self._step_began
        running = self.runtime.stepper.gate.running if self.runtime else None
        allowed = max(STUCK_SECONDS, _STUCK_FACTOR * running.expected_seconds if running else 0.0)
        return began is not None and time.monotonic() - began > allowed

    def _run(self) -> None:
        try:
            self._load_and_serve()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _load_and_serve(self) -> None:
        with self._load(self._settings, self._report_progress) as runtime:
            # A daemon thread that is still decoding at exit would crash in the library's destructors.
            atexit.register(self._stop_and_join)
            self.runtime, self.has_loaded = runtime, True
            self._tell(ThreadLoaded(runtime))
            try:
                self._serve(runtime)
                self._tell(ThreadStopped(None))
            except BaseException as error:
                self._tell(ThreadStopped(error))
                raise
            finally:
                runtime.stepper.close()
                runtime.workers.close()

    def _end(self, error: BaseException | None) -> None:
        atexit.unregister(self._stop_and_join)
        self.runtime, cause = None, error
        # The locals of an error's frames hold the vocabulary, and whatever else had been loaded.
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        return_freed_memory()
        self._tell(ThreadEnded(error))
        self._loop.call_from_thread(self.freed.set)

    def _tell(self, news: ThreadNews) -> None:
        self._loop.call_from_thread(partial(self._to_slots, news))

    def _serve(self, runtime: Runtime) -> None:
        stepper, wake_ups = runtime.stepper, WakeUps(runtime.stepper.times.delivery)
        # The latest post, while the loop has not been told of it.
        held: Posted | None = None

        def announce_unless_it_can_wait(seconds: float) -> None:
            nonlocal held
            now = time.monotonic()
            if held and not (_may_share_a_wake_up(held, stepper) and wake_ups.can_wait_until(now + seconds)):
                self.outbox.announce()
                wake_ups.take(now, len(held.step.parts) if held.step else 0)
                held = None
                self._tell(ThreadPosted())

        while not self._stopping:
            if not stepper.busy:
                stepper.gate.wait()
            self._step_began = time.monotonic()
            self.outbox.put(posted := stepper.step(announce_unless_it_can_wait))
            self._step_began = None
            if self.outbox.is_full:
                stepper.release_cores()
                self.outbox.wait_until_taken()
            elif not self.outbox.is_announced:
                held = posted
                announce_unless_it_can_wait(posted.step.seconds if posted.step else 0.0)

    def _stop_and_join(self) -> None:
        self.stop()
        self.join()

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        if self._stopping:
            raise UnavailableError("the engine was closed while it was loading")
        if callback := self._settings.on_progress:
            try:
                with calling("on_progress"):
                    callback(stage, done, total)
            except Exception:
                log.exception("on_progress failed")


def _may_share_a_wake_up(posted: Posted, stepper: Stepper) -> bool:
    """Whether the step only continued streams, where waking the loop stalls the compute threads."""
    return (
        stepper.core_lock.takes_every_core
        and posted.step is not None
        and not (posted.results.has_endings or (posted.report and posted.report.changes_slots))
        and not stepper.gate.has_mail
        and all(part.kind == "generate" for part in posted.step.parts)
    )
