"""The limit on connections, which all doors share."""

from callboard.protocols.events import Failed

# Connections that are being refused. Any more are dropped without a word.
MAX_CLOSING = 256
REFUSAL_SECONDS = 2.0


class ConnectionLimit:
    def __init__(self, most: int) -> None:
        self._most = most
        self._closing = 0
        self.taken = 0
        reason = f"the server has reached its limit of {most} connections"
        self.refusal = Failed(id=None, code="overloaded", message=reason)

    def take(self) -> bool | None:
        """Whether a connection is served or is told no. With None it is dropped, and need not `leave`."""
        if self.taken < self._most:
            self.taken += 1
            return True
        if self._closing < MAX_CLOSING:
            self._closing += 1
            return False
        return None

    def leave(self, admitted: bool) -> None:
        if admitted:
            self.taken -= 1
        else:
            self._closing -= 1
