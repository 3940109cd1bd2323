"""What `/metrics` says of real engines, compared with what their callers saw."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from callboard import InvalidRequestError, create_app
from callboard.protocols import Complete
from callboard.protocols.sizes import PROMPT_TOKEN_BYTES
from tests.support.probes import (
    PATIENCE,
    Stop,
    assert_at_rest,
    events_until_ended,
    exact_engine,
    letters,
    stepper_of,
    until,
)

pytestmark = pytest.mark.anyio
ENDLESS = {"ignore_eos": True, "temperature": 0}


async def families(engine):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(engine))) as http:
        return list(text_string_to_metric_families((await http.get("http://localhost/metrics")).text))


async def scrape(engine):
    return {
        " ".join([sample.name.removeprefix("callboard_"), *sample.labels.values()]): sample.value
        for family in await families(engine)
        for sample in family.samples
    }


async def test_counters_and_histograms_agree_with_the_replies(tiny):
    async with exact_engine(tiny(), speculation=False) as engine:
        usages = [(await engine.complete(letters(100), max_tokens=5, **ENDLESS)).usage for _ in range(2)]
        with pytest.raises(InvalidRequestError):
            await engine.complete("a", n=0)
        await assert_at_rest(engine)
        seen, cache = await scrape(engine), engine.status().cache
    assert (seen["requests_total done"], seen["requests_total invalid_request"]) == (2, 1)
    assert (seen["prompt_tokens_total"], seen["completion_tokens_total"]) == (200, 10)
    assert seen["cached_tokens_total"] == usages[1].cached_tokens == 99
    assert seen["kv_cells"] == 2048 and seen["kv_cells_cached"] == cache.cached >= 100
    assert seen["vllm:kv_cache_usage_perc"] == seen["vllm:num_requests_running"] == 0
    assert (seen["time_to_first_token_seconds_count"], seen["inter_token_seconds_count"]) == (2, 8)
    waited = sum(usage.queue_seconds + usage.prompt_seconds for usage in usages)
    assert waited <= seen["time_to_first_token_seconds_sum"] < waited + PATIENCE
    assert seen["step_seconds_count"] >= 10


async def test_a_refusal_over_http_is_counted_once_wherever_it_is_made(tiny):
    async with exact_engine(tiny()) as engine:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(engine))) as http:
            for body in ("{", '{"prompt": [1000000]}'):
                response = await http.post("http://localhost/v1/completions", content=body)
                assert response.status_code == 400
        assert (await scrape(engine))["requests_total invalid_request"] == 2


async def test_a_scrape_in_mid_decode_shows_the_work_and_then_its_abort(tiny):
    async with exact_engine(tiny(), slots=1) as engine, engine.connect() as channel:
        stop = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start > 110)
        await channel.send(Complete(id="a", prompt=letters(100, "a"), **ENDLESS))
        await stop.reached()
        for name in "bc":
            await channel.send(Complete(id=name, prompt=letters(100, name), **ENDLESS))
        # On one core, the steps after the first token may not have been reported yet.
        await until(lambda: engine.status().queue == 2 and engine.status().cache.active >= 100)
        seen = await scrape(engine)
        assert (seen["vllm:num_requests_running"], seen["vllm:num_requests_waiting"]) == (1, 2)
        assert 100 <= seen["vllm:kv_cache_usage_perc"] * 2048 < 150
        # These first, or one could take the freed slot and have its step aborted too.
        for name in "bc":
            channel.cancel(name)
        await events_until_ended(channel, *"bc")
        channel.cancel("a")
        await until(lambda: engine.status().phase == "aborting")
        stop.resume()
        await events_until_ended(channel, "a")
        await assert_at_rest(engine)
        seen = await scrape(engine)
    assert seen["requests_total cancelled"] == seen["cancel_latency_seconds_count"] == 3
    assert (seen["aborts_total"], seen["decode_failures_total"]) == (1, 0)


async def test_a_pause_is_counted_and_shown_while_it_lasts(tiny):
    async with exact_engine(tiny(), slots=1) as engine:
        backend = stepper_of(engine).backend
        stop = Stop(backend, "decode", lambda rows: rows[0].start > 110)
        async with engine.stream(prompt=letters(100), **ENDLESS):
            await stop.reached()
            urgent = Stop(backend, "decode", lambda rows: rows[0].start == 2)
            async with engine.stream(prompt=[65, 66], priority=-1, **ENDLESS):
                stop.resume()
                await urgent.reached()
                await until(lambda: engine.status().paused and engine.status().slots[0].state != "waiting")
                seen = await scrape(engine)
                urgent.resume()
    assert (seen["requests_paused"], seen["pauses_total"], seen["vllm:num_requests_waiting"]) == (1, 1, 1)


async def test_a_failed_decode_and_evicted_sequences_are_counted(tiny):
    async with exact_engine(tiny(), ctx_size=512) as engine:
        backend = stepper_of(engine).backend
        real = backend.decode

        def fail_once(rows):
            backend.decode = real
            return real([rows[0]._replace(tokens=[10**6], outputs=1)])

        backend.decode = fail_once
        for seed in range(3):
            await engine.complete(letters(400, seed), max_tokens=1)
        await assert_at_rest(engine)
        seen = await scrape(engine)
        assert seen["decode_failures_total"] == 1
        assert seen["host_cache_bytes"] == engine.status().cache.host_bytes > 0


async def test_threads_and_held_bytes_follow_the_engine(tiny):
    async with exact_engine(tiny()) as engine, engine.connect() as channel:
        decoding = Stop(stepper_of(engine).backend, "decode")
        await channel.send(Complete(id="a", prompt=letters(100), max_tokens=1))
        await decoding.reached()
        assert (await scrape(engine))["held_bytes"] > 100 * PROMPT_TOKEN_BYTES
        decoding.resume()
        await events_until_ended(channel, "a")
        figures = await scrape(engine)
        assert (figures["held_bytes"], figures["threads"]) == (0, 1)
