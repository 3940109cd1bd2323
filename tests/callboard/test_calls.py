"""The smaller calls and options, in process and through a client."""

import gc
import threading
from contextlib import asynccontextmanager
from importlib.metadata import version

import anyio
import pytest

import callboard
from callboard import Client, ContextOverflowError, Engine, InvalidRequestError, UnavailableError
from callboard.protocols import Complete, Done
from callboard.testing import ScriptedEngine
from tests.support.probes import events_until_ended, until
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["engine", "client"])
def calling(request):
    @asynccontextmanager
    async def start(*arguments, **options):
        async with ScriptedEngine(*arguments, **options) as engine:
            if request.param == "engine":
                yield engine
            else:
                async with serving(engine) as doors, Client(doors.unix) as client:
                    yield client

    return start


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_the_version_is_the_packages():
    assert callboard.__version__ == version("callboard")


async def test_classify_gives_probabilities_with_the_likeliest_first(calling):
    async with calling("spam") as engine:
        probabilities = await engine.classify(ASK, ("not spam", "spam"))
        assert list(probabilities) == ["spam", "not spam"]
        assert list(probabilities.values()) == pytest.approx([1, 0], abs=1e-3)
        for labels in ([], "spam", ["a", "a"], [1]):
            with pytest.raises(InvalidRequestError, match="label"):
                await engine.classify(ASK, labels)


async def test_a_long_conversation_is_counted_refused_or_shortened(calling):
    messages = [{"role": role, "content": "x" * 40} for role in ["user", "assistant"] * 6] + ASK
    async with calling("Yes", ctx_size=512) as engine:
        with pytest.raises(ContextOverflowError) as overflow:
            await engine.chat(messages)
        assert (overflow.value.prompt_tokens, overflow.value.max_length) == (
            await engine.count_tokens(messages),
            512,
        )
        reply = await engine.chat(messages, truncate=True)
        assert (
            reply.usage.prompt_tokens == await engine.count_tokens(messages[reply.dropped_messages :]) < 512
        )


async def test_a_request_id_can_be_used_again_at_once(calling):
    async with calling(lambda prompt: prompt, token_delay=0.001) as engine:
        async with engine.stream(prompt="a" * 1000, request_id="trace"):
            assert (await engine.complete("b", request_id="trace")).text == "b"
        reply = await engine.complete("c", request_id="trace")
        assert (reply.text, reply.id) == ("c", "trace")
        for bad in ("", 7, "x" * 200):
            with pytest.raises(InvalidRequestError, match="request_id"):
                await engine.complete("a", request_id=bad)


async def test_callbacks_work_in_process_and_a_client_says_why_not():
    async with ScriptedEngine("one two") as engine, serving(engine) as doors, Client(doors.unix) as client:
        seen = []
        options = {
            "stop_when": lambda text: " " in text,
            "logits_processor": lambda *both: seen.append(1) or both[1],
        }
        assert ((await engine.chat(ASK, **options)).text, bool(seen)) == ("one ", True)
        with pytest.raises(InvalidRequestError, match="needs an `Engine`"):
            await client.chat(ASK, **options)


async def test_another_thread_cancels_and_closes(calling):
    async with calling("x", token_delay=3600) as engine:
        async with engine.stream(prompt="a") as stream:
            on_another_thread(stream.cancel)
            assert (await stream.reply()).finish_reason == "cancelled"
        async with engine.stream(prompt="a") as stream:
            on_another_thread(stream.close)
            with pytest.raises(UnavailableError, match="left"):
                await stream.reply()
        async with engine.connect() as channel:
            await channel.send(Complete(id="a", prompt="a"))
            on_another_thread(lambda: channel.cancel("a"))
            assert isinstance((await events_until_ended(channel, "a"))["a"][-1], Done)
            await channel.send(Complete(id="b", prompt="a"))
            await until(lambda: engine.status().phase == "decoding")
            on_another_thread(channel.close)
            await until(lambda: engine.status().phase == "idle")
        async with engine.stream(prompt="a") as stream:
            await anyio.to_thread.run_sync(anyio.run, engine.aclose)
            with pytest.raises(UnavailableError, match="closed"):
                await stream.reply()


async def test_a_dropped_stream_is_cancelled(calling):
    async with calling("x", token_delay=3600) as engine:
        stream = await engine.stream(prompt="a").__aenter__()
        await until(lambda: engine.status().phase == "decoding")
        del stream
        await until(lambda: engine.status().phase == "idle")


async def test_a_dropped_engine_is_freed_once_its_channels_are_gone():
    engine = ScriptedEngine("x")
    await engine.start()
    freed, channel = engine._system.actors.slot_dispatcher.thread.freed, engine.connect()
    del engine
    async with channel:
        await channel.send(Complete(id="a", prompt="a"))
        assert isinstance((await events_until_ended(channel, "a"))["a"][-1], Done)
    with pytest.warns(ResourceWarning, match="unclosed engine"):
        del channel
        gc.collect()
    await until(freed.is_set)


async def test_a_client_knows_several_models_and_their_status():
    writer, embedder = ScriptedEngine("x", token_delay=3600, slots=2), ScriptedEngine(task="embed", slots=3)
    async with writer, embedder, serving([writer, embedder]) as doors, Client(doors.unix) as client:
        first, second = (model.name for model in client.models)
        assert (client.model.name, len(await client.embed("a"))) == (first, 256)
        async with client.stream(prompt="a", model=first):
            await until(lambda: client.status().phase == "decoding")
            assert (client.status(second).model, len(client.status(second).slots)) == (second, 3)
        with pytest.raises(InvalidRequestError, match="cannot generate"):
            await client.complete("a", model=second)
        with pytest.raises(InvalidRequestError, match="no model 'other'"):
            client.status("other")


async def test_a_dropped_client_disconnects():
    async with ScriptedEngine() as engine, serving(engine) as doors:
        client = Client(doors.unix)
        await client.start()
        with pytest.warns(ResourceWarning, match="unclosed client"):
            del client
        await until(lambda: not doors.server.connections)


async def test_progress_is_shown_only_if_asked_for(tiny, capsys):
    for progress in (False, True):
        async with Engine(tiny(), threads=1, progress=progress):
            assert ("loading" in capsys.readouterr().err.lower()) == progress
