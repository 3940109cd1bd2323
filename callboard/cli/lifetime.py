"""A server's life: load, serve until a signal, drain, and close."""

import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import anyio

from callboard.actors.ingress.server import Server
from callboard.local import Engine
from callboard.protocols.errors import CallboardError

from .logs import log

# For the last events to reach clients that are reading.
_FLUSH_SECONDS = 2.0


class Lifetime:
    def __init__(self, engine: Engine, server: Server, drain_seconds: float, socket_path: str | None) -> None:
        self._engine = engine
        self._server = server
        self._drain_seconds = drain_seconds
        self._socket_path = socket_path
        self._until_signal = anyio.CancelScope()

    async def run(self, on_ready: Callable[[], None]) -> None:
        failure: CallboardError | None = None
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._obey, signals)
                try:
                    await self._serve(on_ready)
                except CallboardError as error:
                    failure = error
                finally:
                    await self._engine.aclose()
                with anyio.move_on_after(_FLUSH_SECONDS):
                    await self._server.finish_responses()
                tasks.cancel_scope.cancel()
        if failure:
            raise failure

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        started = False
        with self._until_signal:
            await self._engine.start()
            started = True
            on_ready()
            await anyio.sleep_forever()
        if started:
            # Still listening, so that /health tells a router to send work elsewhere.
            with anyio.move_on_after(self._drain_seconds) as deadline:
                await self._engine._system.drain()
            if deadline.cancelled_caught:
                log.warning("ending the requests that outlasted the drain")

    async def _obey(self, signals: AsyncIterator[signal.Signals]) -> None:
        first = await anext(signals)
        log.info("shutting down; signal again to abort", signal=first.name, drain_seconds=self._drain_seconds)
        self._until_signal.cancel()
        second = await anext(signals)
        log.warning("aborted", signal=second.name)
        if self._socket_path:
            with suppress(OSError):
                os.unlink(self._socket_path)
        # Unwinding would wait for the decode thread, which may be the very thing that is stuck.
        os._exit(128 + second)
