"""What the decode thread has posted, and the event loop has not taken yet."""

import threading
from collections import deque

from callboard.engine.messages import Posted
from callboard.protocols.sizes import event_bytes

# Only a loop that the host has blocked or stopped falls this far behind.
MAX_BYTES = 32 * 2**20
_POST_BYTES = 1024
_SLOT_BYTES = 512


class Outbox:
    """`take` and `abandon` are the loop's. The rest is the decode thread's."""

    def __init__(self) -> None:
        self._posted: deque[Posted] = deque()
        self._taken = threading.Event()
        self._taken.set()
        self._bytes_since_announcing = 0

    @property
    def is_announced(self) -> bool:
        return not self._taken.is_set()

    @property
    def is_full(self) -> bool:
        return self._bytes_since_announcing > MAX_BYTES

    def put(self, posted: Posted) -> None:
        self._posted.append(posted)
        self._bytes_since_announcing = (
            self._bytes_since_announcing + _size(posted) if self.is_announced else 0
        )

    def announce(self) -> None:
        """The loop is about to be told to take it."""
        self._taken.clear()

    def wait_until_taken(self) -> None:
        self._taken.wait()

    def take(self) -> list[Posted]:
        self._taken.set()
        return [self._posted.popleft() for _ in range(len(self._posted))]

    def abandon(self) -> None:
        """Ends the decode thread's wait."""
        self._taken.set()


def _size(posted: Posted) -> int:
    events = [item[1] for item in posted.results.items if isinstance(item, tuple)]
    return _POST_BYTES + _SLOT_BYTES * len(posted.slots) + sum(map(event_bytes, events))
