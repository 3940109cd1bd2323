"""Hybrid models speculate by rolling their recurrent state back, and write what they would have written."""

import pytest

from callboard import ModelError
from callboard.engine.step import speculation
from callboard.engine.step.ngrams import NgramDrafter
from callboard.engine.step.speculation import Guess
from tests.support.probes import assert_at_rest, exact_engine, letters, stepper_of
from tests.support.storms import LENGTH, OPTIONS, assert_same, cold_runs, counter, storm

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def oracle(monkeypatch):
    """Always drafts. It knows the runs that the test adds, and gets every fifth position wrong."""
    runs = []

    def draft(self, slot, tokens, count):
        known = next((each for each in runs if each[: len(tokens)] == tokens), []) + [97] * (
            len(tokens) + count
        )
        return [known[at] ^ (at % 5 == 0) for at in range(len(tokens), len(tokens) + count)]

    monkeypatch.setattr(NgramDrafter, "guess", lambda self, slot, tokens: Guess(64, 16))
    monkeypatch.setattr(NgramDrafter, "draft", draft)
    monkeypatch.setattr(speculation, "_MIN_SPEEDUP", 0.01)
    return runs


@pytest.mark.parametrize("architecture", ["lfm2", "qwen35"])
async def test_the_output_is_the_same_as_without(tiny, architecture, oracle):
    async with exact_engine(tiny(architecture), speculation=False) as engine:
        assert stepper_of(engine).backend.traits.rollback == 0
        runs = await cold_runs(engine)
    oracle += [prompt + alone.tokens for prompt, alone in reversed(runs)]
    async with exact_engine(tiny(architecture)) as engine:
        for prompt, alone in runs:
            assert_same((await engine.complete(prompt, max_tokens=LENGTH, **OPTIONS)).choices[0], alone)
        assert 0 < counter(engine, "accepted_tokens") < counter(engine, "drafted_tokens")
        await storm(engine, runs, seed=0)
        await assert_at_rest(engine)


@pytest.mark.parametrize("on_disk", [False, True])
async def test_an_answer_that_ends_with_a_rollback_is_cached_as_it_was_written(
    tiny, oracle, on_disk, tmp_path
):
    prompt, settings = letters(62), {"cache_dir": tmp_path if on_disk else None}
    async with exact_engine(tiny("qwen35"), speculation=False) as engine:
        answer = (await engine.complete(prompt, max_tokens=LENGTH, **OPTIONS)).choices[0].tokens
        following = prompt + answer[:4] + letters(20, 1)
        expected = await engine.complete(following, max_tokens=4, cache_prompt=False, **OPTIONS)
    oracle.append(prompt + answer)
    async with exact_engine(tiny("qwen35"), **settings) as engine:
        calls = iter(range(1, LENGTH))
        await engine.complete(prompt, max_tokens=LENGTH, stop_when=lambda text: next(calls) == 4, **OPTIONS)
        await assert_at_rest(engine)
        assert counter(engine, "accepted_tokens") < counter(engine, "drafted_tokens")
        if on_disk:
            await engine.aclose()
            await engine.start()
        reply = await engine.complete(following, max_tokens=4, **OPTIONS)
    assert reply.usage.cached_tokens >= len(prompt) + (-1 if on_disk else 3)
    assert_same(reply.choices[0], expected.choices[0])


async def test_a_hybrid_model_takes_a_draft_model_if_it_can_roll_back(tiny):
    async with exact_engine(tiny("lfm2"), speculation=False) as engine:
        alone = await engine.complete(letters(30), max_tokens=200, **OPTIONS)
    async with exact_engine(tiny("lfm2"), draft_model=tiny()) as engine:
        assert_same(
            (await engine.complete(letters(30), max_tokens=200, **OPTIONS)).choices[0], alone.choices[0]
        )
    with pytest.raises(ModelError, match="this one cannot"):
        await exact_engine(tiny("mamba"), draft_model=tiny()).start()
