"""The ingress's decisions: admit a request, have it prepared, fan its tasks out, and gather their ends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, assert_never

from msgspec.structs import replace

from callboard.engine.fair import Flow
from callboard.engine.heap import Deadlines
from callboard.engine.log import get_logger
from callboard.engine.messages import (
    Answer,
    Began,
    CancelTasks,
    Conclude,
    EarlyEnd,
    Enqueue,
    Internal,
    Route,
    Settled,
    Tick,
    UpdateTasks,
    Wrote,
)
from callboard.engine.preparation import Arrival, Cost, Foresight, Prepares
from callboard.engine.prepare.validation import count_parts
from callboard.engine.tasks import Callbacks, Task
from callboard.engine.usage import total_usage
from callboard.protocols.checking import checked
from callboard.protocols.errors import (
    CallboardError,
    OverloadedError,
    RequestTimeoutError,
    UnavailableError,
    error_from,
    failure_from,
    without_frames,
)
from callboard.protocols.events import Accepted, Done, Failed, Finished, RequestEvent, Tokenized, Usage
from callboard.protocols.limits import Limits
from callboard.protocols.requests import Generation, Request, Scheduled
from callboard.protocols.sizes import CHOICE_BYTES

from .bound import Bound
from .budget import Budget, Holding
from .open_request import OpenRequest, Sender
from .pins import Pins
from .preparation import PreparationQueue, Unprepared
from .quantum import Prepared, Quantum

log = get_logger(__name__)

_TIMED_OUT = "the request's timeout ran out"
_NOT_BEGUN = "the request had not begun to answer within its `first_token_timeout`"


class Submit(Internal, frozen=True):
    serial: int


class UpdateRequest(Internal, frozen=True):
    serial: int


class CancelRequest(Internal, frozen=True):
    serial: int


AdmissionMessage = Submit | Prepared | UpdateRequest | CancelRequest | Began | Wrote | Settled | Tick


class Observer(Protocol):
    def task_began(self, seconds: float) -> None: ...

    def task_ended(self, usage: Usage) -> None: ...

    def answered(self, answer: Answer, size: int) -> None: ...

    def request_ended(self, request: Request, event: Done | Failed, cancelled_at: float | None) -> None: ...


class Admission:
    """Channels call `admit`, `update`, `cancel` and `release` directly. These never wait: every inbox has room.

    Without a model, requests are admitted, cancelled and timed out as ever, and wait to be prepared.
    """

    def __init__(
        self,
        limits: Limits,
        weight: Callable[[str], float],
        clock: Callable[[], float],
        observer: Observer,
        to_self: Callable[[Submit | UpdateRequest | CancelRequest], None],
        to_workers: Callable[[Quantum], None],
        to_queue: Callable[[Enqueue | UpdateTasks | CancelTasks], None],
        to_results: Callable[[Route | Conclude], None],
    ) -> None:
        self.limits = limits
        self._preparer: Prepares | None = None
        self._clock = clock
        self._observer = observer
        self._to_self = to_self
        self._to_workers = to_workers
        self._to_queue = to_queue
        self._to_results = to_results
        self._next_serial = 1
        self._owners: dict[int, OpenRequest] = {}
        self._preparing_until = Deadlines()
        self._silent_until = Deadlines()
        self.prompts = Bound(limits.max_queue)
        self.to_prepare = PreparationQueue(weight)
        self.budget = Budget(limits.max_held_bytes)
        self.pins = Pins()
        self.requests: dict[int, OpenRequest] = {}
        self.refusal: str | None = None
        """Why new requests are turned away."""

    @property
    def next_deadline(self) -> float | None:
        deadlines = self._preparing_until.next, self._silent_until.next
        return min([each for each in deadlines if each is not None], default=None)

    @property
    def needs_the_model(self) -> bool:
        return any(each.needs_the_model for each in self.requests.values())

    @property
    def uses_the_model(self) -> bool:
        """Work that nobody waits for counts too."""
        return bool(self.to_prepare.running) or not all(
            each.only_holds_a_pin for each in self.requests.values()
        )

    @property
    def is_idle(self) -> bool:
        return all(each.paused or not each.needs_the_model for each in self.requests.values())

    def use(self, preparer: Prepares | None) -> None:
        """Takes the loaded model's preparer, or None while there is no model."""
        self._preparer = preparer
        self._prepare_more()

    def admit(
        self, given: Request, callbacks: Callbacks, sender: Sender, foresight: Foresight | None = None
    ) -> OpenRequest | Failed:
        try:
            request, size = checked(given, self.limits)
            prompts, n = count_parts(request, self.limits)
            choices = prompts * n if isinstance(request, Scheduled) else 0
            if self.refusal:
                raise UnavailableError(self.refusal)
            holding = Holding(Flow(request.priority if isinstance(request, Scheduled) else 0, request.tenant))
            if not self.prompts.has_room(holding.flow, prompts):
                raise OverloadedError(f"the queue is full: it holds at most {self.limits.max_queue} prompts")
            self.budget.reserve(holding, Cost(size, CHOICE_BYTES * max(1, choices)))
        except CallboardError as error:
            refusal = failure_from(error, given.id)
            if not foresight:
                self._observer.request_ended(given, refusal, None)
            return refusal
        arrival = Arrival(self._next_serial, self._clock(), callbacks, sender.owner, foresight)
        self._next_serial += prompts
        # Work ahead is cancelled by the next request, and must not take its place.
        prompts = 0 if foresight else prompts
        self.prompts.add(holding.flow, prompts)
        opened = OpenRequest(
            request.id,
            arrival,
            sender,
            prompts,
            choices,
            holding,
            given,
            request,
            holding.size,
            holding.flow.priority,
        )
        self.requests[opened.serial] = opened
        if isinstance(request, Scheduled) and request.timeout:
            self._preparing_until.set(opened.serial, arrival.time + request.timeout)
        if isinstance(request, Generation) and request.first_token_timeout:
            self._silent_until.set(opened.serial, arrival.time + request.first_token_timeout)
        self._to_self(Submit(opened.serial))
        return opened

    def update(self, opened: OpenRequest, priority: int | None, paused: bool | None) -> None:
        """One message stands for any number of changes, so that they cannot fill an inbox."""
        flow = opened.holding.flow._replace(priority=opened.priority if priority is None else priority)
        paused = opened.paused if paused is None else paused
        if opened.last_event or (flow, paused) == (opened.holding.flow, opened.paused):
            return
        self.prompts.move(opened.holding.flow, flow, opened.prompts)
        self.budget.move(opened.holding, flow)
        opened.paused = paused
        if not opened.update_is_due:
            opened.update_is_due = opened.is_updated = True
            self._to_self(UpdateRequest(opened.serial))

    def cancel(self, opened: OpenRequest) -> None:
        if opened.cancelled_at is None:
            opened.cancelled_at = self._clock()
            self._to_self(CancelRequest(opened.serial))

    def release(self, opened: OpenRequest) -> None:
        """The request's last event has been read, or never will be."""
        opened.has_reader = False
        if opened.last_event:
            self.budget.release(opened.holding)
        else:
            self.cancel(opened)

    def refuse_more(self, reason: str) -> None:
        """Pins end too, or they would keep the engine from ever having no request."""
        self.refusal = self.refusal or reason
        for opened in self.requests.values():
            if opened.only_holds_a_pin:
                self.cancel(opened)

    def fail_all(self, reason: str) -> None:
        for opened in list(self.requests.values()):
            self._end(opened, Failed(id=opened.id, code="unavailable", message=reason))

    def handle(self, message: AdmissionMessage) -> None:
        match message:
            case Submit(serial):
                if opened := self.requests.get(serial):
                    self._queue_for_workers(opened)
            case UpdateRequest(serial):
                if opened := self.requests.get(serial):
                    self._pass_update_on(opened)
            case Began(task):
                self._silent_until.discard(self._owners[task].serial)
                self._observer.task_began(self._clock() - self._owners[task].arrival.time)
            case Prepared():
                self._see_quantum_end(message)
            case CancelRequest(serial):
                if opened := self.requests.get(serial):
                    self._stop(opened, "cancelled")
            case Wrote(task, size):
                self._count_results(self._owners[task], size)
            case Settled():
                self._gather(message)
            case Tick():
                for serial in self._preparing_until.take_due(self._clock()):
                    self._fail(self.requests[serial], RequestTimeoutError(_TIMED_OUT), "timeout")
                for serial in self._silent_until.take_due(self._clock()):
                    self._fail(self.requests[serial], RequestTimeoutError(_NOT_BEGUN), "timeout")
            case _:
                assert_never(message)
        self._prepare_more()

    def _queue_for_workers(self, opened: OpenRequest) -> None:
        self.to_prepare.add(opened.serial, Unprepared(opened.holding.flow, opened.size))

    def _pass_update_on(self, opened: OpenRequest) -> None:
        opened.update_is_due = False
        if opened.open_tasks:
            self.to_prepare.add_prepared(opened.serial, opened.priority)
            self._to_queue(UpdateTasks(sorted(opened.open_tasks), opened.priority, opened.paused))
        elif opened.serial in self.to_prepare.waiting:
            self.to_prepare.discard(opened.serial)
            self._queue_for_workers(opened)

    def _prepare_more(self) -> None:
        while self._preparer and (chosen := self.to_prepare.begin_quantum()) is not None:
            self._begin_quantum(self.requests[chosen], self._preparer)

    def _begin_quantum(self, opened: OpenRequest, preparer: Prepares) -> None:
        if opened.checked:
            opened.preparation, opened.checked = preparer.prepare(opened.checked, opened.arrival), None
        assert opened.preparation
        self._to_workers(Quantum(opened.serial, opened.preparation, lambda: opened.last_event is not None))

    def _see_quantum_end(self, prepared: Prepared) -> None:
        self.to_prepare.end_quantum(prepared.serial, prepared.seconds)
        if (opened := self.requests.get(prepared.serial)) is None:
            return
        outcome = prepared.outcome
        if not isinstance(outcome, BaseException):
            try:
                self.budget.reserve(opened.holding, prepared.cost)
                if isinstance(outcome, list) and outcome and outcome[0].pin:
                    self.pins.add(outcome[0])
            except CallboardError as error:
                outcome = without_frames(error)
        match outcome:
            case None:
                self._queue_for_workers(opened)
            case CallboardError():
                self._end(opened, failure_from(outcome, opened.id))
            case BaseException():
                log.error("preparation failed", request_id=opened.id, exc_info=outcome)
                message = f"{type(outcome).__name__}: {outcome}"
                self._end(opened, Failed(id=opened.id, code="internal", message=message))
            case Tokenized():
                self._end(
                    opened, Done(id=opened.id, usage=Usage(prompt_tokens=len(outcome.tokens))), [outcome]
                )
            case []:
                self._end(opened, Done(id=opened.id))
            case _:
                self.to_prepare.add_prepared(opened.serial, opened.priority)
                self._fan_out(opened, outcome)

    def _fan_out(self, opened: OpenRequest, tasks: list[Task]) -> None:
        self._preparing_until.discard(opened.serial)
        opened.preparation, opened.open_tasks = None, {task.id for task in tasks}
        self._owners.update(dict.fromkeys(opened.open_tasks, opened))
        accepted = Accepted(
            id=opened.id,
            choices=opened.choices,
            prompt_tokens=sum(len(task.prompt) for task in tasks),
            dropped_messages=tasks[0].dropped_messages,
        )
        update = UpdateTasks(sorted(opened.open_tasks), opened.priority, opened.paused)
        self._to_results(Route(accepted, tasks, opened.sender.mailbox))
        self._to_queue(Enqueue(tasks, update if opened.is_updated else None))

    def _count_results(self, opened: OpenRequest, size: int) -> None:
        self.budget.write(opened.holding, size)
        if size > 0 and self.budget.is_overdrawn_by(opened.holding):
            largest = max(self.requests.values(), key=lambda each: each.holding.written)
            self._fail(largest, self.budget.overdraft(), "error")

    def _fail(self, opened: OpenRequest, failure: CallboardError, reason: EarlyEnd) -> None:
        if opened.failure is None:
            opened.failure = failure
            self._stop(opened, reason)

    def _stop(self, opened: OpenRequest, reason: EarlyEnd) -> None:
        if opened.open_tasks:
            self._to_queue(CancelTasks(sorted(opened.open_tasks), reason))
            return
        if opened.only_holds_a_pin:
            self._end(opened, _last_event(opened))
            return
        opened.is_cut_short = True
        # A worker may be in the middle of a prompt, but nobody has to wait for it.
        accepted = Accepted(id=opened.id, choices=opened.choices, prompt_tokens=0)
        endings = [
            Finished(id=opened.id, index=index, finish_reason=reason) for index in range(opened.choices)
        ]
        self._end(opened, _last_event(opened), [accepted, *endings] if endings else [])

    def _gather(self, settled: Settled) -> None:
        opened, end = self._owners.pop(settled.task), settled.early_end
        opened.open_tasks.remove(settled.task)
        opened.usages.append(settled.usage)
        opened.is_cut_short |= end is not None
        if not opened.is_ahead:
            self._observer.task_ended(settled.usage)
        if settled.answer and settled.answer.choice.tokens:
            self._observer.answered(settled.answer, opened.holding.size)
        if end and end.reason != "cancelled" and opened.failure is None:
            opened.failure = error_from(end.failure) if end.failure else RequestTimeoutError(_TIMED_OUT)
            if opened.open_tasks:
                self._stop(opened, end.reason)
        if opened.open_tasks:
            self._count_results(opened, settled.unreported_bytes)
        else:
            self.budget.write(opened.holding, settled.unreported_bytes)
            if opened.serial in self.pins and not (
                end or opened.failure or opened.cancelled_at or self.refusal
            ):
                self.prompts.add(opened.holding.flow, -opened.prompts)
                opened.only_holds_a_pin, opened.prompts = True, 0
                self._silent_until.discard(opened.serial)
                self.to_prepare.discard(opened.serial)
            else:
                self._end(opened, _last_event(opened))

    def _end(self, opened: OpenRequest, event: Done | Failed, before: Sequence[RequestEvent] = ()) -> None:
        request = opened.request
        assert request
        opened.request = opened.checked = opened.preparation = None
        opened.last_event = event
        del self.requests[opened.serial]
        self.prompts.add(opened.holding.flow, -opened.prompts)
        self._preparing_until.discard(opened.serial)
        self._silent_until.discard(opened.serial)
        self.to_prepare.discard(opened.serial)
        self.pins.discard(opened.serial)
        if not opened.has_reader:
            self.budget.release(opened.holding)
        mailbox, on_end, _ = opened.sender
        self._to_results(Conclude([*before, event], mailbox, partial(on_end, opened.id)))
        if not opened.is_ahead:
            self._observer.request_ended(request, event, opened.cancelled_at)


def _last_event(opened: OpenRequest) -> Done | Failed:
    usage = total_usage(opened.usages)
    if opened.failure is None:
        return Done(id=opened.id, usage=usage, cancelled=opened.is_cut_short)
    return replace(failure_from(opened.failure, opened.id), usage=usage)
