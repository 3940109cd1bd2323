"""Why a prompt missed the cache, and prefixes that a caller keeps in it."""

import logging
from contextlib import AsyncExitStack

import anyio
import httpx
import pytest

from callboard import Client, InvalidRequestError, Limits, OverloadedError, SyncEngine
from callboard.protocols import CacheMiss
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, Stop, admission_of, exact_engine, letters, stepper_of, until
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
ASK = {"role": "user", "content": "Hi"}


def system(length, seed=0):
    return {"role": "system", "content": "".join(map(chr, letters(length, seed)))}


async def miss(engine, prompt, **options):
    found = (await engine.complete(prompt, max_tokens=1, **options)).usage.cache_miss
    return found and (found.reason, found.token)


async def flood(engine, length=200, count=12):
    for number in range(count):
        await engine.complete(letters(length, 100 + number), max_tokens=1, priority=-1)


async def cached(engine, *messages):
    return (await engine.chat([*messages, ASK], max_tokens=1)).usage.cached_tokens


async def test_each_miss_has_its_reason(tiny):
    prompt = [1, *letters(99)]
    async with exact_engine(tiny(), ctx_size=512, cache_ram=0) as engine:
        assert await miss(engine, prompt) == ("new", 0)
        assert await miss(engine, prompt) is None
        assert await miss(engine, prompt + letters(20, 1)) == ("new", 100)
        assert await miss(engine, [*prompt[:60], 5, *prompt[61:]]) == ("diverged", 60)
        assert await miss(engine, prompt, cache_prompt=False) == ("off", 0)
        await flood(engine)
        assert await miss(engine, [*prompt, 7]) == ("evicted", 100)


async def test_a_prompt_may_part_from_one_that_is_still_being_answered():
    async with (
        ScriptedEngine("a" * 1000, token_delay=0.01) as engine,
        engine.stream(prompt=letters(50)) as stream,
    ):
        await anext(stream)
        assert await miss(engine, [*letters(30), 65, 65]) == ("diverged", 30)


async def test_memory_that_cannot_go_back_says_how_far_it_could_have_come(tiny):
    async with exact_engine(tiny("mamba")) as engine:
        await miss(engine, letters(100))
        assert await miss(engine, [*letters(60), 5, 5]) == ("not_resumable", 60)


@pytest.mark.parametrize("other", [{"tenant": "b"}, {"cache_salt": "b"}, {"cache_prompt": False}])
async def test_a_miss_says_nothing_of_prompts_that_it_could_not_have_shared(tiny, other):
    async with exact_engine(tiny(), ctx_size=512, cache_ram=0) as engine:
        await miss(engine, letters(100), **other)
        assert await miss(engine, [*letters(60), 5, 5]) == ("new", 0)


async def test_a_miss_is_in_the_log_and_in_the_dialects(caplog):
    async with (
        ScriptedEngine("Yes") as engine,
        serving(engine) as doors,
        Client(doors.unix) as client,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, timeout=PATIENCE, verify=False) as http,
    ):
        await client.complete("The first prompt")
        with caplog.at_level(logging.INFO, "callboard"):
            found = (await client.complete("The second prompt")).usage.cache_miss
        assert found == CacheMiss(reason="diverged", token=found.token) and found.token in (4, 5)
        (record,) = [each for each in caplog.records if each.message == "request ended"]
        assert (record.cache_miss, record.cache_miss_token) == ("diverged", found.token)
        chat = await http.post("/v1/chat/completions", json={"messages": [ASK]})
        message = await http.post("/v1/messages", json={"messages": [ASK | {"content": "Ho"}]})
    assert chat.json()["timings"]["cache_miss"]["reason"] == "new"
    assert message.json()["usage"]["cache_miss"]["reason"] == "diverged"


@pytest.mark.parametrize("architecture", ["llama", "mamba", "lfm2", "olmo3"])
async def test_a_prefix_stays_for_as_long_as_it_is_pinned(tiny, architecture):
    async with exact_engine(tiny(architecture), ctx_size=512, cache_ram=0, slots=1) as engine:
        async with engine.pin([system(150)]) as usage:
            assert usage.prompt_tokens > 150 and usage.completion_tokens == 0
            for _ in range(2):
                await flood(engine, count=24)
                assert await cached(engine, system(150)) >= usage.prompt_tokens
        await until(lambda: not admission_of(engine).requests)
        await flood(engine, count=24)
        assert await cached(engine, system(150)) < 50


async def test_a_request_that_needs_the_whole_pool_moves_a_pin_to_host_memory(tiny):
    async with exact_engine(tiny(), ctx_size=512, cache_ram=1) as engine, engine.pin([system(200)]):
        await flood(engine, length=510)
        assert await cached(engine, system(200)) > 200


async def test_a_pin_lets_the_model_unload_and_holds_again_afterwards(tiny, tmp_path):
    async with (
        exact_engine(tiny(), ctx_size=512, cache_ram=0, idle_unload=0.2, cache_dir=tmp_path) as engine,
        engine.pin([system(150)]),
    ):
        async with engine.stream(prompt="Keeps it loaded", ignore_eos=True) as stream:
            stream.pause()
            await until(lambda: list(tmp_path.rglob("*.state")))
            for file in tmp_path.rglob("*.state"):
                file.unlink()
        await until(lambda: engine.status().model_state == "unloaded")
        assert engine.status().queue == 0
        assert await cached(engine, system(150)) > 150
        assert engine._system.actors.slot_dispatcher.thread.runtime.stepper.gate.pins


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
async def test_a_pin_serves_whoever_speaks_next(tiny, architecture):
    document = system(200) | {"role": "user"}
    async with exact_engine(tiny(architecture)) as engine, engine.pin([document]):
        assert await cached(engine, document) > 200


async def test_a_cached_prefix_is_pinned_in_the_same_step_as_a_longer_prompt_begins():
    async with ScriptedEngine("Yes") as engine, anyio.create_task_group() as tasks:
        await cached(engine, system(60))
        stop = Stop(stepper_of(engine).backend, "decode")
        async with engine.stream(prompt="Another"), AsyncExitStack() as pins:
            await stop.reached()
            pin = await pins.enter_async_context(engine._pinning([system(60)], {}))
            tasks.start_soon(cached, engine, system(60))
            await until(lambda: sum(slot.state != "idle" for slot in engine.status().slots) == 3)
            stop.resume()
            assert (await pin._until_finished()).cached_tokens > 60


async def test_pins_take_no_place_in_the_queue():
    async with ScriptedEngine("Yes", limits=Limits(max_queue=2)) as engine, AsyncExitStack() as pins:
        for _ in range(8):
            await pins.enter_async_context(engine.pin([system(50)]))
        assert await cached(engine, system(50)) > 50


async def test_pins_have_a_bound_that_the_refusal_names():
    async with ScriptedEngine("Yes", ctx_size=1024) as engine, AsyncExitStack() as pins:
        with pytest.raises(InvalidRequestError, match="512 tokens, half of `ctx_size`"):
            await pins.enter_async_context(engine.pin([system(600)]))
        for _ in range(2):
            await pins.enter_async_context(engine.pin([system(300)]))
        with pytest.raises(OverloadedError, match="512 tokens, half of `ctx_size`"):
            await pins.enter_async_context(engine.pin([system(300, 1)]))
        await pins.aclose()
        await until(lambda: not admission_of(engine).requests)
        for number in range(16):
            await pins.enter_async_context(engine.pin([system(5, number)]))
        with pytest.raises(OverloadedError, match="16 pins"):
            await pins.enter_async_context(engine.pin([system(5, 16)]))
        await engine._system.drain()


async def test_a_pin_covers_tools_and_a_users_document():
    def weather(city: str):
        """Tells the weather."""

    document = {"role": "user", "content": "A document. " * 20}
    async with ScriptedEngine(["First"]) as engine, engine.pin([document], tools=[weather]) as usage:
        reply = await engine.chat([document], tools=[weather])
    assert reply.text == "First" and reply.usage.cached_tokens == usage.prompt_tokens > 300


async def test_a_pin_is_held_by_a_client_or_an_open_response():
    async with (
        ScriptedEngine("Yes") as engine,
        serving(engine) as doors,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, timeout=PATIENCE, verify=False) as http,
    ):
        pins, body = admission_of(engine).pins, {"messages": [system(50)], "pin": True}
        async with Client(doors.unix) as client, client.pin([system(50)]):
            assert len(pins.prefixes) == 1
        await until(lambda: not pins.prefixes)
        assert (await http.post("/v1/chat/completions", json=body)).json()["error"]["param"] == "pin"
        lines = []

        async def hold():
            async with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
                async for line in response.aiter_lines():
                    lines.append(line)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hold)
            await until(lambda: lines)
            assert '"finish_reason":"length"' in lines[0] and len(pins.prefixes) == 1
            tasks.cancel_scope.cancel()
        await until(lambda: not pins.prefixes)


def test_a_blocking_engine_pins_too():
    with SyncEngine(ScriptedEngine("Yes")) as engine, engine.pin([system(50)]) as usage:
        assert engine.chat([system(50), ASK]).usage.cached_tokens == usage.prompt_tokens
