"""The engine as a guest: restarts, other threads, forks and idleness."""

import gc
import subprocess
import sys

import anyio
import pytest
from prometheus_client import generate_latest

from callboard.protocols import Complete, Subscribe
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, assert_at_rest, until


def test_an_engine_starts_again_on_any_loop_and_keeps_its_counters():
    engine = ScriptedEngine("hello")

    async def twice():
        for _ in range(2):
            async with engine:
                assert (await engine.complete("a")).text == "hello"
                with pytest.raises(RuntimeError, match="already started"):
                    await engine.start()

    anyio.run(engine.start)
    for loop in ("asyncio", "trio", "asyncio"):
        anyio.run(twice, backend=loop)
    assert b'callboard_requests_total{outcome="done"} 6.0' in generate_latest(engine._system.metrics.registry)


@pytest.mark.anyio
async def test_a_stream_is_cancelled_from_another_thread():
    async with ScriptedEngine("hello", token_delay=PATIENCE) as engine, engine.stream(prompt="a") as stream:
        await anyio.to_thread.run_sync(stream.cancel)
        assert (await stream.reply()).finish_reason == "cancelled"


@pytest.mark.anyio
async def test_a_channel_is_closed_from_another_thread():
    async with ScriptedEngine("hello", token_delay=PATIENCE) as engine:
        channel = engine.connect()
        await channel.send(Complete(id="a", prompt="a"))
        await until(lambda: engine.status().slots[0].job)
        await anyio.to_thread.run_sync(channel.close)
        await assert_at_rest(engine)


@pytest.mark.anyio
async def test_an_idle_subscriber_sets_no_timer_and_still_hears_of_work():
    async with ScriptedEngine("hello", token_delay=PATIENCE) as engine, engine.connect() as channel:
        results = engine._system.actors.result_queue
        await channel.send(Subscribe(status=True))
        for _ in range(2):
            await until(lambda: results.is_watched and results.next_alarm() is None)
            async with engine.stream(prompt="a"):
                with anyio.fail_after(PATIENCE):
                    while not (await channel.receive()).slots[0].job:
                        pass
            with anyio.fail_after(PATIENCE):
                while await channel.receive() != engine.status() or engine.status().slots[0].job:
                    pass


@pytest.mark.anyio
async def test_a_dropped_channel_keeps_neither_its_results_nor_its_engine():
    engine = ScriptedEngine("hello")
    await engine.start()
    admission, freed = (
        engine._system.actors.ingress.admission,
        engine._system.actors.slot_dispatcher.thread.freed,
    )
    await engine.connect().send(Complete(id="a", prompt="a"))
    await until(lambda: not admission.requests)
    # The actors still refer to the last messages that they handled.
    await engine.complete("b")
    await until(lambda: gc.collect() >= 0 and not admission.budget.held)
    with pytest.warns(ResourceWarning, match="unclosed engine"):
        del engine
        gc.collect()
    await until(freed.is_set)


@pytest.mark.anyio
async def test_a_channel_that_is_dropped_with_an_open_request_cancels_it_and_frees_its_engine():
    engine = ScriptedEngine("hello", token_delay=PATIENCE)
    await engine.start()
    channel, freed = engine.connect(), engine._system.actors.slot_dispatcher.thread.freed
    await channel.send(Subscribe(status=True))
    await channel.send(Complete(id="a", prompt="a"))
    with pytest.warns(ResourceWarning, match="unclosed engine"):
        del engine, channel
        await until(lambda: gc.collect() >= 0 and freed.is_set())


FORK = """
import contextvars, os, signal, sys, warnings, anyio
from callboard import Engine, UnavailableError

warnings.simplefilter("ignore", DeprecationWarning)
engine = Engine(sys.argv[1], threads=2)

async def child():
    try:
        await engine.complete("a")
    except UnavailableError as error:
        print(error)
    async with engine:
        print((await engine.complete("a", max_tokens=2, ignore_eos=True)).usage.completion_tokens)

async def parent():
    async with engine, engine.stream(prompt="b" * 4000, max_tokens=1) as stream:
        while engine.status().phase != "decoding":
            await anyio.sleep(0.001)
        process = await anyio.to_thread.run_sync(fork)
        await stream.reply()
    sys.exit(os.waitpid(process, 0)[1] != 0)

def fork():
    if not (process := os.fork()):
        signal.alarm(60)
        contextvars.Context().run(anyio.run, child)
        sys.stdout.flush()
        os._exit(0)
    return process

anyio.run(parent)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can safely fork a process with threads")
def test_a_child_that_was_forked_during_a_decode_can_start_the_engine_again(tiny):
    result = subprocess.run([sys.executable, "-c", FORK, tiny()], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    refusal, tokens = result.stdout.splitlines()
    assert "forked" in refusal and tokens == "2"
