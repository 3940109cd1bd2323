"""When the decode thread wakes the event loop."""

import threading
from contextlib import nullcontext
from itertools import pairwise

import pytest

from callboard.actors.slot_dispatcher import decode_thread, outbox
from callboard.actors.slot_dispatcher.wake_ups import WakeUps
from callboard.protocols import Complete, Delta, Done
from callboard.testing import ScriptedEngine
from tests.support.probes import (
    PATIENCE,
    Stop,
    events_until_ended,
    exact_engine,
    record_decodes,
    stepper_of,
    until,
)

pytestmark = pytest.mark.anyio
TEXT = "x" * 200


class CrowdedEngine(ScriptedEngine):
    """Its compute threads take every core, and each step counts as a millisecond."""

    def _loader(self):
        def load(*arguments):
            with super(CrowdedEngine, self)._loader()(*arguments) as runtime:
                runtime.stepper.core_lock.takes_every_core = True
                backend = runtime.stepper.backend
                backend.decode = lambda rows, decode=backend.decode: (decode(rows)[0], 0.001)
                return nullcontext(runtime)

        return load


@pytest.fixture
def patient(monkeypatch):
    """Time stands still for the thread, so no wake-up is due to the machine's speed."""
    monkeypatch.setattr(decode_thread, "time", type("Stopped", (), {"monotonic": lambda: 0.0}))
    monkeypatch.setattr("callboard.engine.step.roster.REPORT_SECONDS", 1e9)


@pytest.fixture
def woken_after(patient, monkeypatch):
    """The numbers of the steps after which the loop is woken. The thread sees a loop that always keeps up."""
    numbers, latest = [], [0]
    put = outbox.Outbox.put

    def see(box, posted):
        latest[0] = posted.step.number if posted.step else latest[0]
        put(box, posted)

    monkeypatch.setattr(outbox.Outbox, "put", see)
    monkeypatch.setattr(outbox.Outbox, "is_announced", False)
    monkeypatch.setattr(outbox.Outbox, "announce", lambda _: numbers.append(latest[0]))
    return numbers


async def test_steps_that_only_continue_a_long_stream_share_a_wake_up(woken_after):
    async with CrowdedEngine(TEXT) as engine, engine.stream(prompt="a") as stream:
        deltas = [delta async for delta in stream]
    assert "".join(delta.text for delta in deltas) == TEXT
    assert len(deltas) < 90
    assert not set(woken_after) & set(range(100, 200))


async def test_they_share_it_while_a_less_urgent_prompt_waits_in_a_slot(woken_after):
    async with CrowdedEngine(TEXT) as engine:
        stepper = stepper_of(engine)
        stepper.costs.seconds = lambda tokens, depth: 0.0 if tokens == 1 else 1e6
        first = Stop(stepper.backend, "decode")
        async with engine.stream(prompt="a") as stream:
            await first.reached()
            async with engine.stream(prompt="b" * 100, priority=10):
                await until(lambda: stepper.gate.has_mail)
                first.resume()
                assert (await stream.reply()).text == TEXT
    assert not set(woken_after) & set(range(100, 200))


async def test_tokens_that_wait_for_a_wake_up_go_out_before_a_long_step(woken_after):
    async with CrowdedEngine(TEXT) as engine:
        stepper_of(engine).costs.seconds = lambda tokens, depth: 10.0 if int(depth) == 150 else 0.0
        await engine.complete("a")
    assert set(woken_after) & set(range(100, 200)) == {150}


def test_wake_ups_are_rationed_only_under_sustained_load():
    def gaps(start, steps):
        times = []
        for now in (start + step / 100 for step in range(steps)):
            if not wake_ups.can_wait_until(now + 0.01):
                wake_ups.take(now, streams=1)
                times.append(now)
        return [round(later - earlier, 2) for earlier, later in pairwise(times)]

    wake_ups = WakeUps(longest_wait=0.1)
    sustained, after_a_pause = gaps(0, 1000), gaps(12, 30)
    assert set(sustained[:30]) == set(after_a_pause) == {0.01}
    assert 0.04 <= min(sustained[-100:]) <= max(sustained) <= 0.06


@pytest.mark.parametrize(("kind", "tokens"), [(CrowdedEngine, 20), (ScriptedEngine, 150)])
async def test_a_short_answer_never_waits_and_with_a_spare_core_none_does(patient, kind, tokens):
    async with kind(TEXT) as engine:
        stop = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start == tokens)
        async with engine.stream(prompt="a") as stream:
            text = ""
            while len(text) < tokens:
                delta = await anext(stream)
                assert isinstance(delta, Delta)
                text += delta.text
            await stop.reached()
            stop.resume()
        assert text == TEXT[:tokens]


@pytest.mark.parametrize("goes_on", [True, False], ids=["read", "closed"])
async def test_a_blocked_loop_leaves_a_bounded_outbox(tiny, monkeypatch, goes_on):
    monkeypatch.setattr(outbox, "MAX_BYTES", 200_000)
    async with exact_engine(tiny()) as engine, engine.connect() as channel:
        stepper, box, resting = (
            stepper_of(engine),
            engine._system.actors.slot_dispatcher.thread.outbox,
            threading.Event(),
        )
        monkeypatch.setattr(
            box, "wait_until_taken", lambda wait=box.wait_until_taken: (resting.set(), wait())
        )
        decodes, first = record_decodes(engine), Stop(stepper.backend, "decode")
        await channel.send(Complete(id="a", prompt="a", max_tokens=200, ignore_eos=True, logprobs=100))
        await first.reached()
        first.resume()
        assert resting.wait(PATIENCE)
        assert len(decodes) < 30 and not stepper.core_lock._holding
        if goes_on:
            last = (await events_until_ended(channel, "a"))["a"][-1]
            assert isinstance(last, Done) and last.usage.completion_tokens == 200
        else:
            engine._system.actors.slot_dispatcher.thread._stop_and_join()
            assert engine._system.actors.slot_dispatcher.thread.runtime is None


async def test_max_generation_time_counts_from_the_first_token(tiny):
    async with exact_engine(tiny()) as engine:
        options = {"max_tokens": 40, "ignore_eos": True}
        cut = await engine.complete("abc" * 100, max_generation_time=1e-9, **options)
        whole = await engine.complete("abc", max_generation_time=1000, **options)
    assert (cut.finish_reason, cut.usage.completion_tokens) == ("length", 1)
    assert whole.usage.completion_tokens == 40
