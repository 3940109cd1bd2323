"""One remote frontend's conversation with the engine, whatever carries its frames."""

import hashlib
import hmac
from typing import Protocol

import anyio
from msgspec.structs import replace

from callboard.protocols.errors import UnavailableError, failure_from
from callboard.protocols.events import Done, Event, Failed
from callboard.protocols.framing import Encoding, Frame, Oversized, decode_message
from callboard.protocols.limits import Limits
from callboard.protocols.raw_stream import DISCONNECTED
from callboard.protocols.requests import Cancel, Hello, Message, Request

from .channel import Channel
from .service import Service

MAX_HELLO_BYTES = 16 * 1024
# What one connection's open requests may weigh together, in bodies of the largest size.
_OPEN_BODIES = 4


class Link(Protocol):
    """A transport. Both calls raise one of `DISCONNECTED` once the peer has gone."""

    encoding: Encoding

    async def receive(self, max_bytes: int) -> Frame: ...

    async def send(self, event: Event) -> None: ...


def key_matches(given: bytes, api_key: str) -> bool:
    """Compares digests, so that the time taken does not even tell the key's length."""
    return hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(api_key.encode()).digest())


async def converse(service: Service, link: Link, api_key: str | None) -> None:
    """Returns when either side has closed. The frontend's open requests are then cancelled."""
    limits = service.settings.limits
    try:
        hello = await _expect_hello(link, limits, api_key)
        if isinstance(hello, Failed):
            await link.send(hello)
            return
        try:
            async with service.connect() as channel:
                await channel.send(hello)
                await link.send(greeting := await channel.receive())
                if not isinstance(greeting, Failed):
                    await _Session(channel, link, limits).run()
        except UnavailableError as error:
            await link.send(failure_from(error, None))
    except DISCONNECTED:
        pass


async def _expect_hello(link: Link, limits: Limits, api_key: str | None) -> Hello | Failed:
    """One chance only: that is what keeps out an HTTP request, whose body a web page could choose."""
    try:
        with anyio.fail_after(limits.max_send_seconds):
            frame = await link.receive(MAX_HELLO_BYTES)
    except TimeoutError:
        return Failed(
            id=None, code="timeout", message=f"no `hello` came within {limits.max_send_seconds:g} s"
        )
    hello = decode_message(frame, link.encoding, replace(limits, max_body_bytes=MAX_HELLO_BYTES))
    if not isinstance(hello, Hello):
        cause = f": {hello.message}" if isinstance(hello, Failed) else ""
        return Failed(id=None, code="invalid_request", message=f"the first message must be `hello`{cause}")
    if api_key is not None and not key_matches((hello.api_key or "").encode(), api_key):
        return Failed(id=None, code="unauthorized", message="`hello` needs this server's `api_key`")
    return hello


class _Session:
    def __init__(self, channel: Channel, link: Link, limits: Limits) -> None:
        self._channel = channel
        self._link = link
        self._limits = limits
        self._writing = anyio.Lock(fast_acquire=True)
        # Open as the frontend sees it: until the last event has been written, not just produced.
        self._open: dict[str, int] = {}
        self._open_bytes = 0

    async def run(self) -> None:
        """Raises `UnavailableError` once the engine has closed and every event is written."""
        ended: Exception | None = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read, tasks.cancel_scope)
            try:
                await self._write()
            except (UnavailableError, *DISCONNECTED) as error:
                ended = error
            tasks.cancel_scope.cancel()
        if ended:
            raise ended

    async def _write(self) -> None:
        while True:
            event = await self._channel.receive()
            async with self._writing:
                if isinstance(event, Done | Failed) and event.id is not None:
                    self._open_bytes -= self._open.pop(event.id, 0)
                await self._link.send(event)

    async def _read(self, session: anyio.CancelScope) -> None:
        try:
            while True:
                await self._take(await self._link.receive(self._limits.max_body_bytes))
        except UnavailableError:
            pass  # The writer still has the last events to deliver.
        except DISCONNECTED:
            session.cancel()

    async def _take(self, frame: Frame) -> None:
        message = decode_message(frame, self._link.encoding, self._limits)
        if not isinstance(message, Cancel):
            # Waiting for the writer is what stops a frontend that sends and never reads.
            async with self._writing:
                message = self._admit(message, 0 if isinstance(frame, Oversized) else len(frame))
                if isinstance(message, Failed):
                    await self._link.send(message)
                    return
        await self._channel.send(message)

    def _admit(self, message: Message | Failed, size: int) -> Message | Failed:
        if isinstance(message, Failed):
            # With that id, the refusal would read as the end of the open request.
            return replace(message, id=None) if message.id in self._open else message
        if not isinstance(message, Request):
            return message
        if message.id in self._open:
            reason = f"the id {message.id!r} belongs to a request that is still open"
            return Failed(id=None, code="invalid_request", message=reason)
        if self._open_bytes + size > (most := _OPEN_BODIES * self._limits.max_body_bytes):
            reason = f"the open requests of one connection may hold at most {most} bytes together"
            return Failed(id=message.id, code="overloaded", message=reason)
        self._open[message.id] = size
        self._open_bytes += size
        return message
