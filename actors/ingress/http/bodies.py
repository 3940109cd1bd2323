"""Reads a request's body within the limits, and sends a response."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import anyio
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from callboard.protocols.dialects.encoding import Pieces
from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.limits import Limits

from ..serving.arriving import Reservation
from ..serving.parsing import compute

Header = tuple[bytes, bytes]

JSON = b"application/json"
# The server buffers one of these for a client that does not read.
_PIECE_BYTES = 64 * 1024
_BATCH_BYTES = 1024 * 1024
# Closing on a client that is still sending resets the connection, and it would never see the answer.
_LINGER_SECONDS = 2.0


async def read_body(scope: Scope, receive: Receive, reservation: Reservation) -> bytes | None:
    """None if the client has left."""
    headers, limits = Headers(scope=scope), reservation.arriving.limits
    if (encoding := headers.get("content-encoding", "identity")).lower() not in ("identity", "utf-8", ""):
        raise InvalidRequestError(f"a Content-Encoding of {encoding[:40]!r} is not supported", "unsupported")
    declared = headers.get("content-length", "")[:20]
    _check_size(int(declared) if declared.isdecimal() else 0, limits)
    body = bytearray()
    with anyio.move_on_after(limits.max_send_seconds):
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            _check_size(len(body), limits)
            reservation.hold(len(body))
            if not message.get("more_body"):
                return bytes(body)
        return None
    raise reservation.arriving.too_slow("body")


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise InvalidRequestError(
            f"the body is larger than the limit of {limits.max_body_bytes} bytes", "too_large"
        )


async def send_whole(
    send: Send,
    status: int,
    body: bytes,
    headers: Iterable[Header] = (),
    content_type: bytes = JSON,
    end: bool = True,
) -> None:
    # Some servers raise this once the client has left.
    with suppress(OSError):
        framing = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": [*framing, *headers]})
        await send_body(send, body, end)


async def send_body(send: Send, data: bytes, end: bool) -> None:
    for start in range(0, len(data) or end, _PIECE_BYTES):
        stop = start + _PIECE_BYTES
        more = stop < len(data) or not end
        await send({"type": "http.response.body", "body": data[start:stop], "more_body": more})


class Batches:
    """A response's bytes, each batch made only once the last has been sent. `heavy` makes them on a thread."""

    def __init__(self, make: Callable[[], Pieces], heavy: bool) -> None:
        self._make = make
        self._heavy = heavy
        self._pieces: Iterator[bytes] | None = None
        self.ended = False

    async def take(self) -> bytes:
        return await compute(self._heavy, self._take)

    def _take(self) -> bytes:
        batch = bytearray()
        self._pieces = self._pieces or iter(self._make())
        for piece in self._pieces:
            batch += piece
            if len(batch) >= _BATCH_BYTES:
                return bytes(batch)
        self.ended = True
        return bytes(batch)


async def send_batches(send: Send, batches: Batches, headers: Iterable[Header]) -> None:
    """A response of more than one batch has no `Content-Length`."""
    first = await batches.take()
    if batches.ended:
        await send_whole(send, 200, first, headers)
        return
    with suppress(OSError):
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", JSON), *headers]}
        )
        await send_body(send, first, end=False)
        while not batches.ended:
            await send_body(send, await batches.take(), batches.ended)


async def send_early(
    receive: Receive, send: Send, status: int, body: bytes, headers: Iterable[Header]
) -> None:
    """Answers before the request has been read. What still arrives is thrown away, or the server would stall."""
    arrived = anyio.Event()

    async def discard() -> None:
        while (message := await receive())["type"] == "http.request":
            if not message.get("more_body"):
                break
        arrived.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(discard)
        await send_whole(send, status, body, [*headers, (b"connection", b"close")], end=False)
        with anyio.move_on_after(_LINGER_SECONDS):
            await arrived.wait()
        with suppress(OSError):
            await send({"type": "http.response.body"})
        tasks.cancel_scope.cancel()
