"""What carries a frontend's frames, and how one frame is received within the limits."""

import math
from typing import Protocol

import anyio

from callboard.protocols.errors import OverloadedError
from callboard.protocols.events import Event
from callboard.protocols.framing import HEAD_BYTES, Dropped, Encoding, Frame

from ..serving.arriving import ALWAYS_ROOM_BYTES, Reservation


class Link(Protocol):
    """A transport. `read` and `send` raise one of `DISCONNECTED` once the peer has gone."""

    encoding: Encoding

    @property
    def buffered(self) -> int: ...

    async def read(self) -> None:
        """Buffers what comes next."""

    def take_frame(self, max_bytes: int) -> Frame | None:
        """None if the next one is not whole yet."""

    def drop_frame(self) -> bytes:
        """Forgets the unfinished frame, and what is still to come of it. Returns its start."""

    async def send(self, event: Event) -> None: ...


async def receive_frame(link: Link, max_bytes: int, reservation: Reservation) -> Frame:
    """The frame stays in `reservation` until the next call."""
    with anyio.CancelScope() as patience:
        while (frame := link.take_frame(max_bytes)) is None:
            try:
                reservation.hold(link.buffered)
            except OverloadedError as error:
                return Dropped(link.drop_frame(), error)
            # A sender that stalls would keep its reservation from others for good.
            if link.buffered <= ALWAYS_ROOM_BYTES:
                patience.deadline = math.inf
            elif patience.deadline == math.inf:
                patience.deadline = anyio.current_time() + reservation.arriving.limits.max_send_seconds
            await link.read()
        try:
            reservation.hold(len(frame) if isinstance(frame, bytes) else 0)
        except OverloadedError as error:
            assert isinstance(frame, bytes)
            return Dropped(frame[:HEAD_BYTES], error)
        return frame
    reservation.hold(0)
    return Dropped(link.drop_frame(), reservation.arriving.too_slow("message"))
