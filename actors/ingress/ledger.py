"""One channel's requests, and when their bytes go back to the budget."""

from collections import deque

from callboard.protocols.events import Event

from .admission import Admission, OpenRequest


class Ledger:
    """Apart from its channel, so that an open request does not keep a dropped channel alive.

    A door holds a request and its results until it has sent them, which is when it asks for more or closes.
    """

    def __init__(self, admission: Admission, for_door: bool) -> None:
        self._admission = admission
        self._for_door = for_door
        self.open: dict[str, OpenRequest] = {}
        self._unread_ends: deque[OpenRequest] = deque()
        self._last_read: OpenRequest | None = None
        self.closed = False

    def see_end(self, request_id: str) -> None:
        opened = self.open.pop(request_id)
        if self.closed:
            self._admission.release(opened)
        else:
            self._unread_ends.append(opened)
            if not self._for_door:
                self._admission.release_inputs(opened)

    def see_read(self, event: Event) -> None:
        if self._unread_ends and event is self._unread_ends[0].last_event:
            self.release_last_read()
            self._last_read = self._unread_ends.popleft()
            if not self._for_door:
                self.release_last_read()

    def release_last_read(self) -> None:
        if opened := self._last_read:
            self._last_read = None
            self._admission.release(opened)

    def close(self) -> None:
        self.closed = True
        for opened in self.open.values():
            self._admission.cancel(opened)
        self.release_last_read()
        while self._unread_ends:
            self._admission.release(self._unread_ends.pop())
