"""Changing a live request, and hearing how it gets on: in process, through a client, and over HTTP."""

import logging
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from msgspec.structs import replace

from callboard import Client, Hooks, InvalidRequestError, Limits, Policy, RequestTimeoutError, SyncEngine
from callboard.protocols import Acknowledged, Complete, Failed, Update
from callboard.testing import ScriptedEngine
from tests.support.probes import (
    PATIENCE,
    assert_at_rest,
    events_until_ended,
    exact_engine,
    letters,
    until,
    wait_until,
)
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
LONG = {"prompt": letters(40), "max_tokens": 600, "ignore_eos": True, "seed": 5, "repeat_penalty": 1.3}
ENDLESS = {"replies": "a" * 100_000, "token_delay": 0.002, "ctx_size": 2**17, "slots": 1}


@pytest.fixture(params=["engine", "client"])
def calling(request):
    @asynccontextmanager
    async def start(engine):
        async with engine:
            if request.param == "engine":
                yield engine, engine
            else:
                async with serving(engine) as doors, Client(doors.unix) as client:
                    yield engine, client

    return start


def priority_in_slot(engine):
    return engine.status().slots[0].priority


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
async def test_a_paused_answer_is_the_one_that_ran_straight_through(calling, tiny, architecture):
    async with calling(exact_engine(tiny(architecture), slots=1, ctx_size=1024)) as (engine, caller):
        straight = await caller.complete(**LONG, cache_prompt=False)
        async with caller.stream(**LONG) as stream:
            await anext(stream)
            for number in range(2):
                await anyio.to_thread.run_sync(stream.pause)
                await until(lambda: engine.status().paused)
                # It takes the slot, and most of the pool.
                await caller.complete(letters(1000, number + 1), max_tokens=1)
                await anyio.to_thread.run_sync(stream.set_priority, number + 3)
                await anyio.to_thread.run_sync(stream.resume)
                await until(lambda: not engine.status().paused)
            paused = await stream.reply()
        assert paused.text == straight.text and paused.id == stream.id
        assert paused.usage.paused_seconds > 0 == straight.usage.paused_seconds
        await assert_at_rest(engine)


async def test_a_new_priority_takes_the_slot_or_gives_it_up(calling):
    async with calling(ScriptedEngine(**ENDLESS)) as (engine, caller):
        async with caller.stream(prompt="a") as first, caller.stream(prompt="b", priority=5) as second:
            second.set_priority(-1)
            await until(lambda: priority_in_slot(engine) == -1)
            first.set_priority(-2)
            await until(lambda: priority_in_slot(engine) == -2)
        await assert_at_rest(engine)


async def test_a_stream_may_be_steered_before_it_opens_and_after_it_ends(calling):
    async with calling(ScriptedEngine("Hello", slots=1)) as (engine, caller):
        stream = caller.stream(prompt="a")
        stream.pause()
        async with stream:
            stream.resume()
            assert (await stream.reply()).text == "Hello"
            stream.pause()
        stream.set_priority(1)
        assert (await caller.complete("b")).text == "Hello"
        await assert_at_rest(engine)


async def test_a_paused_request_can_be_cancelled_and_times_out(calling):
    async with calling(ScriptedEngine(**ENDLESS)) as (engine, caller):
        async with caller.stream(prompt="a") as stream:
            await anext(stream)
            stream.pause()
            await until(lambda: engine.status().paused)
            stream.cancel()
            assert (await stream.reply()).finish_reason == "cancelled"
        with pytest.raises(RequestTimeoutError):
            async with caller.stream(prompt="a", timeout=0.1) as stream:
                stream.pause()
                await stream.reply()
        await assert_at_rest(engine)


@pytest.mark.parametrize("priority", [-6, 2**40, 1.5, "high", None])
async def test_a_bad_priority_is_refused_and_the_request_goes_on(calling, priority):
    engine = ScriptedEngine("Hello", limits=Limits(min_priority=-5))
    async with calling(engine) as (_, caller), caller.stream(prompt="a") as stream:
        with pytest.raises(InvalidRequestError, match="priority"):
            stream.set_priority(priority)
        assert (await stream.reply()).text == "Hello"


async def test_first_token_timeout_fails_what_waits_and_leaves_what_flows(calling):
    engine = ScriptedEngine(**ENDLESS)
    async with calling(engine) as (_, caller), caller.stream(prompt="a", first_token_timeout=1) as flowing:
        await anext(flowing)
        with pytest.raises(RequestTimeoutError, match="first_token_timeout"):
            await caller.complete("b", first_token_timeout=1.1)
        flowing.cancel()
        assert (await flowing.reply()).finish_reason == "cancelled"


async def test_on_progress_follows_the_prompt(calling, tiny):
    async with calling(exact_engine(tiny())) as (_, caller):
        await caller.complete(letters(100), max_tokens=0)
        seen = []

        async def see(progress):
            seen.append(progress)

        async with caller.stream(prompt=letters(1500), max_tokens=1, on_progress=see) as stream:
            await stream.reply()
    assert [each.processed for each in seen] == sorted(each.processed for each in seen)
    assert (seen[-1].processed, seen[-1].total, seen[-1].cached) == (1500, 1500, 100)


async def test_a_policy_knows_a_request_by_its_id():
    ranked = set()

    class Watching(Policy):
        def rank(self, job):
            ranked.add(job.request_id)
            return ()

    async with ScriptedEngine("Hello", policy=Watching()) as engine, engine.stream(prompt="a") as stream:
        await stream.reply()
    assert ranked == {stream.id}


def test_a_blocking_stream_is_steered_too():
    seen = []

    def see(progress):
        seen.append((threading.current_thread(), progress.processed == progress.total))

    with (
        SyncEngine(ScriptedEngine(**ENDLESS)) as engine,
        engine.stream(prompt="abc", on_progress=see, request_id="mine") as stream,
    ):
        next(stream)
        stream.pause()
        wait_until(lambda: engine.status().paused)
        stream.set_priority(7)
        stream.resume()
        wait_until(lambda: priority_in_slot(engine) == 7)
        assert stream.id == "mine" and seen[-1] == (threading.current_thread(), True)


async def test_an_update_is_acknowledged_and_reaches_only_its_own_connection(calling):
    async with calling(ScriptedEngine(**ENDLESS, limits=Limits(min_priority=-5))) as (engine, caller):
        async with caller.connect() as mine, caller.connect() as other:
            await mine.send(Complete(id="a", prompt="a"))
            await other.send(Update(id="a", paused=True))
            assert await other.receive() == Acknowledged(id="a", found=False)
            await mine.send(Update(id="a", priority=-6))
            await mine.send(Update(id="a", priority=3))
            await until(lambda: priority_in_slot(engine) == 3)
            mine.cancel("a")
            events = await events_until_ended(mine, "a")
        await assert_at_rest(engine)
    (refusal,) = events[None]
    assert isinstance(refusal, Failed) and refusal.path == "priority"
    assert Acknowledged(id="a", found=True) in events["a"] and events["a"][-1].cancelled


async def test_a_remote_update_cannot_get_round_a_hook(caplog):
    class Demoting(Hooks):
        def on_request(self, request):
            return replace(request, priority=5)

    async with (
        ScriptedEngine(**ENDLESS, hooks=Demoting()) as engine,
        serving(engine) as doors,
        Client(doors.unix) as client,
        client.stream(prompt="a") as stream,
    ):
        with caplog.at_level(logging.WARNING):
            stream.set_priority(0)
            await until(lambda: "may not be lower than 5" in caplog.text)
        stream.set_priority(6)
        await until(lambda: priority_in_slot(engine) == 6)


async def test_an_http_request_is_updated_by_its_own_tenant_alone():
    keys = {"red-key": "red", "blue-key": "blue"}
    async with (
        ScriptedEngine(**ENDLESS) as engine,
        serving(engine, authenticate=keys.get) as doors,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, timeout=PATIENCE, verify=False) as http,
    ):

        async def post(path, key="red-key", **body):
            return await http.post(path, json=body, headers={"x-api-key": key})

        body = {"prompt": "a", "stream": True}
        async with http.stream(
            "POST", "/v1/completions", json=body, headers={"x-api-key": "red-key"}
        ) as answer:
            id = answer.headers["x-request-id"]
            late = await post("/v1/completions", prompt="b", first_token_timeout=0.05)
            assert late.status_code == 504 and "first_token_timeout" in late.text
            assert (await post("/v1/update", "blue-key", id=id, paused=True)).json()["found"] is False
            assert (await post("/v1/update", id=id, pause=True)).status_code == 400
            assert (await post("/v1/update", id=id, priority=-1)).status_code == 400
            assert (await post("/v1/update", id=id, paused=True)).json() == {"id": id, "found": True}
            await until(lambda: engine.status().paused)
            await post("/v1/update", id=id, paused=False, priority=2)
            await until(lambda: priority_in_slot(engine) == 2)
        await assert_at_rest(engine)
        assert (await post("/v1/update", id=id, paused=True)).json()["found"] is False
