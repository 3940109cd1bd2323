"""Wires the five actors together, and supervises them."""

import time
from typing import Any

import anyio
import anyio.to_thread

from callboard.engine.log import get_logger
from callboard.engine.messages import ToTaskDispatcher, ToTaskQueue
from callboard.engine.policy import Job
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader, Runtime
from callboard.protocols.errors import CallboardError, ModelError, UnavailableError
from callboard.protocols.events import CacheStatus, ModelInfo, SlotStatus, Status, Step
from callboard.protocols.loop import HostLoop

from .base import Actor, Inbox
from .ingress.actor import Ingress, IngressMessage
from .ingress.channel import Channel
from .ingress.workers import Workers
from .metrics import Metrics
from .result_queue.actor import ResultQueue, ResultQueueMessage, Steps
from .result_queue.delivery import Delivery
from .slot_dispatcher.actor import SlotDispatcher, SlotDispatcherMessage
from .slot_dispatcher.decode_thread import DecodeThread
from .task_dispatcher.actor import TaskDispatcher
from .task_dispatcher.placement import SlotTable
from .task_queue.actor import TaskQueue
from .task_queue.backlog import Backlog

log = get_logger(__name__)

# More than any one inbox gets for one admitted prompt between two of its turns.
_MESSAGES_PER_PROMPT = 8
# Subscriptions belong to connections, not to prompts. A capacity is only a number: nothing is allocated.
_OTHER_MESSAGES = 65_536
_DRAIN_POLL_SECONDS = 0.02


class Actors:
    """The five actors of a loaded engine."""

    def __init__(self, settings: Settings, runtime: Runtime, thread: DecodeThread, loop: HostLoop) -> None:
        capacity = _MESSAGES_PER_PROMPT * settings.limits.max_queue + _OTHER_MESSAGES
        ingress = Inbox[IngressMessage](capacity)
        queue = Inbox[ToTaskQueue](capacity)
        dispatcher = Inbox[ToTaskDispatcher](capacity)
        slots = Inbox[SlotDispatcherMessage](capacity)
        results = Inbox[ResultQueueMessage](capacity)
        self.info, policy = runtime.info, settings.scheduling_policy()
        self._stopped = False
        self.metrics = Metrics(self.status)
        self.ingress = Ingress(
            ingress,
            runtime.preparer,
            Workers(thread.loan),
            loop,
            settings.limits,
            self.metrics,
            queue.send,
            results.send,
        )
        self.task_queue = TaskQueue(
            queue, Backlog(self.info.slots, policy, time.monotonic, dispatcher.send, results.send)
        )
        self.task_dispatcher = TaskDispatcher(
            dispatcher, SlotTable(self.info.slots, policy, queue.send, slots.send)
        )
        self.slot_dispatcher = SlotDispatcher(
            slots, thread, runtime, dispatcher.send, results.send, self._on_steps
        )
        self.result_queue = ResultQueue(
            results, Delivery(results.send, queue.send, ingress.send), self.status
        )
        self.all: list[Actor[Any]] = [
            self.ingress,
            self.task_queue,
            self.task_dispatcher,
            self.slot_dispatcher,
            self.result_queue,
        ]

    def status(self) -> Status:
        queue, paused = self.task_queue.counts
        backend = self.slot_dispatcher
        if self._stopped:
            idle = [SlotStatus(id=slot.id) for slot in backend.slots]
            return Status(
                phase="idle", slots=idle, queue=0, paused=0, cache=CacheStatus(cells=backend.cache.cells)
            )
        slots = list(map(_slot_status, backend.slots, self.task_dispatcher.occupants))
        return Status(phase=backend.phase, slots=slots, queue=queue, paused=paused, cache=backend.cache)

    def end_every_request(self, reason: str) -> None:
        """Runs once the actors have stopped, so that each open choice and request still gets its last event."""
        self._stopped = True
        for actor in self.all:
            if actor is not self.result_queue:
                actor.inbox.close()
        try:
            self.result_queue.write_unread()
            self.result_queue.delivery.end_all(reason)
        except Exception:
            log.exception("could not end every choice")
        self.ingress.fail_all(reason)
        self.result_queue.write_unread()
        self.result_queue.inbox.close()

    def _on_steps(self, steps: list[Step]) -> None:
        for step in steps:
            self.metrics.observe_step(step)
        if self.result_queue.step_watchers:
            self.result_queue.inbox.send(Steps(steps))


def _slot_status(reported: SlotStatus, job: Job | None) -> SlotStatus:
    """The decode thread reports a new occupant only after its first step."""
    if job is None or job.serial == reported.job:
        return reported
    return SlotStatus(
        id=reported.id,
        state="waiting",
        job=job.serial,
        priority=job.priority,
        prompt_tokens=job.prompt_tokens,
    )


class ActorSystem:
    """Runs in a task of its own, so a failure here never cancels the host, and any task may close it."""

    def __init__(self, settings: Settings, load: Loader) -> None:
        self.settings = settings
        self._load = load
        self._thread: DecodeThread | None = None
        self._actors: Actors | None = None
        self._channels: set[Channel] = set()
        self._ended: str | None = None

    @property
    def actors(self) -> Actors:
        if self._actors is None:
            raise UnavailableError(self._ended or "the engine has not started")
        return self._actors

    @property
    def info(self) -> ModelInfo:
        return self.actors.info

    def status(self) -> Status:
        return self.actors.status()

    def render_metrics(self) -> bytes:
        return self.actors.metrics.render()

    def problem(self) -> str | None:
        if self._actors is None or self._thread is None:
            return self._ended or "the engine has not started"
        return self._actors.ingress.refusal or ("the decode thread is stuck" if self._thread.stuck else None)

    def count_refusal(self, code: str) -> None:
        if self._actors:
            self._actors.metrics.count_request(code)

    def connect(self) -> Channel:
        actors = self.actors
        if self._ended:
            raise UnavailableError(self._ended)
        channel = Channel(
            actors.ingress,
            self._loop,
            actors.info,
            actors.status,
            actors.result_queue.inbox.send,
            self._channels.discard,
        )
        self._channels.add(channel)
        return channel

    async def start(self) -> None:
        if self._thread:
            raise RuntimeError("an engine can be started only once")
        self._loop = HostLoop()
        thread = self._thread = DecodeThread(self.settings, self._load, self._loop)
        self._scope, self._running, self._supervisor_done = anyio.CancelScope(), anyio.Event(), anyio.Event()
        thread.start()
        try:
            await self._launch(thread)
        except Exception as error:
            self._ended = self._ended or f"the engine failed to start: {error}"
            await self.aclose()
            raise
        except BaseException:
            # The thread frees what it has loaded by itself, and a download may take a while to notice.
            self._ended = self._ended or "the engine's start was cancelled"
            thread.stop()
            raise
        info = self.info
        log.info("engine started", model=info.name, slots=info.slots, ctx_size=info.ctx_size)

    async def _launch(self, thread: DecodeThread) -> None:
        await thread.loaded.wait()
        if self._ended:
            raise UnavailableError(self._ended)
        if (runtime := thread.runtime) is None:
            if isinstance(thread.error, CallboardError):
                raise thread.error
            self._ended = f"the engine failed to start: {thread.error}"
            raise ModelError(self._ended) from thread.error
        self._actors = Actors(self.settings, runtime, thread, self._loop)
        self._loop.spawn(lambda: self._supervise(thread))
        # If asyncio's loop ends before a task's first turn, Python prints a warning.
        await self._running.wait()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have ended."""
        ingress = self.actors.ingress
        ingress.refusal = ingress.refusal or "the engine is shutting down"
        while ingress.requests:  # noqa: ASYNC110
            await anyio.sleep(_DRAIN_POLL_SECONDS)

    async def aclose(self) -> None:
        """Ends open requests with an error, and waits until the model is freed."""
        if (thread := self._thread) is None:
            return
        self._ended = self._ended or "the engine is closed"
        thread.stop()
        if not self._loop.is_current:
            # Our events belong to the other loop, which may be gone. If not, its supervisor sees the thread stop.
            await anyio.to_thread.run_sync(thread.join)
            return
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            if self._actors:
                await self._supervisor_done.wait()
            while not thread.freed.is_set() and not thread.stuck:
                with anyio.move_on_after(1):
                    await thread.freed.wait()
        if thread.freed.is_set():
            thread.join()
            if self._actors:
                self._actors.ingress.workers.join()

    async def _supervise(self, thread: DecodeThread) -> None:
        """State that an actor's death has left half changed cannot be trusted, so one death ends them all."""
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for actor in self.actors.all:
                        tasks.start_soon(self._watch, actor)
                    await thread.stopped_stepping.wait()
                    self._fail("decode thread", thread.error)
        finally:
            self._ended = self._ended or "the engine's event loop has ended"
            thread.stop()
            self.actors.end_every_request(self._ended)
            for channel in list(self._channels):
                channel.close()
            self._running.set()
            self._supervisor_done.set()

    async def _watch(self, actor: Actor[Any]) -> None:
        self._running.set()
        try:
            await actor.run()
        except Exception as error:
            self._fail(type(actor).__name__, error)

    def _fail(self, part: str, error: BaseException | None) -> None:
        if self._thread and self._thread.error:
            # The workers lose the model with the thread, and the ingress may notice that first.
            part, error = "decode thread", self._thread.error
        if not self._ended:
            self._ended = f"the engine has stopped, because its {part} failed: {error!r}"
            log.error("engine failed", part=part, exc_info=error)
        self._scope.cancel()
