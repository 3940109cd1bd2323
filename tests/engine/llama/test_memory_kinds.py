"""Attention, sliding-window, hybrid and recurrent models give under load what they give alone."""

import pytest
from msgspec.structs import replace

from callboard import CallboardError
from callboard.engine.llama import sizing
from callboard.engine.llama.sequences import Sequences
from tests.support.probes import (
    assert_at_rest,
    computed_tokens,
    exact_engine,
    gather,
    letters,
    record_decodes,
    stepper_of,
    until,
)
from tests.support.storms import LENGTH, OPTIONS, TOLERANCE, assert_same, cold_runs, counter, storm
from tests.support.tiny_models import ARCHITECTURES

pytestmark = pytest.mark.anyio

KINDS = {"llama": "attention", "olmo3": "sliding_window", "lfm2": "hybrid", "mamba": "recurrent"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_a_storm_equals_cold_runs(tiny, architecture, anyio_backend):
    async with exact_engine(tiny(architecture), ctx_size=512, cache_ram=4) as engine:
        assert engine.model.memory == KINDS[architecture]
        await storm(engine, await cold_runs(engine), seed=anyio_backend)
        await assert_at_rest(engine)
        assert counter(engine, "pauses") > 0
        assert counter(engine, "cached_tokens") > 1000


async def test_the_storm_catches_an_abort_planted_on_the_hybrid_model(tiny):
    async with exact_engine(tiny("lfm2"), ctx_size=512) as engine:
        runs = await cold_runs(engine)
        backend = stepper_of(engine).backend
        real = backend.decode

        def abort_and_trust_the_library(rows):
            # After an abort the library reports these tokens as done, although most layers never saw them.
            planted = all(row.start and not row.outputs for row in rows)
            backend.set_abort(planted)
            _, seconds = real(rows[:1] if planted else rows)
            backend.set_abort(False)
            if planted and rows[1:]:
                real(rows[1:])
            return "ok", seconds

        backend.decode = abort_and_trust_the_library
        await gather(*(engine.complete(prompt, max_tokens=1) for prompt, _ in runs[3::4]))
        with pytest.raises(AssertionError):
            await storm(engine, runs, seed=0)


async def test_the_storm_catches_retrying_after_an_abort_on_the_hybrid_model(tiny):
    async with exact_engine(tiny("lfm2"), ctx_size=512) as engine:
        runs = await cold_runs(engine)
        backend, steps = stepper_of(engine).backend, iter(range(10**9))
        real, backend.traits = backend.decode, replace(backend.traits, abortable=True)

        def abort_now_and_then(rows):
            backend.set_abort(next(steps) % 50 == 10)
            return real(rows)

        backend.decode = abort_now_and_then
        with pytest.raises((AssertionError, CallboardError)):
            await storm(engine, runs[:4], seed=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_the_next_turn_recomputes_little_more_than_its_new_part(tiny, architecture):
    async with exact_engine(tiny(architecture), speculation=False) as engine:
        messages = [{"role": "system", "content": "rules " * 60}, {"role": "user", "content": "first " * 40}]
        first = await engine.chat(messages, max_tokens=40, **OPTIONS)
        # The client edits the answer, so the sequence's own end is of no use.
        messages += [{"role": "assistant", "content": "edited"}, {"role": "user", "content": "second"}]
        second = await engine.chat(messages, max_tokens=LENGTH, **OPTIONS)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens - 16
        assert_same(
            second.choices[0],
            (await engine.chat(messages, max_tokens=LENGTH, cache_prompt=False, **OPTIONS)).choices[0],
        )
        other = await engine.chat([messages[0], {"role": "user", "content": "other"}], max_tokens=1)
        assert other.usage.cached_tokens >= 360


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_choices_and_simultaneous_requests_compute_a_prefix_once(tiny, architecture):
    async with exact_engine(tiny(architecture), speculation=False) as engine:
        decodes = record_decodes(engine)
        await engine.complete(letters(400), n=7, max_tokens=2, cache_prompt=False)
        assert computed_tokens(decodes) == 400 + 6 + 7
        decodes.clear()
        await engine.complete([letters(400, 1) + letters(20, seed) for seed in range(2, 6)], max_tokens=1)
        assert computed_tokens(decodes) <= 400 + 4 * 20


@pytest.mark.parametrize("architecture", ["llama", "olmo3", "lfm2"])
@pytest.mark.parametrize("cache_ram", [0, 64])
async def test_evicted_conversations_come_back_from_host_memory(tiny, architecture, cache_ram):
    async with exact_engine(tiny(architecture), ctx_size=512, cache_ram=cache_ram) as engine:
        prompts = [letters(300, seed) for seed in range(5)]
        alone = [await engine.complete(prompt, max_tokens=LENGTH, **OPTIONS) for prompt in prompts]
        again = await engine.complete(prompts[0], max_tokens=LENGTH, **OPTIONS)
        assert_same(again.choices[0], alone[0].choices[0])
        assert again.usage.cached_tokens == (299 if cache_ram else 0)
        assert engine.status().cache.host_bytes <= cache_ram * 2**20


async def test_a_full_pool_pauses_and_keeps_sampler_state(tiny):
    async with exact_engine(tiny(), ctx_size=512) as engine:
        options = {"max_tokens": 200, "ignore_eos": True, "seed": 5, "repeat_penalty": 1.2, "top_k": 5}
        prompts = [letters(60, seed) for seed in range(4)]
        alone = [(await engine.complete(prompt, cache_prompt=False, **options)).text for prompt in prompts]
        together = await engine.complete(prompts, **options)
        assert [choice.text for choice in together.choices] == alone
        assert 0 < counter(engine, "pauses") <= 4


async def test_salts_and_opting_out_keep_prompts_apart(tiny):
    async with exact_engine(tiny()) as engine:

        async def cached(**options):
            return (await engine.complete(letters(100), max_tokens=1, **options)).usage.cached_tokens

        assert [await cached(cache_prompt=False), await cached(), await cached()] == [0, 0, 99]
        assert [
            await cached(cache_prompt=False),
            await cached(cache_salt="a"),
            await cached(cache_salt="a"),
        ] == [0, 0, 99]


async def test_a_reader_far_behind_pauses_only_its_own_request(tiny):
    async with exact_engine(tiny(), slots=1) as engine:
        async with engine.stream(prompt="a", max_tokens=1500, temperature=0) as slow:
            await until(lambda: engine.status().paused)
            assert (await engine.complete("b", max_tokens=5, temperature=0)).finish_reason == "length"
            assert engine.status().paused == 1
            assert len((await slow.reply()).choices[0].tokens) == 1500
        await assert_at_rest(engine)


@pytest.mark.parametrize("architecture", ["llama", "olmo3"])
async def test_streams_beside_chunks_get_their_own_logits(tiny, architecture):
    """Such a step takes two passes, and rows of the first must outlive the second."""
    async with exact_engine(tiny(architecture)) as engine:
        requests = [
            {"prompt": letters(200, 1), "echo": True, **OPTIONS},
            {"prompt": letters(130, 2), "seed": 1, "dry_multiplier": 0.5, "logprobs": 0},
        ]
        alone = [await engine.complete(**each, max_tokens=8, cache_prompt=False) for each in requests]
        decodes = record_decodes(engine)
        async with engine.stream(prompt="a", max_tokens=1000, **OPTIONS) as stream:
            await anext(stream)
            beside = await gather(*(engine.complete(**each, max_tokens=8) for each in requests))
        for reply, expected in zip(beside, alone, strict=True):
            assert reply.choices[0].tokens == expected.choices[0].tokens
            logprobs = [[entry.logprob for entry in each.choices[0].logprobs] for each in (reply, expected)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=TOLERANCE)
        assert any(stepper_of(engine).backend._should_split(decode.rows) for decode in decodes)


@pytest.fixture
def few_ids(monkeypatch):
    """As on a card that the weights nearly fill."""
    monkeypatch.setattr(sizing, "MAX_CACHE_IDS", 2)
    monkeypatch.setattr(sizing, "USUAL_CACHE_IDS", 2)


async def forks_of_a_long_prompt(engine):
    prompt = letters(1500)
    alone = await engine.complete(prompt, max_tokens=LENGTH, cache_prompt=False, **OPTIONS)
    for cached in (0, 1499):
        reply = await engine.complete(prompt, n=4, max_tokens=LENGTH, **OPTIONS)
        assert reply.usage.cached_tokens == cached
        for choice in reply.choices:
            assert_same(choice, alone.choices[0])
    assert counter(engine, "decode_failures") == 0


@pytest.mark.parametrize("architecture", ["olmo3", "lfm2"])
async def test_few_ids_and_a_small_window_cache_stay_exact(tiny, architecture, few_ids, tmp_path):
    async with exact_engine(tiny(architecture), cache_dir=tmp_path) as engine:
        backend = stepper_of(engine).backend
        assert backend.traits.sequence_ids == 6 and backend._plan.small_window_cache == (
            architecture == "olmo3"
        )
        await forks_of_a_long_prompt(engine)
        await storm(engine, await cold_runs(engine), seed=0)
        await assert_at_rest(engine)


async def test_forks_that_went_on_sharing_a_small_window_cache_would_fill_it(tiny, few_ids, monkeypatch):
    monkeypatch.setattr(Sequences, "_stop_sharing_a_window", lambda self: None)
    async with exact_engine(tiny("olmo3")) as engine:
        with pytest.raises((AssertionError, CallboardError)):
            await forks_of_a_long_prompt(engine)


async def test_without_kv_rows_idle_entries_leave_the_pool(tiny):
    async with exact_engine(tiny(), flash_attention=False, speculation=False) as engine:
        prompts = [letters(400, seed) for seed in range(3)]
        alone = [await engine.complete(prompt, max_tokens=LENGTH, **OPTIONS) for prompt in prompts]
        await assert_at_rest(engine)
        assert engine.status().cache.cached == 400 + LENGTH - 1 and engine.status().cache.host_bytes
        again = await engine.complete(prompts[0], max_tokens=LENGTH, **OPTIONS)
        assert again.usage.cached_tokens == 399
        assert_same(again.choices[0], alone[0].choices[0])
