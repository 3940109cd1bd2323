"""A client's connection to a server, which sorts the server's events by request."""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import get_args

import anyio
import anyio.to_thread
import msgspec

from callboard.protocols.changes import Changes
from callboard.protocols.errors import CallboardError, UnavailableError, error_from, failure_from
from callboard.protocols.events import Acknowledged, Done, Event, Failed, RequestEvent, Welcome
from callboard.protocols.loop import HostLoop
from callboard.protocols.raw_stream import DISCONNECTED
from callboard.protocols.requests import Cancel, Hello, Message

from .wires import Address, Wire, hang_up

CONNECT_SECONDS = 30.0
RETRY_SECONDS = 0.5
# A server that has been silent for one interval is asked for a sign of life, and after so many it is given up.
PING_SECONDS = 5.0
MOST_SILENT_INTERVALS = 6
_MAX_UNSENT_BYTES = 1024 * 1024

_decode_event = msgspec.msgpack.Decoder(Event).decode
_EVENT_TYPES = {kind.__struct_config__.tag for kind in get_args(Event)}

Receiver = Callable[[Event], None]


class Connection:
    """Runs in a task of its own: any task may close it, and a cancelled caller never cuts a frame in two.

    Args:
        on_other: Gets the events that belong to no open request, of which the first is the `welcome`.
        on_end: Called when the connection has ended, after each open request has got a `Failed`.
        retry: Called a little after the connection is lost, unless it has been closed by then.
    """

    def __init__(
        self,
        address: Address,
        api_key: str | None,
        on_other: Receiver,
        on_end: Callable[[], None],
        retry: Callable[[], None] | None = None,
    ) -> None:
        self._address = address
        self._on_other = on_other
        self._on_end = on_end
        self._retry = retry
        self._ping_id = f"ping-{secrets.token_hex(8)}"
        self._silent_intervals = 0
        self._hello = msgspec.msgpack.encode(Hello(api_key=api_key))
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._unwanted_acknowledgements = Counter[str]()
        self._changes = Changes()
        self._scope, self._retry_scope = anyio.CancelScope(), anyio.CancelScope()
        self._last_word = "it was closed at the other end"
        self._finished = threading.Event()
        self.receivers: dict[str, Receiver] = {}
        """Who gets the events of each open request. A request that its caller has left stays until it ends."""
        self.welcome: Welcome | None = None
        self.failure: Failed | None = None
        """Why the connection has ended."""
        self.loop = HostLoop()
        self.loop.spawn(self._run)

    async def ready(self) -> None:
        """Waits for the handshake, and for room to `post`."""
        if not self.failure and not self.loop.is_current:
            # Nothing would wake the connection's task, so the caller would wait for ever.
            raise UnavailableError("the client can be called only on the event loop that started it")
        await self._changes.until(
            lambda: self.failure or (self.welcome and self._unsent_bytes < _MAX_UNSENT_BYTES)
        )
        if self.failure:
            raise error_from(self.failure)

    def post(self, message: Message) -> None:
        if not self.failure:
            payload = msgspec.msgpack.encode(message)
            self._unsent.append(payload)
            self._unsent_bytes += len(payload)
            self._changes.announce()

    def cancel_quietly(self, request_id: str) -> None:
        """In process, only a message that was sent is answered by an event, and not a call such as `cancel()`."""
        self._unwanted_acknowledgements[request_id] += 1
        self.post(Cancel(id=request_id))

    def close(self, reason: str) -> None:
        """Never waits, and works from any thread."""
        self.loop.call(partial(self._end, UnavailableError(reason)))
        self.loop.call(self._retry_scope.cancel)

    async def finished(self) -> None:
        """Waits, on any loop, until a connection that was closed has let go of its socket."""
        with anyio.CancelScope(shield=True):
            if self.loop.is_current:
                await self._changes.until(self._finished.is_set)
            elif not self.loop.is_stopped:
                await anyio.to_thread.run_sync(self._finished.wait, CONNECT_SECONDS)

    def _end(self, error: CallboardError) -> None:
        if not self.failure:
            self.failure = failure_from(error, None)
            for request_id in list(self.receivers):
                self._route(failure_from(error, request_id))
            self._unsent.clear()
            self._scope.cancel()
            self._changes.announce()
            self._on_end()

    async def _run(self) -> None:
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + CONNECT_SECONDS
                wire = await self._address.dial()
                async with wire.stream:
                    try:
                        await self._talk(wire)
                    finally:
                        if not self.loop.is_inherited:
                            hang_up(wire.stream)
            self._lose(f"there was no answer within {CONNECT_SECONDS:g} s")
        except Exception as error:
            self._lose(error)
        finally:
            self._end(UnavailableError("the client's event loop has ended"))
            self._finished.set()
            self._changes.announce()
        if self._retry and self.failure and self.failure.code != "unauthorized":
            with self._retry_scope:
                await anyio.sleep(RETRY_SECONDS)
                self._retry()

    async def _talk(self, wire: Wire) -> None:
        await wire.open()
        await wire.send(self._hello)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._write, wire)
            tasks.start_soon(self._watch_for_silence)
            while True:
                for frame in await wire.receive():
                    self._take(frame)
                self._silent_intervals = 0

    async def _watch_for_silence(self) -> None:
        """Counts intervals and not seconds, so that the time for which our own loop was blocked counts only once."""
        while self._silent_intervals <= MOST_SILENT_INTERVALS:
            if self._silent_intervals > 1 and self.welcome:
                # A server acknowledges a `cancel` also of an id that it does not know.
                self.cancel_quietly(self._ping_id)
            await anyio.sleep(PING_SECONDS)
            self._silent_intervals += 1
        raise TimeoutError(f"it has not answered for {MOST_SILENT_INTERVALS * PING_SECONDS:g} s")

    async def _write(self, wire: Wire) -> None:
        while True:
            await self._changes.until(lambda: self._unsent)
            payload = self._unsent.popleft()
            await wire.send(payload)
            self._unsent_bytes -= len(payload)
            self._changes.announce()

    def _take(self, frame: bytes) -> None:
        try:
            event = _decode_event(frame)
        except msgspec.ValidationError:
            if self.welcome and msgspec.msgpack.decode(frame).get("type") not in _EVENT_TYPES:
                return  # An event of a newer server.
            raise
        if self.welcome:
            self._route(event)
        elif isinstance(event, Welcome):
            self.welcome, self._scope.deadline = event, float("inf")
            self._changes.announce()
            self._on_other(event)
        elif isinstance(event, Failed):
            raise error_from(event)

    def _route(self, event: Event) -> None:
        if isinstance(event, Failed) and event.id is None and event.code == "unavailable":
            self._last_word = event.message
        elif isinstance(event, Acknowledged) and event.id in self._unwanted_acknowledgements:
            self._unwanted_acknowledgements[event.id] -= 1
            if not self._unwanted_acknowledgements[event.id]:
                del self._unwanted_acknowledgements[event.id]
        elif isinstance(event, RequestEvent) and event.id in self.receivers:
            receive = (
                self.receivers.pop(event.id) if isinstance(event, Done | Failed) else self.receivers[event.id]
            )
            receive(event)
        else:
            self._on_other(event)

    def _lose(self, cause: BaseException | str) -> None:
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, CallboardError):
            self._end(cause)
            return
        if isinstance(cause, OSError) and isinstance(cause.__cause__, OSError):
            cause = cause.__cause__
        what = "lost the connection to" if self.welcome else "could not connect to"
        reason = self._last_word if isinstance(cause, DISCONNECTED) else cause
        self._end(UnavailableError(f"{what} {self._address.text}: {reason}"))
