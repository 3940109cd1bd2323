"""Wires the five actors together."""

import time
from functools import partial
from typing import Any

from callboard.engine.log import get_logger
from callboard.engine.messages import ToTaskDispatcher, ToTaskQueue
from callboard.engine.policy import Job
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Runtime
from callboard.protocols.events import CacheStatus, SlotStatus, Status, Step
from callboard.protocols.loop import HostLoop

from .base import Actor, Inbox
from .ingress.actor import Ingress
from .ingress.admission import IngressMessage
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
MESSAGES_PER_PROMPT = 8
# Subscriptions belong to connections, not to prompts. A capacity is only a number: nothing is allocated.
_OTHER_MESSAGES = 65_536


class Actors:
    """The five actors of a loaded engine."""

    def __init__(
        self, settings: Settings, runtime: Runtime, thread: DecodeThread, loop: HostLoop, metrics: Metrics
    ) -> None:
        capacity = MESSAGES_PER_PROMPT * settings.limits.max_queue + _OTHER_MESSAGES
        ingress = Inbox[IngressMessage](capacity)
        queue = Inbox[ToTaskQueue](capacity)
        dispatcher = Inbox[ToTaskDispatcher](capacity)
        slots = Inbox[SlotDispatcherMessage](capacity)
        results = Inbox[ResultQueueMessage](capacity)
        self.info, policy = runtime.info, settings.scheduling_policy()
        self._stopped = False
        self.metrics = metrics
        self.ingress = Ingress(
            ingress,
            settings,
            runtime.preparer,
            Workers(thread.loan, loop, ingress.send),
            partial(runtime.stepper.turn.leave_cores, "preparation"),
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
        return Status(
            phase=backend.phase,
            slots=slots,
            queue=queue,
            paused=paused,
            cache=backend.cache,
            threads=backend.threads,
        )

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
    )
