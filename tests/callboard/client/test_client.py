import math
import subprocess
import sys

import anyio
import pytest

from callboard import (
    CallboardError,
    Client,
    ContextOverflowError,
    Engine,
    InvalidRequestError,
    Limits,
    OverloadedError,
    RequestTimeoutError,
    UnavailableError,
)
from callboard.actors.ingress.serving.listening import listen_on_tcp
from callboard.actors.ingress.serving.models import Service
from callboard.cli.server import Server
from callboard.protocols import Accepted, Acknowledged, Cancel, Complete, Done, Failed, Finished
from callboard.testing import ScriptedEngine
from tests.conftest import EMBEDDING_MODEL
from tests.support.peers import eventually, is_idle
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
every_door = pytest.mark.parametrize("door", ["url", "tcp", "unix"])


@pytest.fixture
async def client(engine):
    async with serving(engine) as doors, Client(doors.url) as client:
        yield client
    await eventually(lambda: is_idle(engine))


@every_door
async def test_it_answers_as_the_engine_does(engine, door):
    question = [{"role": "user", "content": "Name a colour."}]
    options = {"max_tokens": 4, "temperature": 0, "cache_prompt": False, "logit_bias": {5: 1.0}}
    expected = await engine.chat(question, **options)
    async with serving(engine, api_key="k") as doors, Client(getattr(doors, door), api_key="k") as client:
        assert client.model == engine.model
        async with client.stream(messages=question, **options) as stream:
            assert "".join([delta.text async for delta in stream]) == expected.text
        assert await client.detokenize(await client.tokenize("héllo")) == "héllo"
        assert await client.apply_template(question) == await engine.apply_template(question)


async def test_it_raises_what_the_engine_raises(client):
    with pytest.raises(ContextOverflowError):
        await client.complete("word " * 5000)
    for options in ({"temperature": math.nan}, {"seed": 2**70}, {"stop": [object()]}):
        with pytest.raises(InvalidRequestError):
            await client.complete("Hi", **options)
    with pytest.raises(TypeError):
        await client.complete("Hi", temprature=1)
    with pytest.raises(RequestTimeoutError) as expired:
        await client.complete("Hi", ignore_eos=True, timeout=0.1)
    assert expired.value.partial.finish_reason == "timeout"


async def test_status_is_pushed_and_an_unread_stream_holds_nobody_up(client):
    async with client.stream(prompt="Once upon", ignore_eos=True) as unread:
        await eventually(lambda: not is_idle(client))
        assert (await client.complete("Hi", max_tokens=3, ignore_eos=True)).usage.completion_tokens == 3
        unread.cancel()
        assert (await unread.reply()).finish_reason == "cancelled"
    await eventually(lambda: is_idle(client))


async def test_cancelling_the_task_cancels_the_request(engine, client, caplog):
    caplog.set_level("INFO", "callboard")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: client.complete("Hi", ignore_eos=True))
        await eventually(lambda: not is_idle(engine))
        tasks.cancel_scope.cancel()
    await eventually(lambda: any(getattr(record, "outcome", "") == "cancelled" for record in caplog.records))


@pytest.mark.parametrize("remote", [False, True])
async def test_a_channel_behaves_as_the_engines(engine, client, remote):
    async def until_done():
        events = []
        async for event in channel:
            events += [event] if isinstance(event, Accepted | Acknowledged | Finished | Done | Failed) else []
            if isinstance(event, Done | Failed):
                return [type(each) for each in events]

    async with (client if remote else engine).connect() as channel:
        await channel.send(Complete(id="a", prompt="Hi", ignore_eos=True))
        assert channel.cancel("a") and not channel.cancel("b")
        assert await until_done() == [Accepted, Finished, Done]
        await channel.send(Cancel(id="a"))
        assert await channel.receive() == Acknowledged(id="a", found=False)
        await channel.send(Complete(id="a", prompt=object()))
        assert await until_done() == [Failed]
    with pytest.raises(UnavailableError):
        await channel.receive()


@pytest.mark.slow
async def test_embeddings_are_exact():
    texts = [f"text {number}" for number in range(48)]
    async with (
        Engine(EMBEDDING_MODEL, threads=1) as engine,
        serving(engine) as doors,
        Client(doors.url) as client,
    ):
        assert await client.embed(texts[0]) == await engine.embed(texts[0])
        assert [len(vector) for vector in await client.embed(texts)] == [384] * 48


@every_door
async def test_large_messages_pass_and_an_oversized_one_fails_alone(door):
    engine = ScriptedEngine(limits=Limits(max_body_bytes=300_000))
    async with engine, serving(engine) as doors, Client(getattr(doors, door)) as client:
        with pytest.raises(InvalidRequestError, match="300000 bytes"):
            await client.complete("x" * 2_000_000)
        assert len(await client.tokenize("x" * 200_000)) == 200_000


async def test_a_lost_connection_fails_open_calls_and_the_next_call_reconnects():
    listener = listen_on_tcp("127.0.0.1", 0)
    port = listener.getsockname()[1]
    client = Client(f"tcp://127.0.0.1:{port}")
    async with ScriptedEngine("x", token_delay=600) as engine:
        server = Server(Service([engine._system]), app=None)
        async with server.listening(None, [listener]):
            await client.start()
            stream = await client.stream(prompt="Hi").__aenter__()
        with pytest.raises(UnavailableError, match="lost the connection"):
            await stream.reply()
        with pytest.raises(UnavailableError):
            client.status()
        async with server.listening(None, [listen_on_tcp("127.0.0.1", port)]):
            assert len(await client.tokenize("Hi")) == 2
            await client.aclose()


async def test_it_starts_and_closes_in_different_tasks():
    async with ScriptedEngine("x", token_delay=600) as engine, serving(engine) as doors:
        client = Client(doors.unix)
        with pytest.raises(UnavailableError, match="not started"):
            await client.tokenize("Hi")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.__aenter__)
        async with client.stream(prompt="Hi") as stream, client.connect(), anyio.create_task_group() as tasks:
            tasks.start_soon(client.__aexit__)
            with pytest.raises(UnavailableError, match="closed"):
                await stream.reply()
        await eventually(lambda: is_idle(engine) and not doors.server.connections)


@every_door
@pytest.mark.parametrize("anyio_backend", ["asyncio"], scope="module")  # Where the limit covers HTTP.
async def test_refusals_at_the_door_are_typed(door):
    engine = ScriptedEngine(limits=Limits(max_connections=1))
    async with serving(engine, api_key="k") as doors:
        address = getattr(doors, door)
        for key, code in (("k", "unavailable"), ("wrong", "unauthorized")):
            with pytest.raises(CallboardError) as refused:
                await Client(address, api_key=key).start()
            assert refused.value.code == code
            await eventually(lambda: not doors.server.connections)
        async with engine, Client(address, api_key="k"):
            with pytest.raises(OverloadedError, match="1 connections"):
                await Client(address, api_key="k").start()


async def test_a_wrong_address_is_explained(engine, tmp_path):
    with pytest.raises(ValueError, match="tcp://host:port"):
        Client("localhost:8080")
    with pytest.raises(UnavailableError, match=r"could not connect to unix:.*nothing"):
        await Client(tmp_path / "nothing").start()
    async with serving(engine) as doors:
        for address in (
            f"{doors.url}/elsewhere",
            doors.tcp.replace("tcp", "http"),
            doors.url.replace("http", "tcp"),
        ):
            with pytest.raises(UnavailableError):
                await Client(address).start()


async def test_it_never_imports_llama_cpp_and_prints_nothing(engine):
    program = """if True:
        import asyncio, sys
        from callboard import Client

        async def main():
            async with Client(sys.argv[1]) as client:
                assert (await client.complete("Hi", max_tokens=1)).choices
        asyncio.run(main())
        assert "llama_cpp" not in sys.modules
    """
    async with serving(engine) as doors:
        command = [sys.executable, "-W", "error", "-c", program, doors.url]
        done = await anyio.run_process(command, check=False, stderr=subprocess.STDOUT)
    assert (done.returncode, done.stdout) == (0, b"")
