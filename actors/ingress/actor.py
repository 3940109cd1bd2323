"""The ingress: where HTTP, sockets and the Python API meet. It prepares requests, fans them out and gathers."""

import os
import time
from collections.abc import Callable

from callboard.engine.hooks import GuardedHooks, Hooks
from callboard.engine.log import get_logger
from callboard.engine.messages import CancelTasks, Conclude, Enqueue, Route, Tick
from callboard.engine.preparation import Prepares
from callboard.engine.settings import Settings
from callboard.engine.tasks import Callbacks
from callboard.protocols.errors import CallboardError, failure_from
from callboard.protocols.events import Done, Failed, Usage
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Request

from ..base import Actor, Inbox
from ..metrics import Metrics
from .admission import Admission, IngressMessage, OpenRequest
from .workers import Workers

log = get_logger(__name__)


class Ingress(Actor[IngressMessage]):
    def __init__(
        self,
        inbox: Inbox[IngressMessage],
        settings: Settings,
        preparer: Prepares,
        workers: Workers,
        leave_cores: Callable[[int], None],
        metrics: Metrics,
        to_queue: Callable[[Enqueue | CancelTasks], None],
        to_results: Callable[[Route | Conclude], None],
    ) -> None:
        super().__init__(inbox)
        self.workers = workers
        self.source = os.path.abspath(settings.model)
        self._preparer = preparer
        self._leave_cores = leave_cores
        self._metrics = metrics
        self._hooks = GuardedHooks(settings.hooks or Hooks())
        self.admission = Admission(
            settings.limits, preparer, time.monotonic, self, inbox.send, workers.send, to_queue, to_results
        )

    @property
    def requests(self) -> dict[int, OpenRequest]:
        return self.admission.requests

    def admit(
        self,
        request: Request,
        callbacks: Callbacks,
        mailbox: Mailbox,
        on_end: Callable[[str], object],
        owner: str,
    ) -> OpenRequest | Failed:
        log.debug("request received", request_id=request.id, kind=type(request).__name__)
        try:
            request = self._hooks.on_request(request)
        except CallboardError as error:
            refusal = failure_from(error, request.id)
            self._record(request, refusal, error.code)
            return refusal
        return self.admission.admit(request, callbacks, mailbox, on_end, owner)

    def fail_all(self, reason: str) -> None:
        self.workers.stop()
        self._leave_cores(0)
        self.admission.fail_all(reason)

    def handle(self, message: IngressMessage) -> None:
        self.admission.handle(message)
        self._leave_cores(self.admission.rota.cores_needed)

    def next_alarm(self) -> float | None:
        return self.admission.next_deadline

    def on_alarm(self) -> None:
        self.handle(Tick())

    def task_ended(self, usage: Usage) -> None:
        self._metrics.observe_task(usage)

    def request_ended(self, request: Request, event: Done | Failed, cancelled_at: float | None) -> None:
        outcome: str = event.code if isinstance(event, Failed) else "done"
        if cancelled_at is not None and isinstance(event, Done):
            outcome = "cancelled"
            self._metrics.observe_cancel(time.monotonic() - cancelled_at)
        self._record(request, event, outcome)
        self._hooks.on_end(request, event)

    def _record(self, request: Request, event: Done | Failed, outcome: str) -> None:
        self._metrics.count_request(outcome)
        tenant = getattr(request, "tenant", "")
        log.info(
            "request ended",
            request_id=event.id,
            # A refused request may never have been checked.
            tenant=tenant[:256] if isinstance(tenant, str) else "",
            outcome=outcome,
            prompt_tokens=event.usage.prompt_tokens,
            cached_tokens=event.usage.cached_tokens,
            completion_tokens=event.usage.completion_tokens,
        )
