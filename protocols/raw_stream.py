"""A connected socket, read only when asked.

On asyncio, anyio's accepted TCP streams buffer without limit until their reader first has to wait, and its Unix
streams log an error when data arrives just as a read is cancelled.
"""

import socket
from contextlib import suppress

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream

DISCONNECTED = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


class RawStream(ByteStream):
    """Owns the socket. Close it only once no task is using it."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                if data := self.socket.recv(max_bytes):
                    return data
                raise anyio.EndOfStream
            except BlockingIOError:
                await anyio.wait_readable(self.socket)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self.socket)
            except OSError as error:
                raise anyio.BrokenResourceError from error
        await anyio.lowlevel.cancel_shielded_checkpoint()

    async def send_eof(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.socket.close()
