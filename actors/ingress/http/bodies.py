"""Reads a request's body within the limits, and sends a whole response."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import anyio
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from callboard.protocols.errors import InvalidRequestError, OverloadedError, RequestTimeoutError
from callboard.protocols.limits import Limits

Header = tuple[bytes, bytes]

JSON = b"application/json"
_PIECE_BYTES = 256 * 1024
_HELD_BODIES = 8
# Slow senders of large bodies must not keep out ordinary requests.
_ALWAYS_ROOM_BYTES = 64 * 1024
# Closing on a client that is still sending resets the connection, and it would never see the answer.
_LINGER_SECONDS = 2.0


class Bodies:
    """Counts the bytes of bodies from their arrival until they are parsed, when the engine's budget takes over."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held = 0

    @asynccontextmanager
    async def read(self, scope: Scope, receive: Receive) -> AsyncIterator[bytes | None]:
        """Gives None if the client has left."""
        headers = Headers(scope=scope)
        if (encoding := headers.get("content-encoding", "identity")).lower() not in ("identity", "utf-8", ""):
            raise InvalidRequestError(
                f"a Content-Encoding of {encoding[:40]!r} is not supported", "unsupported"
            )
        declared = headers.get("content-length", "")[:20]
        _check_size(int(declared) if declared.isdecimal() else 0, self._limits)
        body = bytearray()
        try:
            yield bytes(body) if await self._fill(body, receive) else None
        finally:
            self._held -= len(body)

    async def _fill(self, body: bytearray, receive: Receive) -> bool:
        most = _HELD_BODIES * self._limits.max_body_bytes
        with anyio.move_on_after(self._limits.max_send_seconds):
            while (message := await receive())["type"] == "http.request":
                body += (piece := message.get("body", b""))
                self._held += len(piece)
                _check_size(len(body), self._limits)
                if self._held > most and len(body) > _ALWAYS_ROOM_BYTES:
                    raise OverloadedError(
                        f"the bodies that are arriving may hold at most {most} bytes together"
                    )
                if not message.get("more_body"):
                    return True
            return False
        raise RequestTimeoutError(f"the body did not arrive within {self._limits.max_send_seconds:g} seconds")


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
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            stop = start + _PIECE_BYTES
            more = stop < len(body) or not end
            await send({"type": "http.response.body", "body": body[start:stop], "more_body": more})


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
