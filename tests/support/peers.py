"""Frontends written from docs/protocol.md alone, with none of the package's own framing."""

import json
from contextlib import asynccontextmanager
from functools import partial

import anyio
import httpx
import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

TRANSPORTS = ["tcp-json", "tcp-msgpack", "unix-json", "unix-msgpack", "ws-json", "ws-msgpack"]
# Only so that a broken test fails and does not hang.
PATIENCE = 60


class Peer:
    """`receive` gives None once the server has closed."""

    def __init__(self, encoding):
        self.encoding = encoding

    async def send(self, **message):
        await self.send_frame(
            json.dumps(message).encode() if self.encoding == "json" else msgspec.msgpack.encode(message)
        )

    async def receive(self):
        frame = await self.receive_frame()
        return frame and (json.loads(frame) if self.encoding == "json" else msgspec.msgpack.decode(frame))

    async def until(self, *types):
        events = [await self.receive()]
        while events[-1]["type"] not in types:
            events.append(await self.receive())
        return events


class SocketPeer(Peer):
    def __init__(self, encoding, stream):
        super().__init__(encoding)
        self.stream, self.reader = stream, BufferedByteReceiveStream(stream)

    async def send_frame(self, frame):
        await self.stream.send(frame + b"\n" if self.encoding == "json" else len(frame).to_bytes(4) + frame)

    async def receive_frame(self):
        try:
            with anyio.fail_after(PATIENCE):
                if self.encoding == "json":
                    return await self.reader.receive_until(b"\n", 2**30)
                return await self.reader.receive_exactly(int.from_bytes(await self.reader.receive_exactly(4)))
        except anyio.IncompleteRead:
            return None


class WebSocketPeer(Peer):
    """The library runs in threads, which makes it work beside both loops."""

    def __init__(self, encoding, socket):
        super().__init__(encoding)
        self.socket = socket

    async def send_frame(self, frame):
        await anyio.to_thread.run_sync(partial(self.socket.send, frame, text=self.encoding == "json"))

    async def receive_frame(self):
        try:
            frame = await anyio.to_thread.run_sync(self.socket.recv, PATIENCE)
        except ConnectionClosed:
            return None
        assert isinstance(frame, str) == (self.encoding == "json")
        return frame


@asynccontextmanager
async def peer(doors, transport="tcp-json", *, hello=True, **ws_options):
    door, encoding = transport.split("-")
    if door == "ws":
        opening = partial(connect, doors.ws, proxy=None, max_size=None, **ws_options)
        socket = await anyio.to_thread.run_sync(lambda: opening().__enter__())
        frontend, close = WebSocketPeer(encoding, socket), partial(anyio.to_thread.run_sync, socket.close)
    else:
        stream = await (
            anyio.connect_unix(doors.unix.removeprefix("unix:")) if door == "unix" else dial(doors.tcp)
        )
        frontend, close = SocketPeer(encoding, stream), stream.aclose
    try:
        if hello:
            await frontend.send(type="hello", version=1)
            assert (await frontend.receive())["type"] == "welcome"
        yield frontend
    finally:
        with anyio.CancelScope(shield=True):
            await close()


async def dial(address):
    return await anyio.connect_tcp("127.0.0.1", int(address.rpartition(":")[2]))


async def read_to_end(stream):
    with anyio.fail_after(PATIENCE):
        return b"".join([chunk async for chunk in stream])


async def eventually(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)


def is_idle(engine):
    status = engine.status()
    return not status.queue and all(slot.state == "idle" for slot in status.slots)


def http_client(doors):
    return httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False, timeout=PATIENCE)
