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
        self.step_watchers: frozenset[Mailbox] = frozenset()

    def handle(self, message: ResultQueueMessage) -> None:
        match message:
            case Watch(mailbox, subscription):
                self.step_watchers = (
                    self.step_watchers | {mailbox} if subscription.steps else self.step_watchers - {mailbox}
                )
                if subscription.status:
                    self._status_watchers[mailbox] = None
                else:
                    self._status_watchers.pop(mailbox, None)
            case Steps(steps):
                for mailbox in self.step_watchers:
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
        return self._status_due if self._status_watchers else None

    def on_alarm(self) -> None:
        self._status_due = time.monotonic() + STATUS_INTERVAL
        status = self._status()
        for mailbox, last_sent in self._status_watchers.items():
            if status != last_sent:
                self._status_watchers[mailbox] = status
                mailbox.put(status)
