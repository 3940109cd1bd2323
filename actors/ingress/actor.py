"""The ingress: where HTTP, sockets and the Python API meet. It prepares requests, fans them out and gathers."""

import os
import time
from collections.abc import Callable
from functools import partial

from callboard.engine.hooks import GuardedHooks
from callboard.engine.log import get_logger
from callboard.engine.messages import (
    Answer,
    CancelTasks,
    Conclude,
    Enqueue,
    KeepCached,
    Load,
    LoadFailed,
    Resize,
    Route,
    Tick,
    Unload,
    UpdateTasks,
)
from callboard.engine.preparation import Cost
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loaded, Runtime
from callboard.engine.tasks import Callbacks, Prefix
from callboard.protocols.changes import Changes
from callboard.protocols.checking import check_priority
from callboard.protocols.errors import (
    CallboardError,
    InvalidRequestError,
    ModelError,
    OverloadedError,
    UnavailableError,
    failure_from,
    without_frames,
)
from callboard.protocols.events import Done, Failed, ModelInfo, Usage
from callboard.protocols.loop import HostLoop
from callboard.protocols.requests import Request, Update

from ..base import Actor, Inbox
from ..metrics import Metrics
from .admission import Admission, AdmissionMessage
from .ahead import WorkAhead
from .loading import Loading
from .naming import with_named_adapter
from .open_request import OpenRequest, Sender
from .quantum import Prepared, Quantum, run_quantum

log = get_logger(__name__)

IngressMessage = AdmissionMessage | Loaded | LoadFailed


class Ingress(Actor[IngressMessage]):
    def __init__(
        self,
        inbox: Inbox[IngressMessage],
        settings: Settings,
        loop: HostLoop,
        metrics: Metrics,
        to_queue: Callable[[Resize | Enqueue | UpdateTasks | CancelTasks], None],
        to_slots: Callable[[Load | Unload | KeepCached], None],
        to_results: Callable[[Route | Conclude], None],
    ) -> None:
        super().__init__(inbox)
        self._source = os.path.abspath(settings.model)
        self._loop = loop
        self._metrics = metrics
        self._to_queue = to_queue
        self._to_slots = to_slots
        self._works_ahead = settings.work_ahead
        self._pins_sent: tuple[Prefix, ...] = ()
        self._hooks = GuardedHooks(settings.hooks) if settings.hooks else None
        self._changes = Changes()
        self._runtime: Runtime | None = None
        self._start_failure: CallboardError | None = None
        self.info: ModelInfo | None = None
        """The model as it was last loaded."""
        self.loading = Loading(settings.idle_unload, time.monotonic, to_slots)
        self.admission = Admission(
            settings.limits,
            settings.scheduling_policy().weight,
            time.monotonic,
            self,
            inbox.send,
            self._prepare,
            to_queue,
            to_results,
        )
        self._ahead = WorkAhead(self.admission, time.monotonic)

    async def load_first(self) -> None:
        self.loading.update(is_needed=True)
        await self._changes.until(lambda: self.info or self._start_failure or self.admission.refusal)
        if self._start_failure:
            try:
                raise self._start_failure
            finally:
                # The error now has the caller's frames, which must not live as long as the engine.
                self._start_failure = None
        if self.admission.refusal:
            raise UnavailableError(self.admission.refusal)

    async def drain(self) -> None:
        self.admission.refuse_more("the engine is shutting down")
        self._ahead.clear()
        await self._changes.until(lambda: not self.admission.requests)

    def stop(self, reason: str) -> None:
        self.admission.refusal = reason
        self.admission.fail_all(reason)
        self._ahead.clear()
        self._use(None)
        self._changes.announce()

    def admit(self, request: Request, callbacks: Callbacks, sender: Sender) -> OpenRequest | Failed:
        log.debug("request received", request_id=request.id, kind=type(request).__name__)
        assert self.info
        try:
            request = with_named_adapter(request, self.info, self._source)
            if self._hooks:
                request = self._hooks.on_request(request)
        except CallboardError as error:
            refusal = failure_from(error, request.id)
            self._record(request, refusal, error.code)
            return refusal
        self._ahead.give_way()
        return self.admission.admit(request, callbacks, sender)

    def update(self, opened: OpenRequest, update: Update, is_remote: bool) -> None:
        if update.priority is not None:
            check_priority(update.priority, self.admission.limits)
            if is_remote and self._hooks and update.priority < (approved := opened.admitted_priority):
                # Hooks do not see an update, so it must not get round what they have decided.
                raise InvalidRequestError(
                    f"may not be lower than {approved}, as the request was let in", path="priority"
                )
        if update.paused is False:
            self._ahead.give_way()
        self.admission.update(opened, update.priority, update.paused)

    def handle(self, message: IngressMessage) -> None:
        match message:
            case Loaded(runtime):
                self._see_loaded(runtime)
            case LoadFailed(error):
                self._see_load_failed(error)
            case _:
                self.admission.handle(message)
        self.loading.update(self.admission.needs_the_model, self.admission.uses_the_model)
        if self.loading.is_overdue or self.loading.state != "loaded":
            self._ahead.clear()
        self._ahead.update()
        if self._runtime and self.loading.state == "loaded":
            if self._pins_sent is not self.admission.pins.prefixes:
                self._pins_sent = self.admission.pins.prefixes
                self._to_slots(KeepCached(self._pins_sent))
            self._runtime.stepper.core_lock.leave_cores("preparation", self.admission.to_prepare.cores_needed)
        else:
            self._use(None)
        self._changes.announce()

    def next_alarm(self) -> float | None:
        deadlines = self.admission.next_deadline, self.loading.deadline, self._ahead.deadline
        return min(filter(None, deadlines), default=None)

    def on_alarm(self) -> None:
        self.handle(Tick())

    def _see_loaded(self, runtime: Runtime) -> None:
        info = self.info = runtime.info
        log.info(
            "model loaded", model=info.name, slots=info.slots, ctx_size=info.ctx_size, devices=info.devices
        )
        self.loading.see_success()
        self.admission.pins.resize(info.ctx_size, runtime.stepper.backend.traits.sequence_ids - info.slots)
        self._pins_sent = ()
        self._to_queue(Resize(info.slots))
        self._use(runtime)

    def _see_load_failed(self, error: BaseException | None) -> None:
        cause = str(error) or type(error).__name__
        if self.info:
            log.error("model failed to load", model=self.info.name, error=cause)
        elif isinstance(error, CallboardError):
            self._start_failure = error
        else:
            self._start_failure = ModelError(f"the engine failed to start: {cause}")
            self._start_failure.__cause__ = error
        self.loading.see_failure(reason := f"the model could not be loaded again: {cause}")
        self.admission.fail_all(reason)

    def _use(self, runtime: Runtime | None) -> None:
        if self._runtime:
            self._runtime.stepper.core_lock.leave_cores("preparation", 0)
        self._runtime = runtime
        self.admission.use(runtime and runtime.preparer)

    def _prepare(self, quantum: Quantum) -> None:
        def work() -> None:
            self._loop.call_from_thread(partial(self.inbox.send, run_quantum(quantum, time.monotonic)))

        assert self._runtime
        try:
            self._runtime.workers.submit(work)
        except OverloadedError as error:
            self.inbox.send(Prepared(quantum.serial, Cost(), without_frames(error)))

    def task_began(self, seconds: float) -> None:
        self._metrics.observe_first_token(seconds)

    def task_ended(self, usage: Usage) -> None:
        self._metrics.observe_task(usage)

    def answered(self, answer: Answer, size: int) -> None:
        if self._works_ahead:
            self._ahead.add(answer, size)

    def request_ended(self, request: Request, event: Done | Failed, cancelled_at: float | None) -> None:
        outcome: str = event.code if isinstance(event, Failed) else "done"
        if cancelled_at is not None and isinstance(event, Done):
            outcome = "cancelled"
            self._metrics.observe_cancel(time.monotonic() - cancelled_at)
        self._record(request, event, outcome)
        if self._hooks:
            self._hooks.on_end(request, event)

    def _record(self, request: Request, event: Done | Failed, outcome: str) -> None:
        self._metrics.count_request(outcome)
        tenant, miss = getattr(request, "tenant", ""), event.usage.cache_miss
        log.info(
            "request ended",
            request_id=event.id,
            # A refused request may never have been checked.
            tenant=tenant[:256] if isinstance(tenant, str) else "",
            outcome=outcome,
            prompt_tokens=event.usage.prompt_tokens,
            cached_tokens=event.usage.cached_tokens,
            cache_miss=miss and miss.reason,
            cache_miss_token=miss and miss.token,
            completion_tokens=event.usage.completion_tokens,
        )
