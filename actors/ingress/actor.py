"""The ingress: where HTTP, sockets and the Python API meet. It prepares requests, fans them out and gathers."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import count
from typing import assert_never

from callboard.engine.heap import Heap
from callboard.engine.log import get_logger
from callboard.engine.messages import CancelTasks, EarlyEnd, Ended, Enqueue, Internal, Route, Settled
from callboard.engine.prepare.validation import count_parts
from callboard.engine.tasks import Prepares, Task
from callboard.engine.usage import total_usage
from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError, failure_from
from callboard.protocols.events import Accepted, Done, Failed, Finished, Tokenized, Usage
from callboard.protocols.limits import Limits
from callboard.protocols.loop import HostLoop
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Request, Scheduled

from ..base import Actor, Inbox
from ..metrics import Metrics

log = get_logger(__name__)


@dataclass(slots=True, eq=False)
class Call:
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
    call: int
    request: Request


class Prepared(Internal, frozen=True):
    call: int


class CancelCall(Internal, frozen=True):
    call: int


IngressMessage = Submit | Prepared | CancelCall | Settled


class Ingress(Actor[IngressMessage]):
    """`admit` and `cancel` are its front door: they reserve room in every inbox, and never wait."""

    def __init__(
        self,
        inbox: Inbox[IngressMessage],
        preparer: Prepares,
        workers: Executor,
        loop: HostLoop,
        limits: Limits,
        metrics: Metrics,
        to_queue: Callable[[Enqueue | CancelTasks], None],
        to_results: Callable[[Route], None],
    ) -> None:
        super().__init__(inbox)
        self._preparer = preparer
        self._workers = workers
        self._loop = loop
        self._limits = limits
        self._metrics = metrics
        self._to_queue = to_queue
        self._to_results = to_results
        self._serials = count()
        self._owners: dict[int, Call] = {}
        self._preparing_until: Heap[int] = Heap()
        self._admitted_prompts = 0
        self.calls: dict[int, Call] = {}
        self.refusal: str | None = None
        """Why new requests are turned away."""

    def admit(self, request: Request, mailbox: Mailbox, on_end: Callable[[str], object]) -> Call | None:
        try:
            prompts, n = count_parts(request, self._limits)
            if self.refusal:
                raise UnavailableError(self.refusal)
            if self._admitted_prompts + prompts > self._limits.max_queue:
                raise OverloadedError(f"the queue is full: it holds at most {self._limits.max_queue} prompts")
        except CallboardError as error:
            self._conclude(mailbox, failure_from(error, request.id), error.code)
            return None
        choices = prompts * n if isinstance(request, Scheduled) else 0
        call = Call(next(self._serials), request.id, mailbox, on_end, prompts, choices)
        self.calls[call.serial] = call
        self._admitted_prompts += prompts
        self.inbox.send(Submit(call.serial, request))
        return call

    def cancel(self, call: Call) -> None:
        if call.cancelled_at is None:
            call.cancelled_at = time.monotonic()
            self.inbox.send(CancelCall(call.serial))

    def fail_all(self, reason: str) -> None:
        self.refusal = reason
        for call in list(self.calls.values()):
            self._end(call, Failed(id=call.id, code="unavailable", message=reason))

    def handle(self, message: IngressMessage) -> None:
        if isinstance(message, Settled):
            self._gather(message)
        elif call := self.calls.get(message.call):
            match message:
                case Submit():
                    self._prepare(call, message.request)
                case Prepared():
                    self._fan_out(call)
                case CancelCall():
                    self._stop(call, "cancelled")
                case _:
                    assert_never(message)

    def next_alarm(self) -> float | None:
        return self._preparing_until.first()[0][0][0] if self._preparing_until else None

    def on_alarm(self) -> None:
        while (deadline := self.next_alarm()) is not None and deadline <= time.monotonic():
            call = self.calls[self._preparing_until.first()[1]]
            call.failure = Ended(-1, "timeout")
            self._stop(call, "timeout")

    def _prepare(self, call: Call, request: Request) -> None:
        log.debug("request received", request_id=call.id, kind=type(request).__name__)
        timeout = getattr(request, "timeout", None)
        if isinstance(timeout, int | float) and 0 < timeout <= 1e9:
            self._preparing_until.set(call.serial, ((call.arrival + timeout,), call.serial))
        # A cancelled job stays in the workers' queue, uncounted, so it must let go of the request.
        held, arrival, done = [request], call.arrival, Prepared(call.serial)
        call.preparation = self._workers.submit(lambda: self._preparer.prepare(held[0], arrival))
        call.preparation.add_done_callback(lambda _: held.clear())
        call.preparation.add_done_callback(
            lambda _: self._loop.call_from_thread(lambda: self.inbox.send(done))
        )

    def _fan_out(self, call: Call) -> None:
        assert call.preparation
        self._preparing_until.discard(call.serial)
        if error := call.preparation.exception():
            if not isinstance(error, CallboardError):
                log.error("preparation failed", request_id=call.id, exc_info=error)
                error = CallboardError(f"{type(error).__name__}: {error}")
            self._end(call, failure_from(error, call.id))
            return
        prepared, call.preparation = call.preparation.result(), None
        if isinstance(prepared, Tokenized):
            call.mailbox.put(prepared)
            self._end(call, Done(id=call.id, usage=Usage(prompt_tokens=len(prepared.tokens))))
            return
        call.open_tasks = {task.id for task in prepared}
        self._owners.update(dict.fromkeys(call.open_tasks, call))
        tokens = sum(len(task.prompt) for task in prepared)
        call.mailbox.put(Accepted(id=call.id, choices=call.choices, prompt_tokens=tokens))
        self._to_results(Route(prepared, call.mailbox))
        self._to_queue(Enqueue(prepared))

    def _stop(self, call: Call, reason: EarlyEnd) -> None:
        if call.open_tasks:
            self._to_queue(CancelTasks(sorted(call.open_tasks), reason))
            return
        # Tokenising cannot be interrupted, but nobody has to wait for it.
        if call.choices:
            call.mailbox.put(Accepted(id=call.id, choices=call.choices, prompt_tokens=0))
        for index in range(call.choices):
            call.mailbox.put(Finished(id=call.id, index=index, finish_reason=reason))
        self._end(call, _last_event(call))

    def _gather(self, settled: Settled) -> None:
        call, end = self._owners.pop(settled.task), settled.early_end
        call.open_tasks.remove(settled.task)
        call.usages.append(settled.usage)
        self._metrics.observe_task(settled.usage)
        if end and end.reason != "cancelled" and not call.failure:
            call.failure = end
            if call.open_tasks:
                self._stop(call, end.reason)
        if not call.open_tasks:
            self._end(call, _last_event(call))

    def _end(self, call: Call, event: Done | Failed) -> None:
        del self.calls[call.serial]
        self._admitted_prompts -= call.prompts
        self._preparing_until.discard(call.serial)
        if call.preparation:
            call.preparation.cancel()
        outcome: str = event.code if isinstance(event, Failed) else "done"
        if call.cancelled_at is not None and isinstance(event, Done):
            outcome = "cancelled"
            self._metrics.observe_cancel(time.monotonic() - call.cancelled_at)
        call.on_end(call.id)
        self._conclude(call.mailbox, event, outcome)

    def _conclude(self, mailbox: Mailbox, event: Done | Failed, outcome: str) -> None:
        mailbox.put(event)
        self._metrics.count_request(outcome)
        log.info(
            "request ended",
            request_id=event.id,
            outcome=outcome,
            prompt_tokens=event.usage.prompt_tokens,
            cached_tokens=event.usage.cached_tokens,
            completion_tokens=event.usage.completion_tokens,
        )


def _last_event(call: Call) -> Done | Failed:
    usage = total_usage(call.usages)
    if call.failure is None:
        return Done(id=call.id, usage=usage)
    if call.failure.reason == "timeout":
        return Failed(id=call.id, code="timeout", message="the request's timeout ran out", usage=usage)
    return Failed(id=call.id, code="internal", message=call.failure.message, usage=usage)
