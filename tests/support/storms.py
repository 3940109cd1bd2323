"""Many callers at once, whose answers have to equal those of each prompt alone."""

import random

import anyio
import pytest

from .probes import gather, letters

OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
LENGTH = 24
TOLERANCE = 0.003


async def cold_runs(engine):
    """Prompts that share prefixes at many depths, each with what it gives alone and uncached."""
    stem, runs = letters(150), []
    for index in range(10):
        prompt = stem[: (0, 40, 90, 150)[index % 4]] + letters(3 + 9 * index, seed=index + 1)
        for turn in range(2):
            reply = await engine.complete(prompt, max_tokens=LENGTH, cache_prompt=False, **OPTIONS)
            runs.append((prompt, reply.choices[0]))
            prompt = prompt + reply.choices[0].tokens + letters(5, seed=turn)
    return runs


async def storm(engine, runs, seed):
    rng = random.Random(seed)

    async def client():
        for _ in range(12):
            prompt, alone = rng.choice(runs)
            options = {"n": rng.choice([1, 1, 2, 5]), "priority": rng.choice([0, 0, -1, 1]), **OPTIONS}
            async with engine.stream(prompt=prompt, max_tokens=LENGTH, **options) as stream:
                if rng.random() < 0.35:
                    await anyio.sleep(rng.random() * 0.03)
                    stream.cancel()
                reply = await stream.reply()
            for choice in reply.choices:
                assert_same(choice, alone)

    for error in await gather(*(client() for _ in range(6))):
        if error:
            raise error
    assert counter(engine, "decode_failures") == 0


def assert_same(choice, alone):
    count = len(choice.tokens) if choice.finish_reason == "cancelled" else len(alone.tokens)
    assert choice.tokens == alone.tokens[:count]
    expected = [entry.logprob for entry in alone.logprobs[:count]]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=TOLERANCE)


def counter(engine, name):
    return engine._system.metrics.registry.get_sample_value(f"callboard_{name}_total")
