"""A server in a process of its own, and clients that send much and read next to nothing."""

import asyncio
import json
import multiprocessing
import re
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil

from callboard import Engine
from callboard.testing import ScriptedEngine
from tests.support.serving import serving_one_service

from .raw_http import connection, send_http

BLOCK = "block"
"""The scripted model never answers this prompt, so all that comes after it waits."""
MOST_SECONDS = 600
_OUTCOME = re.compile(rb"max_held_bytes|arriving|^HTTP/1.1 \d+")


def _serve(model, pipe):
    def reply(prompt):
        time.sleep(MOST_SECONDS * (prompt == BLOCK))
        return "a"

    async def run():
        async with (
            Engine(model) if model else ScriptedEngine(reply) as engine,
            serving_one_service(engine) as (doors, _),
        ):
            await engine.complete("a", max_tokens=1, regex="a")
            pipe.send((doors.port, int(doors.tcp.rpartition(":")[2]), psutil.Process().memory_info().rss))
            await asyncio.sleep(MOST_SECONDS)

    asyncio.run(run())


class Crowd:
    def __init__(self, process, pipe, connections):
        self._process, self._connections = psutil.Process(process.pid), connections
        self.port, self.protocol_port, self._before = pipe.recv()
        self._readers = set()
        self.outcomes = Counter()

    def rise_mib(self):
        """On Linux. The peak that `getrusage` gives is inherited from the parent."""
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]
        return (1024 * int(peak_kib) - self._before) >> 20

    async def send(self, port, data):
        """Stops early if the server stops reading."""
        reader, writer = await self._connections.enter_async_context(connection(port))
        writer.write(data)
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(writer.drain(), 1)
        return reader, writer

    async def post(self, path, body):
        reader, writer = await self.send(self.port, b"")
        send_http(writer, path, body if isinstance(body, bytes) else json.dumps(body).encode())
        self.outcomes["waiting"] += 1
        self._readers.add(asyncio.create_task(self._note_outcome(reader, writer)))

    async def talk(self, requests):
        messages = [
            {"type": "hello"},
            *({"type": "complete", "id": str(n), **each} for n, each in enumerate(requests)),
        ]
        await self.send(self.protocol_port, "".join(json.dumps(each) + "\n" for each in messages).encode())

    async def fill(self, path, make_body, at_once=4, most=400):
        """Sends requests until `max_held_bytes` refuses one."""
        refused = self.outcomes["max_held_bytes"]
        for number in range(most):
            await self.post(path, make_body(number))
            if number % at_once == at_once - 1:
                await self.settle(0.1)
            if self.outcomes["max_held_bytes"] > refused:
                break

    async def settle(self, seconds=1.0):
        """Returns once the server has been idle for that long."""
        spent = None
        while spent is None or sum(self._process.cpu_times()[:2]) > spent + seconds / 10:
            spent = sum(self._process.cpu_times()[:2])
            await asyncio.sleep(seconds)

    async def _note_outcome(self, reader, writer):
        with suppress(OSError):
            head = await reader.read(1024)
            if not head.startswith(b"HTTP/1.1 200"):
                head += await reader.read(1024)
                writer.transport.abort()
            self.outcomes["waiting"] -= 1
            self.outcomes[(_OUTCOME.findall(head) or [b"closed"])[-1].decode().removeprefix("HTTP/1.1 ")] += 1


@asynccontextmanager
async def crowd_at(model):
    """Without a model, a scripted one answers."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(model, theirs))
    process.start()
    try:
        async with asyncio.timeout(MOST_SECONDS), AsyncExitStack() as connections:
            yield Crowd(process, ours, connections)
    finally:
        process.kill()
        process.join()
