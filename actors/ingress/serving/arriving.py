"""The memory of bodies and frames, over all doors, from their first byte until an engine's budget takes over."""

from typing import Self

from callboard.protocols.errors import OverloadedError, RequestTimeoutError
from callboard.protocols.limits import Limits

_HELD_BODIES = 8
# Slow senders of large bodies must not keep out ordinary requests.
ALWAYS_ROOM_BYTES = 64 * 1024


class ArrivingBytes:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.most = _HELD_BODIES * limits.max_body_bytes
        self.held = 0

    @property
    def is_crowded(self) -> bool:
        return self.held > self.most / 2

    def too_slow(self, what: str) -> RequestTimeoutError:
        return RequestTimeoutError(
            f"the {what} did not arrive within {self.limits.max_send_seconds:g} seconds"
        )


class Reservation:
    """What one HTTP request or one connection holds, for the length of a `with` block."""

    def __init__(self, arriving: ArrivingBytes) -> None:
        self.arriving = arriving
        self._size = 0

    def hold(self, size: int) -> None:
        """Holds this much from now on, or raises and holds nothing."""
        arriving = self.arriving
        others = arriving.held - self._size
        fits = size <= max(ALWAYS_ROOM_BYTES, self._size, arriving.most - others)
        self._size = size if fits else 0
        arriving.held = others + self._size
        if not fits:
            raise OverloadedError(
                f"the bodies and messages that are arriving may hold at most {arriving.most} bytes together"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hold(0)
