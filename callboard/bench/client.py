"""A small HTTP client. It shares the cores with the server under test, so it does little for each chunk."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import h11
import msgspec


class BenchError(Exception):
    """Something could not be measured."""


class RefusedError(BenchError):
    """The server answered with an error."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Trace:
    """One streamed answer, filled in as it arrives. `arrivals` are the times of the chunks with text."""

    started: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    usage: _Usage | None = None
    on_text: asyncio.Event = field(default_factory=asyncio.Event)
    _unread: bytes = b""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def tokens(self) -> int:
        """A chunk may hold several tokens, so chunks are counted only if the server reports no usage."""
        return self.usage.completion_tokens if self.usage else len(self.arrivals)

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @property
    def ttft(self) -> float:
        """A very short answer may have no text at all, and then its end stands in."""
        return (self.arrivals[0] if self.arrivals else self.ended) - self.started

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in zip(self.arrivals, self.arrivals[1:], strict=False)]

    @property
    def generation_rate(self) -> float:
        """Tokens a second after the first."""
        if not any(self.gaps):
            raise BenchError("the answer came in one piece, so it has no generation rate")
        return (self.tokens - 1) / (self.ended - self.arrivals[0])

    async def next_text(self) -> None:
        """Waits for more text, or for the end."""
        if not self.ended:
            self.on_text.clear()
            await self.on_text.wait()

    def feed(self, data: bytes) -> None:
        now = perf_counter()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                self._add(_decode_chunk(line[5:]), now)

    def _add(self, chunk: _Chunk, now: float) -> None:
        if chunk.error is not None:
            raise RefusedError(f"the stream failed: {str(chunk.error)[:200]}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            self.finish_reason = choice.finish_reason or self.finish_reason
            text = choice.delta.content or choice.delta.reasoning_content if choice.delta else choice.text
            if text:
                self.arrivals.append(now)
                self.pieces.append(text)
                self.on_text.set()


class Client:
    """Opens a connection for each request, and closes it on cancellation. Callers bound the time."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise BenchError(f"{url!r} is not a valid URL: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise BenchError(f"{url!r} is not a URL such as http://127.0.0.1:8080")
        self._host = parts.hostname
        self._tls = parts.scheme == "https"
        self._base = parts.path.rstrip("/").removesuffix("/v1")
        authority = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{authority}{self._base}"
        self._headers = [("host", authority), ("content-type", "application/json")]
        if api_key:
            self._headers.append(("authorization", f"Bearer {api_key}"))

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """A POST if there is a body, else a GET."""
        parts: list[bytes] = []
        await self._request(path, body, parts.append)
        return b"".join(parts)

    async def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            return msgspec.json.decode(await self.fetch(path, body))
        except msgspec.DecodeError:
            raise RefusedError(f"{path} did not answer with JSON") from None

    async def stream(self, path: str, body: dict[str, Any], trace: Trace) -> Trace:
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        trace.started = perf_counter()
        await self._request(path, body, trace.feed)
        trace.ended = perf_counter()
        trace.on_text.set()
        if trace.finish_reason is None:
            raise RefusedError(f"{path} ended its stream without a finish reason")
        return trace

    async def _request(self, path: str, body: dict[str, Any] | None, sink: Callable[[bytes], None]) -> None:
        loop, exchange = asyncio.get_running_loop(), _Exchange(sink)
        try:
            transport, _ = await loop.create_connection(
                lambda: exchange, self._host, self._port, ssl=self._tls
            )
            try:
                transport.write(self._encode(exchange.connection, path, body))
                await exchange.finish()
            finally:
                transport.abort()
        except (OSError, h11.ProtocolError, msgspec.DecodeError) as error:
            raise BenchError(f"{self.url}{path}: {error}") from None
        if exchange.status != 200:
            text = exchange.error_body.decode(errors="replace")
            raise RefusedError(f"{path} answered {exchange.status}: {text}")

    def _encode(self, connection: h11.Connection, path: str, body: dict[str, Any] | None) -> bytes:
        content = b"" if body is None else msgspec.json.encode(body)
        head = h11.Request(
            method="GET" if body is None else "POST",
            target=self._base + path,
            headers=[*self._headers, ("content-length", str(len(content)))],
        )
        events = (head, h11.Data(content), h11.EndOfMessage())
        return b"".join(connection.send(event) or b"" for event in events)


class _Exchange(asyncio.BufferedProtocol):
    """Gives a good answer's body to `sink`. A `StreamReader` would double the loop's iterations."""

    def __init__(self, sink: Callable[[bytes], None]) -> None:
        self.connection = h11.Connection(h11.CLIENT)
        self.status = 0
        self.error_body = b""
        self._sink = sink
        self._buffer = bytearray(65536)
        self._ended = asyncio.Event()
        self._failure: Exception | None = None

    async def finish(self) -> None:
        await self._ended.wait()
        if self._failure:
            raise self._failure

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)

    def buffer_updated(self, nbytes: int) -> None:
        self._receive(bytes(self._buffer[:nbytes]))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and not exc:
            self._receive(b"")
        self._end(exc or ConnectionError("the server closed the connection early"))

    def _receive(self, data: bytes) -> None:
        try:
            self.connection.receive_data(data)
            while not self._ended.is_set() and (event := self.connection.next_event()) is not h11.NEED_DATA:
                self._handle(event)
        except Exception as error:
            self._end(error)

    def _handle(self, event: object) -> None:
        if isinstance(event, h11.Data) and self.status == 200:
            self._sink(event.data)
        elif isinstance(event, h11.Data):
            self.error_body = (self.error_body + event.data)[:200]
        elif isinstance(event, h11.Response):
            self.status = event.status_code
        elif isinstance(event, h11.EndOfMessage):
            self._end(None)

    def _end(self, failure: Exception | None) -> None:
        if not self._ended.is_set():
            self._failure = failure
            self._ended.set()
