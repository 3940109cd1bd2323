"""The result queue: the only writer of a request's events."""

import time
from collections.abc import Callable

from callboard.engine.messages import Conclude, Internal, Route, ToResultQueue, Watch
from callboard.protocols.events import Status, Step
from callboard.protocols.mailbox import Mailbox

from ..base import Actor, Inbox
from .delivery import Delivery

STATUS_INTERVAL = 0.05


class Steps(Internal, frozen=True):
    """The decode thread has posted, started or ended, so the status may have changed too."""

    steps: list[Step]


ResultQueueMessage = ToResultQueue | Watch | Steps


class ResultQueue(Actor[ResultQueueMessage]):
    def __init__(
        self, inbox: Inbox[ResultQueueMessage], delivery: Delivery, status: Callable[[], Status]
    ) -> None:
        super().__init__(inbox)
        self.delivery = delivery
        self._status = status
        self._status_watchers: dict[Mailbox, Status | None] = {}
        self._status_due = 0.0
        self._last_status: Status | None = None
        self._at_rest = False
        self._step_watchers: set[Mailbox] = set()

    @property
    def is_watched(self) -> bool:
        return bool(self._status_watchers or self._step_watchers)

    def handle(self, message: ResultQueueMessage) -> None:
        self._at_rest, self._last_status = False, None
        match message:
            case Watch(mailbox, subscription):
                if subscription.steps:
                    self._step_watchers.add(mailbox)
                else:
                    self._step_watchers.discard(mailbox)
                if subscription.status:
                    self._status_watchers[mailbox] = None
                else:
                    self._status_watchers.pop(mailbox, None)
            case Steps(steps):
                for mailbox in self._step_watchers:
                    for step in steps:
                        mailbox.put(step)
            case _:
                self.delivery.handle(message)

    def write_unread(self) -> None:
        """For when the actors have stopped: what opens or ends a request still has to reach its caller."""
        for message in self.inbox.take_all():
            if isinstance(message, Route | Conclude):
                self.delivery.handle(message)

    def next_alarm(self) -> float | None:
        return self._status_due if self._status_watchers and not self._at_rest else None

    def on_alarm(self) -> None:
        self._status_due = time.monotonic() + STATUS_INTERVAL
        status = self._status()
        # Whatever changes an idle engine sends a message here, but the other actors may act on it a little later.
        is_idle = status.phase == "idle" and status.model_state != "loading"
        self._at_rest, self._last_status = is_idle and status == self._last_status, status
        for mailbox, last_sent in self._status_watchers.items():
            if status != last_sent:
                self._status_watchers[mailbox] = status
                mailbox.put(status)
