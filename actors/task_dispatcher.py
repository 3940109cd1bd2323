"""The task dispatcher: the only owner of which task holds which slot."""

from callboard.engine.scheduling.messages import ToTaskDispatcher
from callboard.engine.scheduling.placement import SlotTable

from .base import Actor, Inbox


class TaskDispatcher(Actor[ToTaskDispatcher]):
    def __init__(self, inbox: Inbox[ToTaskDispatcher], table: SlotTable) -> None:
        super().__init__(inbox)
        self._table = table
        self.occupants = tuple(table.occupants)
        """A snapshot of who holds each slot."""

    def handle(self, message: ToTaskDispatcher) -> None:
        self._table.handle(message)
        self.occupants = tuple(self._table.occupants)
