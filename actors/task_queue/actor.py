"""The task queue: the only owner of waiting tasks."""

from callboard.engine.messages import Tick, ToTaskQueue

from ..base import Actor, Inbox
from .backlog import Backlog


class TaskQueue(Actor[ToTaskQueue]):
    def __init__(self, inbox: Inbox[ToTaskQueue], backlog: Backlog) -> None:
        super().__init__(inbox)
        self._backlog = backlog
        self.counts = (0, 0)
        """A snapshot of how many tasks wait, and how many of those were paused."""

    def handle(self, message: ToTaskQueue) -> None:
        self._backlog.handle(message)
        self.counts = (self._backlog.waiting, self._backlog.paused)

    def next_alarm(self) -> float | None:
        return self._backlog.next_deadline

    def on_alarm(self) -> None:
        self.handle(Tick())
