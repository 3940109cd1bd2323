"""A server's life: load, serve until a signal, drain, and close."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio

from callboard.actors.ingress.serving.models import Service
from callboard.cli.server import Server
from callboard.protocols.loop import HostLoop

from .logs import log

# For the last events to reach clients that are reading.
_FLUSH_SECONDS = 2.0
# Windows sends the last for Ctrl-Break.
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGBREAK")]


class Lifetime:
    def __init__(
        self, service: Service, server: Server, drain_seconds: float, socket_path: str | None
    ) -> None:
        self._service = service
        self._server = server
        self._drain_seconds = drain_seconds
        self._socket_path = socket_path
        self._until_signal = anyio.CancelScope()

    async def run(self, on_ready: Callable[[], None]) -> None:
        with _taking_signals(self._on_signal):
            try:
                await self._serve(on_ready)
            finally:
                # This is also what writes the last prompts to the disk cache.
                await self._service.aclose()
                with anyio.move_on_after(_FLUSH_SECONDS):
                    await self._server.finish_responses()

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        started = False
        with self._until_signal:
            await self._service.start()
            started = True
            on_ready()
            await anyio.sleep_forever()
        if started:
            # Still listening, so that /health tells a router to send work elsewhere.
            with anyio.move_on_after(self._drain_seconds) as deadline:
                await self._service.drain()
            if deadline.cancelled_caught:
                log.warning("ending the requests that outlasted the drain")

    def _on_signal(self, received: signal.Signals) -> None:
        if not self._until_signal.cancel_called:
            log.info(
                "shutting down; signal again to abort",
                signal=received.name,
                drain_seconds=self._drain_seconds,
            )
            self._until_signal.cancel()
            return
        log.warning("aborted", signal=received.name)
        if self._socket_path:
            with suppress(OSError):
                os.unlink(self._socket_path)
        # Unwinding would wait for the decode thread, which may be the very thing that is stuck.
        os._exit(128 + received)


@contextmanager
def _taking_signals(on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    """The loop's own way to take signals does not exist on Windows."""
    loop = HostLoop()

    def handle(number: int, frame: object) -> None:
        loop.call_from_thread(partial(on_signal, signal.Signals(number)))

    before = {each: signal.signal(each, handle) for each in _SIGNALS}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
