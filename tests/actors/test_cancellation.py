"""Cancellation on the real library, with the decode thread stopped at the points that matter."""

import asyncio
import ctypes
import itertools
from types import SimpleNamespace

import anyio
import pytest

from callboard import Engine, RequestTimeoutError
from callboard.engine.llama import library
from callboard.protocols import Accepted, Acknowledged, Cancel, Complete, Delta, Done
from tests.conftest import CHAT_MODEL
from tests.support.probes import (
    Stop,
    assert_at_rest,
    endings,
    events_until_ended,
    exact_engine,
    expire_timeouts,
    letters,
    record_decodes,
    stepper_of,
    until,
)

GREEDY = {"temperature": 0, "ignore_eos": True}


def tokens_of(events):
    return [token for event in events if isinstance(event, Delta) for token in event.tokens]


def no_hurry(engine):
    """A held step has used up its expected time, and the gate would see no gain in aborting it."""
    stepper_of(engine).gate._clock = lambda: 0.0


@pytest.fixture
async def exact(tiny):
    async with exact_engine(tiny(), speculation=False) as engine:
        yield engine
        await assert_at_rest(engine)


@pytest.mark.anyio
@pytest.mark.slow
async def test_abort_inside_a_decode_leaves_the_survivor_unchanged(monkeypatch):
    # The library asks after each operation whether to abort, so it can be held there, some layers into a decode.
    prototype = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
    flag = SimpleNamespace(is_raised=prototype(library.ABORT_CALLBACK))
    callback = prototype(lambda pointer: flag.is_raised(pointer))
    monkeypatch.setattr(library, "ABORT_CALLBACK", ctypes.cast(callback, ctypes.c_void_p).value)
    # A large budget makes the chunk most of its step on any machine, and so worth an abort.
    async with Engine(CHAT_MODEL, threads=1, ctx_size=2048, speculation=False, step_budget=60) as engine:
        request = {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 24, "cache_prompt": False, **GREEDY}
        alone = await engine.complete(**request)
        no_hurry(engine)
        decodes = record_decodes(engine)
        stop = Stop(stepper_of(engine).backend, "_compute", lambda _, batch: batch.n_tokens > 64)
        async with engine.connect() as channel:
            await channel.send(Complete(id="survivor", **request))
            await until(lambda: decodes)
            await channel.send(Complete(id="long", prompt=letters(1500), max_tokens=1))
            await stop.reached()
            operations = itertools.count()
            inside = Stop(flag, "is_raised", lambda _: next(operations) == 100)
            stop.resume()
            await inside.reached()
            channel.cancel("long")
            await until(lambda: engine.status().phase == "aborting")
            inside.resume()
            events = await events_until_ended(channel, "survivor", "long")
        aborted = [decode for decode in decodes if decode.outcome == "aborted"]
        assert [len(decode.rows) for decode in aborted] == [2]
        assert endings(events["long"]) == [(0, "cancelled")]
        assert tokens_of(events["survivor"]) == alone.choices[0].tokens


@pytest.mark.anyio
async def test_work_submitted_while_aborting_runs_in_a_clean_step(exact):
    expected = await exact.complete(letters(9, 1), max_tokens=8, cache_prompt=False, **GREEDY)
    decodes = record_decodes(exact)
    stop = Stop(stepper_of(exact).backend, "decode")
    async with exact.connect() as channel:
        await channel.send(Complete(id="old", prompt=letters(200)))
        await stop.reached()
        assert (exact.status().phase, exact.status().slots[0].prompt_tokens) == ("decoding", 200)
        channel.cancel("old")
        await until(lambda: exact.status().phase == "aborting")
        await channel.send(Complete(id="new", prompt=letters(9, 1), max_tokens=8, **GREEDY))
        await until(lambda: len(stepper_of(exact).gate._inbox) == 2)
        stop.resume()
        events = await events_until_ended(channel, "old", "new")
    assert [decode.outcome for decode in decodes] == ["aborted"] + ["ok"] * 8
    assert tokens_of(events["new"]) == expected.choices[0].tokens


@pytest.mark.anyio
@pytest.mark.parametrize("point", ["take", "publish"])
async def test_a_cancel_just_before_its_step_prevents_the_decode(exact, point):
    decodes, gate = record_decodes(exact), stepper_of(exact).gate
    stop = Stop(gate, point)
    async with exact.connect() as channel:
        await channel.send(Complete(id="a", prompt=[letters(50), letters(50, 1)], n=2))
        await stop.reached()
        channel.cancel("a")
        await until(lambda: len(gate._cancelled) == 2)
        stop.resume()
        events = await events_until_ended(channel, "a")
    assert decodes == []
    assert endings(events["a"]) == [(index, "cancelled") for index in range(4)]


@pytest.mark.anyio
@pytest.mark.parametrize("point", ["before the step is retired", "after"])
async def test_a_cancel_just_after_its_step_spares_the_next(exact, point):
    stepper, decodes = stepper_of(exact), record_decodes(exact)
    stop = Stop(stepper.gate, "retire", after=point == "after")
    async with exact.connect() as channel:
        await channel.send(Complete(id="late", prompt=letters(20), **GREEDY))
        await stop.reached()
        channel.cancel("late")
        await channel.send(Complete(id="next", prompt=letters(20, 1), max_tokens=3, **GREEDY))
        await until(lambda: len(stepper.gate._inbox) == 2)
        stop.resume()
        events = await events_until_ended(channel, "late", "next")
    assert [decode.outcome for decode in decodes] == ["ok"] * 4
    assert (endings(events["late"]), endings(events["next"])) == ([(0, "cancelled")], [(0, "length")])


@pytest.mark.anyio
@pytest.mark.parametrize("architecture", ["lfm2", "mamba"])
async def test_the_flag_is_never_raised_on_recurrent_state(tiny, architecture):
    async with exact_engine(tiny(architecture)) as engine, engine.connect() as channel:
        stepper, raised = stepper_of(engine), []
        stepper.backend.set_abort = raised.append
        stop = Stop(stepper.backend, "decode")
        await channel.send(Complete(id="a", prompt=letters(300)))
        await stop.reached()
        channel.cancel("a")
        await until(lambda: stepper.gate._cancelled)
        assert engine.status().phase == "decoding"
        stop.resume()
        assert endings((await events_until_ended(channel, "a"))["a"]) == [(0, "cancelled")]
    assert raised == []


@pytest.mark.anyio
@pytest.mark.parametrize("reason", ["cancelled", "timeout"])
async def test_ending_while_being_tokenised_does_not_wait_for_it(exact, reason):
    decodes = record_decodes(exact)
    stop = Stop(exact._system.actors.ingress._runtime.preparer._prompts, "plain")
    async with exact.connect() as channel:
        await channel.send(Complete(id="a", prompt="text", n=2, timeout=3600))
        await stop.reached()
        if reason == "cancelled":
            channel.cancel("a")
        else:
            expire_timeouts(exact)
        events = await events_until_ended(channel, "a")
        stop.resume()
    await exact.complete("after", max_tokens=1)
    assert endings(events["a"]) == [(0, reason), (1, reason)]
    assert len(decodes) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("options", [{"n": 4}, {"id_slot": 0}], ids=["queued", "deferred"])
async def test_a_waiting_request_ends_while_the_backend_is_busy(exact, options):
    stop = Stop(stepper_of(exact).backend, "decode")
    async with exact.connect() as channel:
        await channel.send(Complete(id="running", prompt="a", id_slot=0, max_tokens=2))
        await stop.reached()
        await channel.send(Complete(id="waiting", prompt="b", **options))
        await until(lambda: exact.status().queue == 1)
        for _ in range(2):
            await channel.send(Cancel(id="waiting"))
        events = (await events_until_ended(channel, "waiting"))["waiting"]
        stop.resume()
        assert endings((await events_until_ended(channel, "running"))["running"]) == [(0, "length")]
    assert endings(events) == [(index, "cancelled") for index in range(options.get("n", 1))]
    assert Acknowledged(id="waiting", found=True) in events
    assert [type(event) for event in events].count(Done) == 1


@pytest.mark.anyio
async def test_cancel_leaving_the_block_and_a_cancel_scope(exact):
    async with exact.stream(prompt="a", **GREEDY) as stream:
        await anext(stream)
        stream.cancel()
        stream.cancel()
        reply = await stream.reply()
    assert reply.finish_reason == "cancelled"
    assert 0 < len(reply.choices[0].tokens) == reply.usage.completion_tokens

    decodes = record_decodes(exact)
    async with exact.stream(prompt="b", **GREEDY) as stream:
        await anext(stream)
    await assert_at_rest(exact)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: exact.complete("c", **GREEDY))
        await until(lambda: exact.status().slots[0].state == "generating")
        tasks.cancel_scope.cancel()
    await assert_at_rest(exact)
    assert len(decodes) < 1000


@pytest.mark.asyncio
async def test_native_task_cancel_at_every_turn_of_the_loop(tiny):
    async with exact_engine(tiny(), speculation=False) as engine:
        decodes = record_decodes(engine)
        for turns in range(30):
            task = asyncio.create_task(engine.complete("a", **GREEDY))
            for _ in range(turns):
                await asyncio.sleep(0 if turns < 20 else 0.0005)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await assert_at_rest(engine)
        assert 0 < len(decodes) < 2000


@pytest.mark.anyio
async def test_what_a_cancelled_prefill_finished_stays_cached(exact):
    prompt = letters(1500)
    stop = Stop(stepper_of(exact).backend, "decode", lambda rows: rows[0].start > 0)
    async with exact.stream(prompt=prompt) as stream:
        await stop.reached()
        stream.cancel()
        await until(lambda: exact.status().phase == "aborting")
        stop.resume()
        await stream.reply()
    assert 0 < (await exact.complete(prompt, max_tokens=1)).usage.cached_tokens < 1499


@pytest.mark.anyio
async def test_a_timeout_carries_the_partial_result(exact):
    stop = Stop(stepper_of(exact).backend, "decode", lambda rows: rows[0].start == 6)
    outcome = []

    async def call():
        with pytest.raises(RequestTimeoutError) as caught:
            await exact.complete("ab", timeout=3600, **GREEDY)
        outcome.append(caught.value)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await stop.reached()
        expire_timeouts(exact)
        await until(lambda: exact.status().phase == "aborting")
        stop.resume()
    assert isinstance(outcome[0], TimeoutError)
    assert (outcome[0].partial.finish_reason, len(outcome[0].partial.choices[0].tokens)) == ("timeout", 5)


@pytest.mark.anyio
async def test_one_channel_cannot_cancel_anothers_request(exact):
    async with exact.connect() as owner, exact.connect() as stranger:
        await owner.send(Complete(id="a", prompt="a", max_tokens=200, **GREEDY))
        assert isinstance(await owner.receive(), Accepted)
        await stranger.send(Cancel(id="a"))
        assert await stranger.receive() == Acknowledged(id="a", found=False)
        assert endings((await events_until_ended(owner, "a"))["a"]) == [(0, "length")]
