"""A response of server-sent events."""

import time
from collections.abc import Iterable

import anyio
from starlette.types import Send

from .bodies import Batches, Header, send_body

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """Opens with its first write. Until then, the request can still be answered with an error status."""

    def __init__(self, send: Send, headers: Iterable[Header]) -> None:
        self._send = send
        self._headers = [*_HEADERS, *headers]
        self._writing = anyio.Lock(fast_acquire=True)
        self._last_write = time.monotonic()
        self._pings = anyio.CancelScope()
        self.opened = False
        self.broken = False

    async def write(self, batches: Batches, last: bool = False) -> None:
        """No ping comes between the batches, which may part anywhere."""
        async with self._writing:
            while not (batches.ended or self.broken):
                if (data := await batches.take()) or (last and batches.ended):
                    await self._write(data, last and batches.ended)

    async def _write(self, data: bytes, last: bool) -> None:
        try:
            if not self.opened:
                self.opened = True
                await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
            await send_body(self._send, data, last)
        except OSError:
            self.broken = True
        self._last_write = time.monotonic()

    async def ping(self, interval: float) -> None:
        """Writes a comment whenever the stream has been silent for `interval`."""
        with self._pings:
            while True:
                before = self._last_write
                await anyio.sleep(max(0, before + interval - time.monotonic()))
                if self._last_write == before:
                    await self.write(Batches(lambda: [b":\n\n"], heavy=False))

    async def stop_pings(self) -> None:
        """Never interrupts a write, which would leave the server's connection in an unknown state."""
        async with self._writing:
            self._pings.cancel()
