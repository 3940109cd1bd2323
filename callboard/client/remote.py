"""A client's connection to a server, and the channel that `Client.connect()` makes of one."""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import anyio
import anyio.to_thread
import msgspec

from callboard.protocols.changes import Changes
from callboard.protocols.errors import CallboardError, InvalidRequestError, UnavailableError, error_from
from callboard.protocols.events import Acknowledged, Done, Event, Failed, Welcome
from callboard.protocols.loop import HostLoop
from callboard.protocols.mailbox import MAX_UNREAD_EVENTS, Mailbox
from callboard.protocols.raw_stream import DISCONNECTED
from callboard.protocols.requests import Cancel, Hello, Message, Request, RequestId

from .wires import Address, Wire, hang_up

CONNECT_SECONDS = 30.0
RETRY_SECONDS = 0.5
# A server that has been silent for one interval is asked for a sign of life, and after so many it is given up.
PING_SECONDS = 5.0
MOST_SILENT_INTERVALS = 6
_MAX_UNSENT_BYTES = 1024 * 1024

_decode_event = msgspec.msgpack.Decoder(Event).decode


class Connection:
    """Runs in a task of its own: any task may close it, and a cancelled caller never cuts a frame in two."""

    def __init__(
        self,
        address: Address,
        api_key: str | None,
        on_event: Callable[[Event], None],
        on_end: Callable[[], None],
        retry: Callable[[], None] | None = None,
    ) -> None:
        """`retry` is called a little after the connection is lost, unless it has been closed by then."""
        self._address = address
        self._on_event = on_event
        self._on_end = on_end
        self._retry = retry
        # Any server acknowledges a `cancel`, also of an id that it does not know.
        self._ping = Cancel(id=f"ping-{secrets.token_hex(8)}")
        self._silent_intervals = 0
        self._hello = pack(Hello(api_key=api_key))
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._changes = Changes()
        self._scope, self._retry_scope = anyio.CancelScope(), anyio.CancelScope()
        self._last_word = "it was closed at the other end"
        self.loop = HostLoop()
        self.welcome: Welcome | None = None
        self.failure: Failed | None = None
        """Why the connection has ended."""
        self._finished = threading.Event()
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

    def post(self, payload: bytes) -> None:
        if not self.failure:
            self._unsent.append(payload)
            self._unsent_bytes += len(payload)
            self._changes.announce()

    def close(self, reason: str) -> None:
        """Never waits, and works from any thread."""
        self.loop.call(partial(self._end, UnavailableError(reason)))
        self.loop.call(self._retry_scope.cancel)

    async def finished(self) -> None:
        """Waits, on any loop, until a connection that was closed has let go of its socket."""
        with anyio.CancelScope(shield=True):
            if self.loop.is_current:
                await self._changes.until(self._finished.is_set)
            elif not self.loop.is_inherited:
                await anyio.to_thread.run_sync(self._finished.wait, CONNECT_SECONDS)

    def _end(self, error: CallboardError) -> None:
        if not self.failure:
            self.failure = Failed(id=None, code=error.code, message=str(error))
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
                self.post(pack(self._ping))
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
        except msgspec.ValidationError as error:
            if "`$.type`" in str(error) and self.welcome:
                return  # An event of a newer server.
            raise
        if self.welcome:
            if isinstance(event, Failed) and event.id is None and event.code == "unavailable":
                self._last_word = event.message
            elif not (isinstance(event, Acknowledged) and event.id == self._ping.id):
                self._on_event(event)
        elif isinstance(event, Welcome):
            self.welcome, self._scope.deadline = event, float("inf")
            self._changes.announce()
        elif isinstance(event, Failed):
            raise error_from(event)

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


class Unread:
    """Events that wait for their reader. Deltas merge here, so the connection never waits for a slow one."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.mailbox = Mailbox(self.changes.announce)

    async def take(self, connection: Connection) -> Event:
        await self.changes.until(lambda: self.mailbox or connection.failure)
        if not self.mailbox and connection.failure:
            raise error_from(connection.failure)
        self.changes.announce()
        return self.mailbox.take()


class RemoteChannel:
    """A `Channel` on a connection of its own."""

    def __init__(
        self, address: Address, api_key: str | None, on_close: Callable[["RemoteChannel"], None]
    ) -> None:
        self._unread = Unread()
        self._open: set[str] = set()
        self._cancelled: set[str] = set()
        # In process, `cancel()` is answered by its result, and only a `Cancel` message by an event.
        self._acknowledgements_wanted: deque[bool] = deque()
        self._on_close = on_close
        self.connection = Connection(address, api_key, self._deliver, self._ended)

    async def send(self, message: Message) -> None:
        """Waits only while very many events are unread. A refusal comes back as a `Failed` event."""
        unread = self._unread
        await unread.changes.until(lambda: len(unread.mailbox) < MAX_UNREAD_EVENTS or self.connection.failure)
        await self.connection.ready()
        request_id = message.id if isinstance(message, Request) and isinstance(message.id, str) else None
        try:
            self.connection.post(pack(message))
        except InvalidRequestError as error:
            refused = None if request_id in self._open else request_id
            unread.mailbox.put(Failed(id=refused, code=error.code, message=str(error)))
            return
        if isinstance(message, Cancel) and _is_id(message.id):
            self._acknowledgements_wanted.append(True)
        elif request_id is not None and _is_id(request_id):
            self._open.add(request_id)

    def cancel(self, request_id: str) -> bool:
        """Never waits, and may be repeated, from any thread. Says whether the last event has yet to arrive."""
        is_open = request_id in self._open
        self.connection.loop.call(partial(self._cancel, request_id))
        return is_open

    async def receive(self) -> Event:
        """Raises `UnavailableError` once the connection has closed and nothing is unread."""
        return await self._unread.take(self.connection)

    def close(self) -> None:
        """Never waits, and may be repeated, from any thread."""
        self.connection.loop.call(self._open.clear)
        self.connection.close("the channel is closed")

    async def __aenter__(self) -> Self:
        try:
            await self.connection.ready()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        await self.connection.finished()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return await self.receive()
        except UnavailableError:
            raise StopAsyncIteration from None

    def _cancel(self, request_id: str) -> None:
        if request_id in self._open and request_id not in self._cancelled:
            self._cancelled.add(request_id)
            self._acknowledgements_wanted.append(False)
            self.connection.post(pack(Cancel(id=request_id)))

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Done | Failed):
            self._open.discard(event.id)
            self._cancelled.discard(event.id)
        if not isinstance(event, Acknowledged) or self._acknowledgements_wanted.popleft():
            self._unread.mailbox.put(event)

    def _ended(self) -> None:
        assert self.connection.failure
        while self._open:
            self._unread.mailbox.put(msgspec.structs.replace(self.connection.failure, id=self._open.pop()))
        self._unread.changes.announce()
        self._on_close(self)


def pack(message: Message) -> bytes:
    """MessagePack, because JSON would turn a NaN into a null, which means a default, and not an error."""
    try:
        return msgspec.msgpack.encode(message, enc_hook=_as_builtin)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}") from None


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _is_id(value: object) -> bool:
    """The server refuses any other without naming it."""
    try:
        return bool(msgspec.convert(value, RequestId))
    except msgspec.ValidationError:
        return False
