"""One run of an engine: wires the five actors together, runs them, and ends every request when they stop."""

import _thread
import time
from functools import partial
from typing import Any
from weakref import WeakSet

import anyio
import anyio.to_thread

from callboard.engine.fair import IDLE_PRIORITY
from callboard.engine.log import get_logger
from callboard.engine.messages import ToTaskDispatcher, ToTaskQueue
from callboard.engine.policy import Job
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader
from callboard.engine.user_calls import UserCall, waiting_call
from callboard.protocols.errors import UnavailableError
from callboard.protocols.events import SlotStatus, Status, Step
from callboard.protocols.loop import HostLoop

from .base import Actor, Inbox
from .ingress.actor import Ingress, IngressMessage
from .ingress.channel import LocalChannel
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

NOT_STARTED = "the engine has not started"
# More than any one inbox gets for one admitted prompt between two times that it is emptied.
MESSAGES_PER_PROMPT = 8
# Subscriptions belong to connections, not to prompts. A capacity is only a number: nothing is allocated.
_OTHER_MESSAGES = 65_536


class Supervisor:
    """Runs the actors in a task of its own, so a failure here never cancels the host, and any task may close them."""

    def __init__(self, settings: Settings, load: Loader, metrics: Metrics) -> None:
        self._metrics = metrics
        self._loop = HostLoop()
        self._scope, self._done = anyio.CancelScope(), anyio.Event()
        self._channels = WeakSet[LocalChannel]()
        self._ended: str | None = None
        # Twice, for the prompts that the queue's reserves let in.
        capacity = 2 * MESSAGES_PER_PROMPT * settings.limits.max_queue + _OTHER_MESSAGES
        ingress = Inbox[IngressMessage](capacity)
        queue = Inbox[ToTaskQueue](capacity)
        dispatcher = Inbox[ToTaskDispatcher](capacity)
        slots = Inbox[SlotDispatcherMessage](capacity)
        results = Inbox[ResultQueueMessage](capacity)
        policy = settings.scheduling_policy()
        self.ingress = Ingress(ingress, settings, self._loop, metrics, queue.send, slots.send, results.send)
        self.task_queue = TaskQueue(queue, Backlog(policy, time.monotonic, dispatcher.send, results.send))
        self.task_dispatcher = TaskDispatcher(dispatcher, SlotTable(policy, queue.send, slots.send))
        self.slot_dispatcher = SlotDispatcher(
            slots,
            partial(DecodeThread, settings, load, self._loop, slots.send),
            ingress.send,
            dispatcher.send,
            results.send,
            self._on_steps,
            partial(self._fail, "decode thread"),
        )
        self.result_queue = ResultQueue(
            results, Delivery(results.send, queue.send, ingress.send), self.status
        )

    @property
    def ended(self) -> str | None:
        """Why the run is over."""
        if self._loop.is_inherited:
            return "the engine was started before this process was forked: start it again here"
        return self._ended

    def problem(self) -> str | None:
        """Why the engine should get no traffic."""
        if self.ended or self.ingress.info is None:
            return self.ended or NOT_STARTED
        if (thread := self.slot_dispatcher.thread) and thread.stuck:
            return "the decode thread is stuck"
        return self.ingress.admission.refusal or self.ingress.loading.failure

    def status(self) -> Status:
        backend, state = self.slot_dispatcher, self.ingress.loading.state
        if self._ended:
            return Status(
                phase="idle",
                slots=backend.slots,
                queue=0,
                paused=0,
                cache=backend.cache,
                model_state="unloaded",
            )
        queue, paused = (
            self.task_queue.counts if state == "loaded" else (self.ingress.admission.prompts.held, 0)
        )
        occupants = dict(enumerate(self.task_dispatcher.occupants))
        return Status(
            phase=backend.phase,
            slots=[_slot_status(slot, occupants.get(slot.id)) for slot in backend.slots],
            queue=queue,
            paused=paused,
            cache=backend.cache,
            threads=backend.threads,
            model_state=state,
        )

    def connect(self, owner: str) -> LocalChannel:
        if self.ended or self.ingress.info is None:
            raise UnavailableError(self.ended or NOT_STARTED)
        watch = self.result_queue.inbox.send
        channel = LocalChannel(self.ingress, self._loop, self.status, watch, self._user_call, owner)
        self._channels.add(channel)
        return channel

    async def start(self) -> None:
        """Returns when the model has loaded."""
        self._loop.spawn(self._supervise)
        try:
            await self.ingress.load_first()
        except Exception as error:
            self._stop(f"the engine failed to start: {error}")
            await self.aclose()
            raise
        except BaseException:
            # The thread frees what it has loaded by itself, and a download may take a while to notice.
            self._stop("the engine's start was cancelled")
            raise

    def abandon(self) -> None:
        """A finalizer may have interrupted code that holds the gate's lock, or one of `threading`'s."""
        self._ended = reason = "the engine was dropped without being closed"
        try:
            _thread.start_new_thread(self._stop, (reason,))
        except RuntimeError:
            self._loop.call_from_thread(partial(self._stop, reason))

    async def aclose(self) -> None:
        """Ends open requests with an error, and waits until the model is freed."""
        self._stop("the engine is closed")
        if not self._loop.is_current:
            # Our events belong to the other loop, which may be gone.
            if (thread := self.slot_dispatcher.thread) and not self._is_called_by_decode_thread():
                await anyio.to_thread.run_sync(thread.join)
            return
        with anyio.CancelScope(shield=True):
            await self._done.wait()
            if (thread := self.slot_dispatcher.thread) and not self._is_called_by_decode_thread():
                await thread.wait_until_freed()

    def _is_called_by_decode_thread(self) -> bool:
        """The decode thread is then waiting for the caller, and frees the model afterwards."""
        return (caller := waiting_call()) is not None and caller is self._user_call()

    def _user_call(self) -> UserCall | None:
        return thread.user_call if (thread := self.slot_dispatcher.thread) else None

    def _stop(self, reason: str) -> None:
        """From any thread. The decode thread is told directly, because the loop may be gone."""
        self._ended = self._ended or reason
        if thread := self.slot_dispatcher.thread:
            thread.stop()
        if self._loop.is_current:
            self._scope.cancel()
        else:
            self._loop.call_from_thread(self._scope.cancel)

    async def _supervise(self) -> None:
        """State that an actor's death has left half changed cannot be trusted, so one death ends them all."""
        senders: list[Actor[Any]] = [
            self.ingress,
            self.task_queue,
            self.task_dispatcher,
            self.slot_dispatcher,
        ]
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for actor in (*senders, self.result_queue):
                        tasks.start_soon(self._watch, actor)
        finally:
            self._stop("the engine's event loop has ended")
            for actor in senders:
                actor.inbox.close()
            self._end_every_request(self._ended or "")
            self._done.set()

    async def _watch(self, actor: Actor[Any]) -> None:
        try:
            await actor.run()
        except Exception as error:
            self._fail(type(actor).__name__, error)

    def _fail(self, part: str, error: BaseException | None) -> None:
        if error is None:
            # The decode thread was stopped from outside, as when the interpreter exits.
            self._stop("the engine is closed")
        elif not self._ended:
            log.error("engine failed", part=part, exc_info=error)
            self._stop(f"the engine has stopped, because its {part} failed: {error!r}")

    def _end_every_request(self, reason: str) -> None:
        """Runs once the actors have stopped, so that each open choice and request still gets its last event."""
        try:
            self.result_queue.write_unread()
            self.result_queue.delivery.end_all()
        except Exception:
            log.exception("could not end every choice")
        self.ingress.stop(reason)
        self.result_queue.write_unread()
        self.result_queue.inbox.close()
        self.slot_dispatcher.show_empty(len(self.slot_dispatcher.slots), self.slot_dispatcher.cache.cells)
        for channel in list(self._channels):
            channel.close()

    def _on_steps(self, steps: list[Step]) -> None:
        for step in steps:
            self._metrics.observe_step(step)
        if self.result_queue.is_watched:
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
        ahead=job.priority == IDLE_PRIORITY,
    )
