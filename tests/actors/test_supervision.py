"""Injected faults, and the engine's manners as a guest in its host's process."""

import asyncio
import gc
import logging
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

from callboard import CallboardError, Engine, UnavailableError
from callboard.actors.slot_dispatcher import decode_thread
from callboard.engine.grammar.constraints import Constraint
from callboard.engine.llama.samplers import LlamaSampler
from callboard.engine.machine import return_freed_memory
from callboard.protocols import Accepted, Complete, Failed
from tests.support.probes import (
    Stop,
    assert_at_rest,
    endings,
    events_until_ended,
    exact_engine,
    gather,
    letters,
    stepper_of,
    until,
)

GREEDY = {"temperature": 0, "max_tokens": 60}


def explode(*arguments):
    raise RuntimeError("planted")


@pytest.mark.anyio
@pytest.mark.parametrize("part", ["sampler", "grammar"])
async def test_a_failure_in_one_request_fails_it_alone(tiny, monkeypatch, part):
    async with exact_engine(tiny()) as engine:
        expected = await engine.complete("a", **GREEDY)
        pick = LlamaSampler.pick
        monkeypatch.setattr(Constraint, "mask", explode)
        monkeypatch.setattr(
            LlamaSampler, "pick", lambda self, row: (explode if self._bias else pick)(self, row)
        )
        guilty = {"logit_bias": {97: 1}} if part == "sampler" else {"regex": "a+"}
        innocent, failed = await gather(
            engine.complete("a", **GREEDY), engine.complete(["b", "c"], n=2, **guilty)
        )
        assert innocent.text == expected.text
        assert type(failed) is CallboardError and "planted" in str(failed)
        await assert_at_rest(engine)


@pytest.mark.anyio
async def test_a_failing_progress_callback_does_not_stop_the_load(tiny):
    async with exact_engine(tiny(), on_progress=explode) as engine:
        assert (await engine.complete("a", **GREEDY)).finish_reason == "length"


@pytest.mark.anyio
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize("fault", ["once", "whenever one prompt is in the batch"])
async def test_after_a_decode_error_the_innocent_are_recomputed(tiny, architecture, fault):
    async with exact_engine(tiny(architecture)) as engine:
        prompts = [letters(30, 1), letters(30, 2), [65] * 30]
        expected = [(await engine.complete(prompt, cache_prompt=False, **GREEDY)).text for prompt in prompts]
        backend, failures = stepper_of(engine).backend, []
        real = backend.decode

        def decode(rows):
            once = fault == "once" and not failures and rows[0].start > 40
            if once or (fault != "once" and any(row.tokens[:3] == [65] * 3 for row in rows)):
                failures.append(rows)
                # The library itself refuses a token that is out of range.
                return real([rows[0]._replace(tokens=[10**6], outputs=1)])
            return real(rows)

        backend.decode = decode
        *innocent, last = await gather(*(engine.complete(prompt, **GREEDY) for prompt in prompts))
        assert failures
        assert [reply.text for reply in innocent] == expected[:2]
        assert last.text == expected[2] if fault == "once" else "decoding failed" in str(last)
        await assert_at_rest(engine)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "part", ["ingress", "task_queue", "task_dispatcher", "slot_dispatcher", "result_queue", "thread"]
)
async def test_a_dead_actor_fails_every_call_and_spares_the_host(tiny, part):
    async with exact_engine(tiny(), slots=2) as engine, engine.connect() as channel:
        await channel.send(Complete(id="running", prompt="a", temperature=0))
        assert isinstance(await channel.receive(), Accepted)
        await until(lambda: not engine.status().queue and engine.status().slots[0].state == "generating")
        await channel.send(Complete(id="queued", prompt="b", n=2, temperature=0))
        while not isinstance(await channel.receive(), Accepted):
            pass
        await until(lambda: engine.status().queue)
        if part == "thread":
            stepper_of(engine).step = explode
        else:
            getattr(engine._system.actors, part).handle = explode
        with pytest.raises(UnavailableError, match="planted"):
            await engine.complete("c", priority=-1, temperature=0)
        events = await events_until_ended(channel, "running", "queued")
        assert [endings(events[id]) for id in ("running", "queued")] == [
            [(0, "error")],
            [(0, "error"), (1, "error")],
        ]
        assert all(isinstance(events[id][-1], Failed) for id in ("running", "queued"))
        assert "planted" in engine._system.problem()
        with pytest.raises(UnavailableError, match="planted"):
            await engine.complete("d")


@pytest.mark.anyio
async def test_every_choice_ends_if_a_dead_thread_is_gone_before_the_actors_have_stopped(tiny):
    async with exact_engine(tiny()) as engine, engine.connect() as channel:
        await channel.send(Complete(id="running", prompt="a", temperature=0))
        await until(lambda: engine.status().slots[0].state == "generating")
        actors, errors = engine._system.actors, []
        stop, actors.slot_dispatcher._on_stop = actors.slot_dispatcher._on_stop, errors.append
        stepper_of(engine).step = explode
        await until(lambda: actors.slot_dispatcher.thread is None)
        await anyio.wait_all_tasks_blocked()
        stop(*errors)
        events = (await events_until_ended(channel, "running"))["running"]
        assert endings(events) == [(0, "error")]
        assert "its decode thread failed" in events[-1].message


@pytest.mark.anyio
async def test_health_notices_a_stuck_decode_thread(tiny, monkeypatch):
    monkeypatch.setattr(decode_thread, "STUCK_SECONDS", 0.05)
    async with exact_engine(tiny()) as engine:
        await anyio.sleep(0.1)
        assert engine._system.problem() is None
        stop = Stop(stepper_of(engine).backend, "decode")
        async with engine.stream(prompt="a", max_tokens=1) as stream:
            await until(lambda: engine._system.problem() == "the decode thread is stuck")
            stop.resume()
            await stream.reply()
        await until(lambda: engine._system.problem() is None)


@pytest.mark.anyio
async def test_fifty_engines_leak_no_thread_or_memory(tiny):
    async def cycle(times):
        for _ in range(times):
            async with exact_engine(tiny(), ctx_size=4096, threads=2) as engine:
                await engine.complete("a", max_tokens=2, dry_multiplier=1)
                _open = await engine.stream(prompt="left open").__aenter__()
        gc.collect()
        # Each thread's arena keeps some of what was freed, which levels off and is no leak.
        return_freed_memory()
        # This thread ends at its next reading, however late that comes.
        await until(lambda: all(thread.name != "callboard-cores" for thread in threading.enumerate()))
        return process.memory_info().rss

    process = psutil.Process()
    resident = await cycle(5)
    python_threads, threads = threading.active_count(), process.num_threads()
    # One context's pool is 8 MB, and the weights are 3 MB.
    assert await cycle(50) - resident < 50 * 2**20
    await until(lambda: threading.active_count() <= python_threads and process.num_threads() <= threads)


@pytest.mark.anyio
async def test_closing_ends_open_calls_and_the_hosts_exception_comes_out_as_itself(tiny):
    with pytest.raises(KeyError):
        async with exact_engine(tiny()) as engine:
            stream = await engine.stream(prompt="a", temperature=0).__aenter__()
            raise KeyError
    with pytest.raises(UnavailableError, match="closed"):
        await stream.reply()
    with pytest.raises(UnavailableError, match="closed"):
        await engine.complete("a")
    with pytest.raises(UnavailableError, match="not started"):
        await exact_engine(tiny()).complete("a")


@pytest.mark.anyio
async def test_one_task_starts_and_another_closes(tiny):
    engine = exact_engine(tiny())
    assert await gather(engine.start()) == [None]
    assert (await engine.complete("a", **GREEDY)).finish_reason == "length"
    assert await gather(engine.aclose(), engine.aclose()) == [None, None]


@pytest.mark.asyncio
async def test_cancelling_the_start_frees_the_thread(tiny):
    loading, cancelled = threading.Event(), threading.Event()
    engine = Engine(tiny(), on_progress=lambda *_: (loading.set(), cancelled.wait(60)))
    task = asyncio.create_task(engine.start())
    await until(loading.is_set)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    cancelled.set()
    await until(lambda: not engine._system.actors.slot_dispatcher.thread._thread.is_alive())


@pytest.mark.anyio
async def test_logs_carry_the_request_id_and_llamas_lines_but_no_prompt(tiny, caplog):
    with caplog.at_level(logging.DEBUG, "callboard"):
        async with exact_engine(tiny()) as engine, engine.connect() as channel:
            await channel.send(Complete(id="mine", prompt="a secret", max_tokens=2))
            await events_until_ended(channel, "mine")
    assert [record.request_id for record in caplog.records if record.msg == "request ended"] == ["mine"]
    assert any(record.name == "callboard.llama" for record in caplog.records)
    assert not any("secret" in str(vars(record)) for record in caplog.records)


GUEST = """
import logging, signal, sys, anyio, structlog
from callboard import Engine, ModelError

async def main():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    try:
        await Engine(sys.executable).start()
    except ModelError:
        pass
    engine = Engine(sys.argv[1], threads=1)
    await engine.start()
    async with engine.stream(prompt="a" * 4000):
        await anyio.sleep(0.02)
    await engine.complete("a", max_tokens=3, json_schema={"type": "object"})
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert not logging.getLogger().handlers and not structlog.is_configured()
    # The program ends in mid-decode, without closing the engine.
    return engine, await engine.stream(prompt="b" * 4000).__aenter__()

kept = anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_the_library_is_silent_and_survives_a_careless_exit(tiny, loop):
    result = subprocess.run([sys.executable, "-c", GUEST, tiny(), loop], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
