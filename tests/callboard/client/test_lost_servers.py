"""A client whose server freezes or comes back, and one whose process has forked."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest

from callboard import Client, RequestTimeoutError, UnavailableError
from callboard.actors.ingress.serving.listening import listen_on_tcp
from callboard.actors.ingress.serving.models import Service
from callboard.cli.server import Server
from callboard.client import connection as remote
from callboard.protocols import Acknowledged, Cancel
from callboard.testing import ScriptedEngine
from tests.support.peers import is_idle
from tests.support.probes import PATIENCE, until
from tests.support.serving import serve_command, serving

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server(tiny):
    with serve_command("--protocol-port", 0, model=tiny()) as command:
        yield command


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def has_status(client):
    try:
        return bool(client.status())
    except UnavailableError:
        return False


@pytest.mark.parametrize("door", ["url", "tcp"])
async def test_a_timeout_holds_against_a_frozen_server(server, door):
    async with Client(getattr(server, door)) as client:
        async with client.stream(prompt="a", ignore_eos=True, timeout=PATIENCE) as stream:
            first = await anext(stream)
            with frozen(server):
                stream._deadline = 0
                with pytest.raises(RequestTimeoutError) as expired:
                    await stream.reply()
                with pytest.raises(RequestTimeoutError):
                    await client.complete("a", timeout=0.01)
        partial = expired.value.partial
        assert partial.text.startswith(first.text) and partial.finish_reason == "timeout"
        assert (await client.complete("a", max_tokens=1)).choices
        await until(lambda: is_idle(client))


async def test_a_frozen_server_is_noticed_without_a_timeout(server, monkeypatch):
    monkeypatch.setattr(remote, "PING_SECONDS", 0.01)
    monkeypatch.setattr(remote, "MOST_SILENT_INTERVALS", 10_000)
    async with Client(server.url) as client:
        with frozen(server), pytest.raises(UnavailableError, match="has not answered"):
            monkeypatch.setattr(remote, "MOST_SILENT_INTERVALS", 3)
            await client.complete("a")
        monkeypatch.undo()
        await until(lambda: has_status(client))


async def test_a_quiet_server_answers_pings_that_no_caller_sees(monkeypatch):
    monkeypatch.setattr(remote, "PING_SECONDS", 0.005)
    monkeypatch.setattr(remote, "MOST_SILENT_INTERVALS", 10_000)
    async with ScriptedEngine() as engine, serving(engine) as doors, Client(doors.url) as client:
        async with client.connect() as channel:
            connection = channel.connection
            for _ in range(3):
                await until(lambda: connection._silent_intervals)
                await until(lambda: not connection._silent_intervals)
            await channel.send(Cancel(id="a"))
            assert await channel.receive() == Acknowledged(id="a", found=False)
        with pytest.raises(TypeError, match="each process"):
            pickle.dumps(client)


async def test_status_recovers_by_itself_when_the_server_is_back():
    listener = listen_on_tcp("127.0.0.1", 0)
    port = listener.getsockname()[1]
    client = Client(f"tcp://127.0.0.1:{port}")
    async with ScriptedEngine() as engine:
        server = Server(Service([engine._system]), app=None)
        async with server.listening(None, [listener]):
            await client.start()
        lost = client._shared
        await until(lambda: client._shared is not lost and client._shared.connection.failure)
        async with server.listening(None, [listen_on_tcp("127.0.0.1", port)]):
            await until(lambda: has_status(client))
            await client.aclose()


CLOSES_AFTER_A_FORK = """
import os, sys, warnings
from callboard import SyncClient

warnings.simplefilter("ignore", DeprecationWarning)
with SyncClient(sys.argv[1]) as client:
    stream = client.stream(prompt="a").__enter__()
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
print("closed", flush=True)
os.wait()
"""


@pytest.mark.parametrize("door", ["url", "tcp", "unix"])
async def test_closing_ends_the_requests_although_a_forked_child_has_the_socket(door):
    async with ScriptedEngine("x", token_delay=10 * PATIENCE) as engine, serving(engine) as doors:
        command = [sys.executable, "-c", CLOSES_AFTER_A_FORK, getattr(doors, door)]
        async with await anyio.open_process(command, stderr=subprocess.STDOUT) as process:
            assert (await process.stdout.receive()).startswith(b"closed")
            await until(lambda: is_idle(engine) and not engine._system.actors.ingress.admission.requests)


def test_it_closes_from_another_loop_while_its_own_stands_still(server):
    with asyncio.Runner() as own:
        own.run((client := Client(server.url)).start())
        connection = client._shared.connection
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, client.aclose()).result(remote.CONNECT_SECONDS / 2)
        own.run(connection.finished())
    assert connection.failure.message == "the client is closed"
