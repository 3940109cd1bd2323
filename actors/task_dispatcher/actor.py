"""The task dispatcher: the only owner of which task holds which slot."""

from callboard.engine.messages import ToTaskDispatcher

from ..base import Actor, Inbox
from .placement import SlotTable


class TaskDispatcher(Actor[ToTaskDispatcher]):
    def __init__(self, inbox: Inbox[ToTaskDispatcher], table: SlotTable) -> None:
        super().__init__(inbox)
        self._table = table
        self.occupants = tuple(table.occupants)
        """A snapshot of who holds each slot."""

    def handle(self, message: ToTaskDispatcher) -> None:
        self._table.handle(message)
        self.occupants = tuple(self._table.occupants)
