"""The protocol on a WebSocket: one message in each frame."""

from contextlib import suppress

import anyio
from starlette.types import Message, Receive, Scope, Send
from wsproto.utilities import LocalProtocolError

from callboard.protocols.events import Event
from callboard.protocols.framing import HEAD_BYTES, Encoding, Frame, Oversized, encode
from callboard.protocols.raw_stream import DISCONNECTED

from ..access import Access
from ..service import Service
from ..session import converse
from .guards import caller_of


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
        self._greeted = False
        self._gone = False

    async def accept(self) -> None:
        await self._next()
        await self._put({"type": "websocket.accept"})

    async def receive(self, max_bytes: int) -> Frame:
        message = await self._next()
        binary: bytes | None = message.get("bytes")
        if not self._greeted and binary and not binary[:1].isascii():
            self.encoding = "msgpack"
        self._greeted = True
        frame = binary or (message.get("text") or "").encode()
        return frame if len(frame) <= max_bytes else Oversized(frame[:HEAD_BYTES])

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
