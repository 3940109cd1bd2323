"""Slow masks, checks and compilations leave the decode thread: in the simulation, and with a real model."""

import threading
from itertools import pairwise

import anyio
import pytest

from callboard import CallboardError, Engine
from callboard.engine.grammar import checking, constraints
from callboard.engine.grammar.constraints import ConstraintCompiler
from callboard.engine.grammar.matching import Constraint
from callboard.protocols import Accepted, Complete, Done
from callboard.testing import ScriptedEngine
from tests.simulation.scripting import text
from tests.simulation.world import World
from tests.support.probes import PATIENCE, Stop, endings, events_until_ended, stepper_of, until

WORKER = "callboard-worker"


@pytest.mark.parametrize("speculation", [False, True])
def test_a_stream_keeps_its_pace_beside_masks_that_take_seconds(speculation):
    world = World(slots=8, speculation=speculation)
    costly = world.submit(text(10), n=7, max_tokens=5, deferral_seconds=2, quotes=1)
    stream = world.submit(text(10), max_tokens=300, at=15)
    world.run()
    times = [decode.started for decode in world.decodes if stream in decode.calls]
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.1
    assert costly.reasons == {"length"} and costly.ended_at >= 7 * 4 * 2


@pytest.mark.parametrize(("priority", "seconds"), [(-1, 0.5), (0, 0.01)], ids=["more urgent", "quick"])
def test_a_deferral_does_not_wait_for_a_costly_one(priority, seconds):
    world = World(slots=8)
    world.submit(text(10), n=7, max_tokens=5, deferral_seconds=2)
    other = world.submit(text(10), max_tokens=3, deferral_seconds=seconds, priority=priority, at=15)
    world.run()
    assert other.ended_at < 15.2 + 3 * seconds


def test_tenants_take_turns_with_their_deferrals():
    world = World(slots=8)
    world.submit(text(10), n=7, max_tokens=1, deferral_seconds=2, tenant="a")
    other = world.submit(text(10), max_tokens=1, deferral_seconds=2, tenant="b", at=1)
    world.run()
    assert other.ended_at < 4.5


def test_a_complete_answer_waits_for_its_check_and_is_not_decoded_again():
    world = World(slots=2)
    call = world.submit(text(10), stops=1, deferral_seconds=2, max_generation_time=1e-9)
    world.run()
    assert call.reasons == {"stop"} and call.ended_at >= 4 > world.decodes[-1].ended


def test_a_cancel_waits_for_no_deferral_and_drops_those_that_have_not_begun():
    world = World(slots=8)
    cancelled = world.submit(text(10), n=7, deferral_seconds=2, cancel_after=1)
    world.run()
    assert cancelled.ended_at < 1.01 and world.now < 2.1


@pytest.fixture
def slow_masks(monkeypatch):
    """Every mask counts as slow. On the thread for deferrals, it first calls what the test puts here."""
    compute, before = Constraint.compute_mask, []

    def slowly(constraint):
        for action in before if threading.current_thread().name == WORKER else ():
            action()
        bits, constraint.mask_seconds = compute(constraint), 10
        return bits

    monkeypatch.setattr(Constraint, "compute_mask", slowly)
    return before


@pytest.mark.anyio
async def test_others_go_on_during_a_mask_and_its_answer_is_the_same(tiny, request):
    options = {"regex": "[a-f]{12}", "max_tokens": 20, "temperature": 0}
    async with Engine(tiny(), slots=2, threads=1) as engine, engine.connect() as channel:
        expected = await engine.complete("a", **options)
        began, may_end = threading.Event(), threading.Event()
        request.getfixturevalue("slow_masks").extend([began.set, lambda: may_end.wait(PATIENCE)])
        await channel.send(Complete(id="costly", prompt="a", **options))
        await until(began.is_set)
        assert (await engine.complete("b", max_tokens=8, ignore_eos=True)).usage.completion_tokens == 8
        may_end.set()
        events = (await events_until_ended(channel, "costly"))["costly"]
        assert "".join(getattr(event, "text", "") for event in events) == expected.text
    assert WORKER not in [thread.name for thread in threading.enumerate()]


@pytest.mark.anyio
async def test_a_deferral_that_fails_is_repeated_by_its_writer(slow_masks):
    slow_masks.append(lambda: 1 / 0)
    async with ScriptedEngine("abc") as engine:
        with anyio.fail_after(PATIENCE):
            assert (await engine.complete("x", regex="[a-c]{3}")).text == "abc"
            with pytest.raises(CallboardError, match="breaks the request's constraint"):
                await engine.complete("x", regex="[ab]{3}")


@pytest.fixture
def check(monkeypatch):
    """Holds the first final check until it is resumed."""
    monkeypatch.setattr(checking, "fits", checking.fits)
    return Stop(checking, "fits")


def checked(pattern, **options):
    schema = {"const": "ab", "not": {"pattern": pattern}}
    return Complete(id="checked", prompt="a", json_schema=schema, **options)


@pytest.mark.anyio
@pytest.mark.parametrize("slots", [1, 2], ids=["paused", "beside"])
@pytest.mark.parametrize(("pattern", "reason"), [("c", "stop"), ("b", "length")])
async def test_others_go_on_during_a_final_check(tiny, check, slots, pattern, reason):
    async with Engine(tiny(), slots=slots, threads=1) as engine, engine.connect() as channel:
        await channel.send(checked(pattern, logprobs=0))
        await check.reached()
        with anyio.fail_after(PATIENCE / 2):
            urgent = await engine.complete("b", max_tokens=8, ignore_eos=True, priority=-1)
        check.resume()
        events = (await events_until_ended(channel, "checked"))["checked"]
    assert urgent.usage.completion_tokens == 8 and endings(events) == [(0, reason)]
    assert "".join(getattr(event, "text", "") for event in events) == '"ab"'
    assert sum(len(getattr(event, "logprobs", ())) for event in events) == events[-1].usage.completion_tokens


@pytest.mark.anyio
async def test_a_cancel_does_not_wait_for_a_final_check(tiny, check):
    async with Engine(tiny(), threads=1) as engine, engine.connect() as channel:
        await channel.send(checked("b"))
        await check.reached()
        channel.cancel("checked")
        events = (await events_until_ended(channel, "checked"))["checked"]
        check.resume()
    assert endings(events) == [(0, "cancelled")]


@pytest.mark.anyio
async def test_a_checked_answer_may_end_in_the_last_cell(tiny):
    async with Engine(tiny(), slots=1, ctx_size=256, threads=1) as engine:
        options = {"json_schema": checked("c").json_schema, "temperature": 0}
        room = (await engine.complete([97], **options)).usage.completion_tokens
        answer = await engine.complete([97] * (256 - room), **options)
        assert (answer.text, answer.finish_reason, answer.usage.completion_tokens) == ('"ab"', "stop", room)


@pytest.mark.anyio
async def test_a_final_check_that_is_given_up_is_not_repeated(monkeypatch):
    threads = []

    def give_up(*arguments):
        threads.append(threading.current_thread().name)
        raise CallboardError("too long")

    monkeypatch.setattr(checking, "fits", give_up)
    async with ScriptedEngine('"ab"') as engine:
        with pytest.raises(CallboardError, match="too long"):
            await engine.complete("a", json_schema=checked("c").json_schema)
    assert threads == [WORKER]


@pytest.mark.anyio
@pytest.mark.parametrize("slots", [1, 8])
async def test_a_constraint_that_left_the_cache_is_not_compiled_on_the_decode_thread(monkeypatch, slots):
    compile_it, threads = ConstraintCompiler._compiled, []

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return compile_it(*arguments)

    monkeypatch.setattr(constraints, "_CACHE_BYTES", 0)
    monkeypatch.setattr(ConstraintCompiler, "_compiled", noted)
    async with ScriptedEngine("a", slots=slots) as engine, engine.connect() as channel:
        decoding = Stop(stepper_of(engine).backend, "decode")
        await channel.send(Complete(id="running", prompt="x"))
        await decoding.reached()
        for label in "bcd":
            await channel.send(Complete(id=label, prompt=label * 3000, n=2, choice=["a", label]))
        # Once all three are prepared, the cache holds only the last.
        unprepared = {*"bcd"}
        with anyio.fail_after(PATIENCE):
            while unprepared:
                if isinstance(event := await channel.receive(), Accepted):
                    unprepared.discard(event.id)
        decoding.resume()
        events = await events_until_ended(channel, "running", *"bcd")
    assert all(isinstance(each[-1], Done) for each in events.values())
    assert set(threads[3:]) == {WORKER}
