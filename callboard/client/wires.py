"""How a client reaches a server: an address, and frames of MessagePack over a socket or a WebSocket."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import SplitResult, urlsplit

import anyio
import msgspec
import wsproto
from anyio.abc import ByteStream, SocketAttribute
from wsproto import events

from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError
from callboard.protocols.framing import Splitter, framed
from callboard.protocols.raw_stream import RawStream

_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443, "tcp": None}
_MAX_EVENT_BYTES = 2**32
_MAX_REFUSAL_BYTES = 4096


class SocketWire:
    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self._splitter = Splitter("msgpack", _MAX_EVENT_BYTES)

    async def open(self) -> None:
        pass

    async def send(self, payload: bytes) -> None:
        await self.stream.send(framed(payload, "msgpack"))

    async def receive(self) -> list[bytes]:
        frames = self._splitter.feed(await self.stream.receive())
        return [frame for frame in frames if isinstance(frame, bytes)]


class WebSocketWire:
    def __init__(self, stream: ByteStream, url: SplitResult) -> None:
        self.stream = stream
        self._url = url
        self._protocol = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        self._writing = anyio.Lock(fast_acquire=True)
        self._parts: list[bytes] = []
        self._closed = False

    async def open(self) -> None:
        target = self._url.path.rstrip("/").removesuffix("/ws") + "/ws"
        await self._write(events.Request(host=self._url.netloc.rpartition("@")[2], target=target))
        status, body = 0, b""
        while True:
            self._protocol.receive_data(await self.stream.receive())
            for event in self._protocol.events():
                if isinstance(event, events.AcceptConnection):
                    return
                if isinstance(event, events.RejectConnection):
                    status = event.status_code
                elif isinstance(event, events.RejectData):
                    body += event.data
                    if event.body_finished or len(body) > _MAX_REFUSAL_BYTES:
                        raise _refusal(target, status, body)

    async def send(self, payload: bytes) -> None:
        await self._write(events.BytesMessage(payload))

    async def receive(self) -> list[bytes]:
        if self._closed:
            raise anyio.EndOfStream
        self._protocol.receive_data(await self.stream.receive())
        messages = []
        for event in self._protocol.events():
            if isinstance(event, events.BytesMessage):
                self._parts.append(bytes(event.data))
                if event.message_finished:
                    messages.append(b"".join(self._parts))
                    self._parts.clear()
            elif isinstance(event, events.Ping):
                await self._write(event.response())
            elif isinstance(event, events.CloseConnection):
                self._closed = True
        return messages

    async def _write(self, event: events.Event) -> None:
        async with self._writing:
            if self._closed:
                raise anyio.BrokenResourceError
            await self.stream.send(self._protocol.send(event))


Wire = SocketWire | WebSocketWire


@dataclass(frozen=True)
class Address:
    text: str
    url: SplitResult | None

    @classmethod
    def parse(cls, address: str | os.PathLike[str]) -> Self:
        if not isinstance(address, str):
            return cls(f"unix:{os.fspath(address)}", None)
        if address.startswith("unix:"):
            return cls(address, None)
        url = urlsplit(address)
        if (
            url.scheme not in _DEFAULT_PORTS
            or not url.hostname
            or not (url.port or _DEFAULT_PORTS[url.scheme])
        ):
            raise ValueError(f"an address is http://host:port, tcp://host:port or unix:path, not {address!r}")
        return cls(address, url)

    async def dial(self) -> Wire:
        if (url := self.url) is None:
            return SocketWire(_connect_unix(self.text.removeprefix("unix:").removeprefix("//")))
        host, port = url.hostname or "", url.port or _DEFAULT_PORTS[url.scheme] or 0
        if url.scheme in ("https", "wss"):
            return WebSocketWire(
                await anyio.connect_tcp(host, port, tls=True, tls_standard_compatible=False), url
            )
        stream = await anyio.connect_tcp(host, port)
        return SocketWire(stream) if url.scheme == "tcp" else WebSocketWire(stream, url)


def hang_up(stream: ByteStream) -> None:
    """Closing a socket ends its connection only if no forked child has the socket too."""
    with suppress(OSError):
        connected = (
            stream.socket if isinstance(stream, RawStream) else stream.extra(SocketAttribute.raw_socket)
        )
        connected.shutdown(socket.SHUT_RDWR)


def _connect_unix(path: str) -> RawStream:
    """Unlike TCP, this succeeds or fails at once."""
    stream = RawStream(socket.socket(socket.AF_UNIX))
    try:
        stream.socket.connect(path)
    except BaseException:
        stream.socket.close()
        raise
    return stream


def _refusal(target: str, status: int, body: bytes) -> CallboardError:
    try:
        error = msgspec.json.decode(body)["error"]
        reason, code = str(error["message"]), error.get("code")
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        reason, code = "is this a Callboard server?", None
    kind = OverloadedError if code == "overloaded" else UnavailableError
    return kind(f"{target} answered with status {status}: {reason}")
