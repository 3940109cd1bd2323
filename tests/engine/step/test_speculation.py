"""Guessing ahead changes the number of steps and nothing else."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest

from callboard import Engine, ModelError
from callboard.engine.step.ngrams import NgramDrafter
from callboard.engine.step.speculation import Guess
from tests.conftest import CHAT_MODEL
from tests.support.probes import assert_at_rest, exact_engine, letters, record_decodes, stepper_of

pytestmark = pytest.mark.anyio

# With few likely letters, the text repeats itself often, and n-gram guesses are both right and wrong.
FEW_LETTERS = {"logit_bias": {97: 40, 98: 40, 99: 40}, "max_tokens": 120}
CASES = {
    "greedy": {"temperature": 0},
    "sampled": {"seed": 3},
    "penalties": {"temperature": 0, "repeat_penalty": 1.02, "frequency_penalty": 0.3, "repeat_last_n": 9},
    "dry": {"seed": 1, "dry_multiplier": 0.05},
    "stop": {"seed": 2, "stop": ["abca", "cbab", "bbba"]},
    "logprobs": {"temperature": 0, "logprobs": 2},
    "grammar": {"seed": 4, "regex": "([abc]{3}-xyz-){9}"},
    "choices": {"seed": 5, "n": 3},
}


def always_draft(engine):
    """A tiny model's steps are all overhead, so what its measured costs would decide is not worth testing."""
    speculator = stepper_of(engine).runner._speculator
    speculator._costs = SimpleNamespace(seconds=lambda tokens, depth: 1.0)
    speculator._best_count = lambda chances, *_: len(chances)


def drafts(engine):
    registry = engine._system.metrics.registry
    return [registry.get_sample_value(f"callboard_{name}_tokens_total") for name in ("accepted", "drafted")]


async def outputs(engine):
    replies = {name: await engine.complete("abcabc", **FEW_LETTERS, **case) for name, case in CASES.items()}
    texts = {
        name: [(c.text, c.tokens, c.finish_reason) for c in reply.choices] for name, reply in replies.items()
    }
    return texts, [entry.logprob for entry in replies["logprobs"].choices[0].logprobs]


@pytest.mark.parametrize("architecture", ["llama", "olmo3"])
@pytest.mark.parametrize("drafter", ["n-grams", "model"])
async def test_output_is_unchanged(tiny, architecture, drafter):
    async with exact_engine(tiny(architecture), speculation=False) as engine:
        expected_texts, expected_logprobs = await outputs(engine)
    draft_model = tiny(architecture) if drafter == "model" else None
    async with exact_engine(tiny(architecture), draft_model=draft_model) as engine:
        always_draft(engine)
        if draft_model:
            await engine.complete(letters(200), temperature=0, max_tokens=100)
        texts, logprobs = await outputs(engine)
        await assert_at_rest(engine)
        accepted, drafted = drafts(engine)
    assert texts == expected_texts
    assert logprobs == pytest.approx(expected_logprobs, abs=0.003)
    assert 20 < accepted < drafted


async def test_sampling_keeps_its_distribution_under_a_biased_drafter(tiny):
    class AlwaysA(NgramDrafter):
        def guess(self, slot, tokens):
            return Guess(16, 2)

        def draft(self, slot, tokens, count):
            return [97] * count

    async def count(engine, seeds):
        options = {"n": 100, "max_tokens": 4, "temperature": 3, "min_p": 0, "top_k": 2, "top_p": 1}
        replies = [
            await engine.complete("ab", seed=seed, logit_bias={97: 40, 98: 40}, **options) for seed in seeds
        ]
        return Counter(choice.text for reply in replies for choice in reply.choices)

    async with exact_engine(tiny(), speculation=False) as engine:
        plain = await count(engine, range(8))
    async with exact_engine(tiny()) as engine:
        always_draft(engine)
        stepper_of(engine).runner._speculator._drafter = AlwaysA()
        guessed = await count(engine, range(100, 108))
        assert drafts(engine)[0] > 100
    texts = plain.keys() | guessed.keys()
    chi_squared = sum((plain[text] - guessed[text]) ** 2 / (plain[text] + guessed[text]) for text in texts)
    assert len(texts) > 8
    assert chi_squared < len(texts) + 4 * math.sqrt(2 * len(texts))


async def test_it_is_off_where_state_cannot_be_rolled_back(tiny):
    architecture = "mamba"
    async with exact_engine(tiny(architecture)) as engine:
        await engine.complete("abcabc", temperature=0, **FEW_LETTERS)
        assert drafts(engine) == [0, 0]
    with pytest.raises(ModelError, match="recurrent"):
        await exact_engine(tiny(architecture), draft_model=tiny()).start()


@pytest.mark.slow
async def test_a_draft_model_must_share_the_vocabulary(tiny):
    with pytest.raises(ModelError, match="vocabulary"):
        await Engine(CHAT_MODEL, threads=1, ctx_size=256, draft_model=tiny()).start()


async def test_both_models_must_generate(tiny):
    for model, draft_model in ((tiny(pooling="last"), tiny()), (tiny(), tiny(pooling="last"))):
        with pytest.raises(ModelError, match="does not generate"):
            await exact_engine(model, draft_model=draft_model).start()


async def test_copying_takes_fewer_steps_than_tokens_on_the_real_model(engine):
    decodes = record_decodes(engine)
    line = "The night train to the coast leaves from platform nine and stops at every village on the way.\n"
    reply = await engine.complete(line * 3, temperature=0, max_tokens=40)
    assert reply.text.startswith(line)
    assert len(decodes) < 30


async def test_forced_tokens_go_in_as_one_chunk(tiny):
    async with exact_engine(tiny(), speculation=False) as engine:
        decodes = record_decodes(engine)
        pattern = "[ab] has a long and entirely fixed middle [a-z]{6}"
        forced = await engine.complete("x", regex=pattern, temperature=0)
        steps = len(decodes)
        one_by_one = await engine.complete("x", regex=pattern, temperature=0, logprobs=0)
    assert forced.text == one_by_one.text
    assert steps < 12 < len(decodes) - steps


def test_a_guess_stops_before_an_end_token():
    tokens = [1, 2, 3, 4, 9, 5, 6, 1, 2]
    assert NgramDrafter().guess(0, tokens).length == 7
    assert NgramDrafter([8, 9]).guess(0, tokens).length == 2
