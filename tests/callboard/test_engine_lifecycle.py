"""Calls at awkward moments: on the wrong loop, around start and close, and before a stream opens."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anyio
import pytest

from callboard import UnavailableError
from callboard.protocols import Complete, Delta
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, events_until_ended, gather, until

pytestmark = pytest.mark.anyio
HELLO = [{"role": "user", "content": "Hi"}]


def decode_thread_lives(engine):
    thread = engine._system.actors.slot_dispatcher.thread
    return thread is not None and thread._thread.is_alive()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_engine_whose_loop_has_ended_refuses_calls_and_closes(loop):
    engine = ScriptedEngine("hello")
    anyio.run(engine.start, backend=loop)
    with pytest.raises(UnavailableError, match="event loop has ended"):
        anyio.run(engine.complete, "a", backend=loop)
    closing = threading.Thread(target=lambda: anyio.run(engine.aclose, backend=loop), daemon=True)
    closing.start()
    closing.join(PATIENCE)
    assert not closing.is_alive() and not decode_thread_lives(engine)


async def test_another_threads_loop_cannot_call_but_can_close():
    async def elsewhere(call):
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(asyncio.run, asyncio.wait_for(call, PATIENCE))
            await until(future.done)
        return future.result()

    async with ScriptedEngine("hello", token_delay=PATIENCE) as engine, engine.stream(prompt="a") as stream:
        with pytest.raises(UnavailableError, match="event loop that started it"):
            await elsewhere(engine.complete("a"))
        await elsewhere(engine.aclose())
        with pytest.raises(UnavailableError, match="closed"):
            await stream.reply()


async def test_closing_while_loading_is_not_the_models_fault():
    engine = ScriptedEngine()

    async def close_once_loading():
        while not (engine._system._run and decode_thread_lives(engine)):
            await anyio.lowlevel.checkpoint()
        await engine.aclose()

    load, loading = engine._system._load, threading.Event()
    engine._system._load = lambda *arguments: (loading.wait(PATIENCE), load(*arguments))[1]

    async def finish_loading():
        await until(lambda: engine._system._run and engine._system._run.ended)
        loading.set()

    started, *_ = await gather(engine.start(), close_once_loading(), finish_loading())
    assert isinstance(started, UnavailableError) and not decode_thread_lives(engine)


async def test_a_start_that_fails_after_loading_frees_the_model(monkeypatch):
    def no_room(*arguments):
        raise MemoryError("no room to take the model")

    monkeypatch.setattr("callboard.actors.ingress.loading.Loading.see_success", no_room)
    engine = ScriptedEngine()
    with pytest.raises(UnavailableError, match="no room"):
        await engine.start()
    assert not decode_thread_lives(engine)


async def test_a_closed_engine_shows_no_work():
    async with ScriptedEngine("hello", token_delay=PATIENCE, slots=1) as engine:
        stream = engine.stream(prompt=["a", "b"])
        await stream.__aenter__()
        await until(lambda: engine.status().queue == 1 and engine.status().slots[0].job)
    status = engine.status()
    assert (status.phase, status.queue, status.slots[0].state) == ("idle", 0, "idle")


async def test_a_cancel_before_the_stream_opens_is_remembered():
    async with ScriptedEngine("hello", token_delay=1) as engine:
        stream = engine.stream(prompt="a")
        stream.cancel()
        async with stream:
            assert (await stream.reply()).finish_reason == "cancelled"


async def test_none_means_the_default_but_excuses_no_misspelling():
    async with ScriptedEngine("hello") as engine:
        assert (await engine.chat(HELLO, stop=None, logit_bias=None, tools=None)).text == "hello"
        assert await engine.apply_template(HELLO, tools=None) == await engine.apply_template(HELLO)
        with pytest.raises(TypeError, match="stops"):
            await engine.chat(HELLO, stops=None)


async def test_an_id_that_is_reused_early_keeps_the_two_answers_apart():
    async with ScriptedEngine(["one", "two"]) as engine, engine.connect() as channel:
        for _ in range(2):
            await channel.send(Complete(id="a", prompt="x"))
            await until(lambda: not channel._open)
        for expected in ("one", "two"):
            events = (await events_until_ended(channel, "a"))["a"]
            assert [event.text for event in events if isinstance(event, Delta)] == [expected]


def test_an_engine_closes_after_its_loop_has_been_closed():
    engine, loop = ScriptedEngine(), asyncio.new_event_loop()
    loop.run_until_complete(engine.start())
    tasks = asyncio.all_tasks(loop)
    with mock.patch.object(loop, "call_soon", side_effect=RuntimeError("Event loop is closed")):
        asyncio.run(engine.aclose())
    assert not decode_thread_lives(engine)
    loop.run_until_complete(asyncio.wait(tasks))
    loop.close()
