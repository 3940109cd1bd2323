"""The ingress: where HTTP, sockets and the Python API meet. It prepares requests, fans them out and gathers."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import assert_never

from callboard.engine.heap import Deadlines
from callboard.engine.log import get_logger
from callboard.engine.messages import (
    CancelTasks,
    Conclude,
    EarlyEnd,
    Ended,
    Enqueue,
    Internal,
    Route,
    Settled,
)
from callboard.engine.preparation import Prepares
from callboard.engine.prepare.validation import count_parts
from callboard.engine.tasks import Callbacks, Task
from callboard.engine.usage import total_usage
from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError, failure_from
from callboard.protocols.events import Accepted, Done, Failed, Finished, RequestEvent, Tokenized, Usage
from callboard.protocols.limits import Limits
from callboard.protocols.loop import HostLoop
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Request, Scheduled

from ..base import Actor, Inbox
from ..metrics import Metrics
from .workers import Workers

log = get_logger(__name__)


@dataclass(slots=True, eq=False)
class OpenRequest:
    """One request, from its arrival to its last event."""

    serial: int
    id: str
    mailbox: Mailbox
    on_end: Callable[[str], object]
    prompts: int
    choices: int
    arrival: float = field(default_factory=time.monotonic)
    cancelled_at: float | None = None
    preparation: Future[list[Task] | Tokenized] | None = None
    open_tasks: set[int] = field(default_factory=set)
    usages: list[Usage] = field(default_factory=list)
    failure: Ended | None = None


class Submit(Internal, frozen=True):
    serial: int
    request: Request
    callbacks: Callbacks


class Prepared(Internal, frozen=True):
    serial: int


class CancelRequest(Internal, frozen=True):
    serial: int


IngressMessage = Submit | Prepared | CancelRequest | Settled


class Ingress(Actor[IngressMessage]):
    """`admit` and `cancel` are its front door: they reserve room in every inbox, and never wait."""

    def __init__(
        self,
        inbox: Inbox[IngressMessage],
        preparer: Prepares,
        workers: Workers,
        loop: HostLoop,
        limits: Limits,
        metrics: Metrics,
        to_queue: Callable[[Enqueue | CancelTasks], None],
        to_results: Callable[[Route | Conclude], None],
    ) -> None:
        super().__init__(inbox)
        self._preparer = preparer
        self.workers = workers
        self._loop = loop
        self.limits = limits
        self._metrics = metrics
        self._to_queue = to_queue
        self._to_results = to_results
        self._serials = count()
        self._owners: dict[int, OpenRequest] = {}
        self._preparing_until = Deadlines()
        self._admitted_prompts = 0
        self.requests: dict[int, OpenRequest] = {}
        self.refusal: str | None = None
        """Why new requests are turned away."""

    def admit(
        self, request: Request, callbacks: Callbacks, mailbox: Mailbox, on_end: Callable[[str], object]
    ) -> OpenRequest | Failed:
        try:
            prompts, n = count_parts(request, self.limits)
            if self.refusal:
                raise UnavailableError(self.refusal)
            if self._admitted_prompts + prompts > self.limits.max_queue:
                raise OverloadedError(f"the queue is full: it holds at most {self.limits.max_queue} prompts")
        except CallboardError as error:
            refusal = failure_from(error, request.id)
            self._record(refusal, error.code)
            return refusal
        choices = prompts * n if isinstance(request, Scheduled) else 0
        opened = OpenRequest(next(self._serials), request.id, mailbox, on_end, prompts, choices)
        self.requests[opened.serial] = opened
        self._admitted_prompts += prompts
        self.inbox.send(Submit(opened.serial, request, callbacks))
        return opened

    def cancel(self, opened: OpenRequest) -> None:
        if opened.cancelled_at is None:
            opened.cancelled_at = time.monotonic()
            self.inbox.send(CancelRequest(opened.serial))

    def fail_all(self, reason: str) -> None:
        self.refusal = reason
        self.workers.stop()
        for opened in list(self.requests.values()):
            self._end(opened, Failed(id=opened.id, code="unavailable", message=reason))

    def handle(self, message: IngressMessage) -> None:
        if isinstance(message, Settled):
            self._gather(message)
        elif opened := self.requests.get(message.serial):
            match message:
                case Submit():
                    self._prepare(opened, message.request, message.callbacks)
                case Prepared():
                    self._fan_out(opened)
                case CancelRequest():
                    self._stop(opened, "cancelled")
                case _:
                    assert_never(message)

    def next_alarm(self) -> float | None:
        return self._preparing_until.next

    def on_alarm(self) -> None:
        for serial in self._preparing_until.take_due(time.monotonic()):
            opened = self.requests[serial]
            opened.failure = Ended(-1, "timeout")
            self._stop(opened, "timeout")

    def _prepare(self, opened: OpenRequest, request: Request, callbacks: Callbacks) -> None:
        log.debug("request received", request_id=opened.id, kind=type(request).__name__)
        timeout = getattr(request, "timeout", None)
        if isinstance(timeout, int | float) and 0 < timeout <= 1e9:
            self._preparing_until.set(opened.serial, opened.arrival + timeout)
        # A cancelled job stays in the workers' queue, uncounted, so it must let go of the request.
        held, arrival, done = [request], opened.arrival, Prepared(opened.serial)
        opened.preparation = self.workers.submit(lambda: self._preparer.prepare(held[0], arrival, callbacks))
        opened.preparation.add_done_callback(lambda _: held.clear())
        opened.preparation.add_done_callback(
            lambda _: self._loop.call_from_thread(lambda: self.inbox.send(done))
        )

    def _fan_out(self, opened: OpenRequest) -> None:
        assert opened.preparation
        self._preparing_until.discard(opened.serial)
        if error := opened.preparation.exception():
            if not isinstance(error, CallboardError):
                log.error("preparation failed", request_id=opened.id, exc_info=error)
                error = CallboardError(f"{type(error).__name__}: {error}")
            self._end(opened, failure_from(error, opened.id))
            return
        prepared, opened.preparation = opened.preparation.result(), None
        if isinstance(prepared, Tokenized):
            self._end(opened, Done(id=opened.id, usage=Usage(prompt_tokens=len(prepared.tokens))), [prepared])
            return
        opened.open_tasks = {task.id for task in prepared}
        self._owners.update(dict.fromkeys(opened.open_tasks, opened))
        tokens = sum(len(task.prompt) for task in prepared)
        accepted = Accepted(
            id=opened.id,
            choices=opened.choices,
            prompt_tokens=tokens,
            dropped_messages=prepared[0].dropped_messages,
        )
        self._to_results(Route(accepted, prepared, opened.mailbox))
        self._to_queue(Enqueue(prepared))

    def _stop(self, opened: OpenRequest, reason: EarlyEnd) -> None:
        if opened.open_tasks:
            self._to_queue(CancelTasks(sorted(opened.open_tasks), reason))
            return
        # Tokenising cannot be interrupted, but nobody has to wait for it.
        accepted = Accepted(id=opened.id, choices=opened.choices, prompt_tokens=0)
        endings = [
            Finished(id=opened.id, index=index, finish_reason=reason) for index in range(opened.choices)
        ]
        self._end(opened, _last_event(opened), [accepted, *endings] if endings else [])

    def _gather(self, settled: Settled) -> None:
        opened, end = self._owners.pop(settled.task), settled.early_end
        opened.open_tasks.remove(settled.task)
        opened.usages.append(settled.usage)
        self._metrics.observe_task(settled.usage)
        if end and end.reason != "cancelled" and not opened.failure:
            opened.failure = end
            if opened.open_tasks:
                self._stop(opened, end.reason)
        if not opened.open_tasks:
            self._end(opened, _last_event(opened))

    def _end(self, opened: OpenRequest, event: Done | Failed, before: Sequence[RequestEvent] = ()) -> None:
        del self.requests[opened.serial]
        self._admitted_prompts -= opened.prompts
        self._preparing_until.discard(opened.serial)
        if opened.preparation:
            opened.preparation.cancel()
        outcome: str = event.code if isinstance(event, Failed) else "done"
        if opened.cancelled_at is not None and isinstance(event, Done):
            outcome = "cancelled"
            self._metrics.observe_cancel(time.monotonic() - opened.cancelled_at)
        self._to_results(Conclude([*before, event], opened.mailbox, partial(opened.on_end, opened.id)))
        self._record(event, outcome)

    def _record(self, event: Done | Failed, outcome: str) -> None:
        self._metrics.count_request(outcome)
        log.info(
            "request ended",
            request_id=event.id,
            outcome=outcome,
            prompt_tokens=event.usage.prompt_tokens,
            cached_tokens=event.usage.cached_tokens,
            completion_tokens=event.usage.completion_tokens,
        )


def _last_event(opened: OpenRequest) -> Done | Failed:
    usage = total_usage(opened.usages)
    if opened.failure is None:
        return Done(id=opened.id, usage=usage)
    if opened.failure.reason == "timeout":
        return Failed(id=opened.id, code="timeout", message="the request's timeout ran out", usage=usage)
    return Failed(id=opened.id, code="internal", message=opened.failure.message, usage=usage)
