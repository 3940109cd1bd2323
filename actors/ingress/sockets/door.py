"""The protocol on a Unix socket or TCP: JSON lines, or length-prefixed MessagePack."""

from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from callboard.protocols.events import Event, Failed
from callboard.protocols.framing import Encoding, Frame, Splitter, encode, framed
from callboard.protocols.raw_stream import DISCONNECTED

from .session import MAX_HELLO_BYTES


class SocketLink:
    """The first byte tells the encoding: the length of a `hello` starts with a zero, and no JSON does."""

    def __init__(self, stream: ByteStream) -> None:
        self.encoding: Encoding = "json"
        self._stream = stream
        self._splitter = Splitter(self.encoding, MAX_HELLO_BYTES)
        self._greeted = False

    @property
    def buffered(self) -> int:
        return self._splitter.buffered

    async def read(self) -> None:
        data = await self._stream.receive()
        if not self._greeted and data[0] == 0:
            self.encoding = self._splitter.encoding = "msgpack"
        self._greeted = True
        self._splitter.feed(data)

    def take_frame(self, max_bytes: int) -> Frame | None:
        self._splitter.max_bytes = max_bytes
        return self._splitter.take_frame()

    def drop_frame(self) -> bytes:
        return self._splitter.drop_frame()

    async def send(self, event: Event) -> None:
        await self._stream.send(framed(encode(event, self.encoding), self.encoding))

    async def refuse(self, failure: Failed, patience: float) -> None:
        """Waits for the `hello` only to answer in its encoding."""
        with suppress(*DISCONNECTED):
            with anyio.move_on_after(patience):
                while self.take_frame(MAX_HELLO_BYTES) is None:
                    await self.read()
            await self.send(failure)
