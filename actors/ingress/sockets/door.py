"""The protocol on a Unix socket or TCP: JSON lines, or length-prefixed MessagePack."""

from collections.abc import Iterator
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from callboard.protocols.events import Event, Failed
from callboard.protocols.framing import Encoding, Frame, Splitter, encode, framed
from callboard.protocols.raw_stream import DISCONNECTED

from ..session import MAX_HELLO_BYTES


class SocketLink:
    """The first byte tells the encoding: the length of a `hello` starts with a zero, and no JSON does."""

    def __init__(self, stream: ByteStream) -> None:
        self.encoding: Encoding = "json"
        self._stream = stream
        self._splitter: Splitter | None = None
        self._frames: Iterator[Frame] = iter(())

    async def receive(self, max_bytes: int) -> Frame:
        if self._splitter is None:
            data = await self._stream.receive()
            self.encoding = "msgpack" if data[0] == 0 else "json"
            self._splitter = Splitter(self.encoding, max_bytes)
            self._frames = self._splitter.feed(data)
        self._splitter.max_bytes = max_bytes
        while (frame := next(self._frames, None)) is None:
            self._frames = self._splitter.feed(await self._stream.receive())
        return frame

    async def send(self, event: Event) -> None:
        await self._stream.send(framed(encode(event, self.encoding), self.encoding))

    async def refuse(self, failure: Failed, patience: float) -> None:
        """Waits for the `hello` only to answer in its encoding."""
        with suppress(*DISCONNECTED):
            with anyio.move_on_after(patience):
                await self.receive(MAX_HELLO_BYTES)
            await self.send(failure)
