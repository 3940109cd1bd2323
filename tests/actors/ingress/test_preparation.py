"""Preparation and the bound on memory, with the real workers."""

import threading
import weakref
from collections import deque

import numpy as np
import pytest

from callboard import ContextOverflowError, InvalidRequestError, Limits, OverloadedError
from callboard.engine.backend import CoreLock
from callboard.engine.preparation import checkpoint
from callboard.protocols import Accepted, Complete, Done, Embed, Failed
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, Stop, admission_of, events_until_ended, stepper_of, until

pytestmark = pytest.mark.anyio


def vocabulary_of(engine):
    return engine._system.actors.ingress._runtime.preparer._vocabulary


async def test_a_request_that_is_slow_to_prepare_keeps_its_place():
    prompts = []
    engine = ScriptedEngine(lambda prompt: prompts.append(prompt) or "x", slots=1)
    async with engine, engine.connect() as channel:
        decoding = Stop(stepper_of(engine).backend, "decode")
        await channel.send(Complete(id="running", prompt="running"))
        await decoding.reached()
        tokenising = Stop(vocabulary_of(engine), "tokenize")
        await channel.send(Complete(id="slow", prompt="slow"))
        await tokenising.reached()
        await channel.send(Complete(id="quick", prompt="quick"))
        await until(lambda: engine.status().queue == 1)
        tokenising.resume()
        await until(lambda: engine.status().queue == 2)
        decoding.resume()
        await events_until_ended(channel, "running", "slow", "quick")
    assert prompts == ["running", "slow", "quick"]


async def test_busy_workers_keep_no_cancelled_request_and_make_room_for_an_urgent_one(monkeypatch):
    class Prompt(list):
        pass

    def endless(text, **flags):
        while True:
            checkpoint()
            threading.Event().wait(0.001)

    async with ScriptedEngine("x") as engine, engine.connect() as channel:
        monkeypatch.setattr(vocabulary_of(engine), "tokenize", endless)
        for tenant in "abcdef":
            await channel.send(Complete(id=tenant, prompt="a", tenant=tenant))
        prompt = Prompt([97])
        kept = weakref.ref(prompt)
        await channel.send(Complete(id="cancelled", prompt=prompt))
        del prompt
        channel.cancel("cancelled")
        await events_until_ended(channel, "cancelled")
        queue = admission_of(engine).to_prepare
        assert kept() is None and len(queue.waiting) == 2
        assert (await engine.complete([97], priority=-1)).text == "x"
        channel.close()
        await until(lambda: not queue.running)
        assert not queue.waiting


@pytest.mark.parametrize(
    ("priority", "size", "turns"), [(-1, 300_000, 1), (0, 300_000, 2), (-1, 10, 2)], ids=str
)
async def test_bulk_has_one_worker_while_more_urgent_work_is_decoded(priority, size, turns):
    engine = ScriptedEngine("x")
    async with engine, engine.connect() as channel:
        queue, decoding = admission_of(engine).to_prepare, Stop(stepper_of(engine).backend, "decode")
        await channel.send(Complete(id="running", prompt="a", priority=priority))
        await decoding.reached()
        held_workers = []
        admission_of(engine)._to_workers, to_workers = held_workers.append, admission_of(engine)._to_workers
        for name in "abc":
            await channel.send(Complete(id=name, prompt=["a" * (size // 10)] * 10))
        await until(lambda: len(queue.waiting) + len(queue.running) == 3)
        assert len(held_workers) == turns
        decoding.resume()
        await until(lambda: len(held_workers) == 2)
        admission_of(engine)._to_workers = to_workers
        for quantum in held_workers:
            to_workers(quantum)
        events = await events_until_ended(channel, "running", *"abc")
    assert all(isinstance(each[-1], Done) for each in events.values())


async def test_a_caller_may_go_on_changing_its_list_of_prompts():
    async with ScriptedEngine("x") as engine, engine.connect() as channel:
        for prompts, ends in ((["a"], Done), (deque(["a"]), Done | Failed)):
            await channel.send(Complete(id="first", prompt=prompts))
            prompts.append("b")
            await channel.send(Complete(id="second", prompt=prompts))
            events = await events_until_ended(channel, "first", "second")
            assert isinstance(events["first"][-1], ends) and isinstance(events["second"][-1], Done)


async def test_results_that_cannot_fit_are_refused_before_they_are_made():
    async with ScriptedEngine() as engine:
        with pytest.raises(InvalidRequestError, match="max_held_bytes") as caught:
            await engine.complete("a" * 3000, echo=True, logprobs=100, n=128)
        assert caught.value.code == "too_large"
        await until(lambda: not admission_of(engine).budget.held)


async def test_unread_results_count_until_they_are_read_or_their_channel_closes():
    async with ScriptedEngine(task="embed", limits=Limits(max_held_bytes=100_000)) as engine:
        admission = admission_of(engine)
        for read in (True, False):
            channel = engine.connect()
            for number in range(20):
                await channel.send(Embed(id=str(number), inputs=["a"]))
                await until(lambda channel=channel: not channel._open)
            with pytest.raises(OverloadedError, match="max_held_bytes"):
                await engine.embed("a")
            if read:
                await events_until_ended(channel, str(number))
            else:
                channel.close()
            await until(lambda: not admission.budget.held)
            assert await engine.embed("a")


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_default_limits_take_a_full_queue_of_ordinary_requests(anyio_backend):
    async with ScriptedEngine("x", token_delay=PATIENCE, slots=1) as engine, engine.connect() as channel:
        for number in range(4096):
            await channel.send(Complete(id=str(number), prompt="a" * 1000))
        events = [await channel.receive() for _ in range(4096)]
        assert {type(event) for event in events} == {Accepted}
        await channel.send(Complete(id="more", prompt="a"))
        assert isinstance(await channel.receive(), Failed)


async def test_an_array_may_stand_for_a_list_in_any_field():
    async with ScriptedEngine("a") as engine, engine.connect() as channel:
        assert (await engine.complete("x", choice=np.array(["a", "b"]))).text == "a"
        await channel.send(Complete(id="ids", prompt=np.array([97, 98])))
        accepted = (await events_until_ended(channel, "ids"))["ids"][0]
        assert (accepted.choices, accepted.prompt_tokens) == (1, 2)


async def test_text_to_tokenise_has_a_limit():
    async with ScriptedEngine(limits=Limits(max_tokenize_bytes=100)) as engine:
        assert len(await engine.tokenize("é" * 50)) == 100
        for call in (
            lambda: engine.tokenize("é" * 51),
            lambda: engine.detokenize([97] * 101),
            lambda: engine.apply_template([{"role": "user", "content": "a" * 101}]),
        ):
            with pytest.raises(InvalidRequestError, match="`max_tokenize_bytes` is 100"):
                await call()


async def test_only_the_start_of_a_text_that_will_be_truncated_is_tokenised(monkeypatch):
    async with ScriptedEngine(task="embed", ctx_size=512) as engine:
        vocabulary, lengths = vocabulary_of(engine), []
        tokenize = vocabulary.tokenize
        monkeypatch.setattr(
            vocabulary, "tokenize", lambda text, **flags: lengths.append(len(text)) or tokenize(text, **flags)
        )
        short, long = await engine.embed(["a word " * 1000, "a word " * 500_000], truncate=True)
        assert short == long and max(lengths) < 200_000


async def test_an_error_names_its_input_and_an_overflow_has_both_sizes():
    async with ScriptedEngine("x", ctx_size=64) as engine:
        with pytest.raises(
            ContextOverflowError, match=r"^`prompt\[2\]` is refused: This model's maximum"
        ) as caught:
            await engine.complete(["a", "b", "c" * 70])
        assert (caught.value.prompt_tokens, caught.value.max_length) == (70, 64)


async def test_the_servers_cap_on_tokens_holds_whatever_a_request_asks_for():
    async with ScriptedEngine("hello", limits=Limits(max_tokens=3)) as engine:
        replies = [await engine.complete("a", max_tokens=most) for most in (None, 100, 2)]
    assert [(reply.text, reply.finish_reason) for reply in replies] == [
        (text, "length") for text in ("hel", "hel", "he")
    ]


async def test_bytes_are_refused_and_half_a_character_in_a_message_is_replaced():
    async with ScriptedEngine() as engine:
        assert "a\ufffd" in await engine.apply_template([{"role": "user", "content": "a\ud83e"}])
        with pytest.raises(InvalidRequestError, match="bytes"):
            await engine.complete(b"hi")
        with pytest.raises(InvalidRequestError, match="bytes"):
            await engine.chat([{"role": "user", "content": "a", "name": b"hi"}])


async def test_cores_are_left_to_the_workers_only_for_long_work(monkeypatch):
    left = []
    monkeypatch.setattr(
        CoreLock, "leave_cores", lambda lock, work, count: work == "deferrals" or left.append(count)
    )
    async with ScriptedEngine("x") as engine:
        await engine.complete("a" * 1000)
        assert not any(left)
        await engine.complete(["a" * 4000] * 100)
        assert any(left) and left[-1] == 0
