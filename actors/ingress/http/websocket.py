"""The protocol on a WebSocket: one message in each frame."""

from contextlib import suppress

import anyio
from starlette.types import Message, Receive, Scope, Send
from wsproto.utilities import LocalProtocolError

from callboard.protocols.events import Event
from callboard.protocols.framing import HEAD_BYTES, Encoding, Frame, Oversized, encode
from callboard.protocols.raw_stream import DISCONNECTED

from ..serving.access import Access
from ..serving.models import Service
from ..sockets.session import converse
from .guards import caller_of

UNFINISHED = "callboard.unfinished"
"""Our own server sets this on a piece of a frame. Any other gathers frames itself."""


class WebSocketDoor:
    """Browsers cannot set headers, so the key comes in `hello`. A header that a proxy adds will also do."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        link = _WebSocketLink(receive, send)
        with suppress(TimeoutError, *DISCONNECTED):
            # Frames that were sent ahead of the upgrade can make the ASGI server wait for us here.
            with anyio.fail_after(self._service.limits.max_send_seconds):
                await link.accept()
            await converse(self._service, link, self._access, caller_of(scope))
            await link.close()


class _WebSocketLink:
    """JSON in text frames, unless the `hello` is MessagePack in a binary one."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.encoding: Encoding = "json"
        self._receive = receive
        self._send = send
        self._frame = bytearray()
        self._whole = self._skipping = False
        self._greeted = False
        self._gone = False

    async def accept(self) -> None:
        await self._next()
        await self._put({"type": "websocket.accept"})

    @property
    def buffered(self) -> int:
        return len(self._frame)

    async def read(self) -> None:
        message = await self._next()
        binary: bytes | None = message.get("bytes")
        if not self._greeted and binary and not binary[:1].isascii():
            self.encoding = "msgpack"
        piece, unfinished = binary or (message.get("text") or "").encode(), message.get(UNFINISHED, False)
        self._greeted |= bool(piece)
        if self._skipping:
            self._skipping = unfinished
        else:
            self._frame += piece
            self._whole = not unfinished

    def take_frame(self, max_bytes: int) -> Frame | None:
        if len(self._frame) > max_bytes:
            return Oversized(self.drop_frame())
        if not self._whole:
            return None
        frame, self._frame, self._whole = bytes(self._frame), bytearray(), False
        return frame

    def drop_frame(self) -> bytes:
        head, self._skipping = bytes(self._frame[:HEAD_BYTES]), not self._whole
        self._frame, self._whole = bytearray(), False
        return head

    async def send(self, event: Event) -> None:
        payload = encode(event, self.encoding)
        content = {"text": payload.decode()} if self.encoding == "json" else {"bytes": payload}
        await self._put({"type": "websocket.send", **content})

    async def close(self) -> None:
        await self._put({"type": "websocket.close", "code": 1000})

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.disconnect":
            self._gone = True
            raise anyio.EndOfStream
        return message

    async def _put(self, message: Message) -> None:
        if self._gone:
            raise anyio.BrokenResourceError
        try:
            await self._send(message)
        except (OSError, RuntimeError, LocalProtocolError) as error:
            # Which of these says that the peer has gone depends on the ASGI server.
            raise anyio.BrokenResourceError from error
