"""Samplers, stop strings and detokenising, on the real library."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.output.sampling import nucleus, top_k_superset
from callboard.engine.output.stops import StopMatcher
from callboard.engine.output.writing import WriterFactory
from tests.support.probes import exact_engine, letters

PROMPT = letters(12)


@pytest.fixture(scope="module")
async def exact(tiny, anyio_backend):
    async with exact_engine(tiny(), slots=8) as engine:
        yield engine


async def first_tokens(engine, count=512, **options):
    replies = [
        await engine.complete(PROMPT, n=128, max_tokens=1, seed=seed * 1000, **options)
        for seed in range(count // 128)
    ]
    return Counter(choice.tokens[0] for reply in replies for choice in reply.choices)


async def distribution(engine):
    reply = await engine.complete(PROMPT, max_tokens=1, logprobs=100)
    return {entry.token: math.exp(entry.logprob) for entry in reply.choices[0].logprobs[0].top}


def within_top_p(chances, top_p):
    return list(chances)[: int(np.searchsorted(np.cumsum(list(chances.values())), top_p)) + 1]


@pytest.mark.anyio
@pytest.mark.parametrize("option", ["top_k", "top_p", "top_p after top_k", "min_p"])
async def test_truncation_keeps_the_right_tokens_in_the_right_shares(exact, option):
    chances = await distribution(exact)
    first_three = {
        token: chance / sum(list(chances.values())[:3]) for token, chance in list(chances.items())[:3]
    }
    settings, kept = {
        "top_k": ({"top_k": 3}, list(first_three)),
        "top_p": ({"top_p": 0.5}, within_top_p(chances, 0.5)),
        "top_p after top_k": ({"top_k": 3, "top_p": 0.6}, within_top_p(first_three, 0.6)),
        "min_p": (
            {"min_p": 0.3},
            [token for token in chances if chances[token] >= 0.3 * max(chances.values())],
        ),
    }[option]
    counts = await first_tokens(exact, **{"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, **settings})
    assert set(counts) == set(kept)
    total = sum(math.sqrt(chances[token]) for token in kept)
    assert [counts[token] / 512 for token in kept] == pytest.approx(
        [math.sqrt(chances[token]) / total for token in kept], abs=0.07
    )


@pytest.mark.anyio
async def test_seeds_repeat_and_choices_differ(exact):
    async def texts(seed):
        return [
            choice.text for choice in (await exact.complete(PROMPT, n=3, max_tokens=20, seed=seed)).choices
        ]

    first = await texts(7)
    assert len(set(first)) == 3
    assert first == await texts(7) != await texts(8)
    assert await texts(None) != await texts(None)
    assert await texts(2**32 - 1) == await texts(2**32 - 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 100}, {"frequency_penalty": 100}, {"repeat_penalty": 1000}], ids=str
)
async def test_penalties_cover_their_window(exact, penalty):
    options = {"temperature": 0, "max_tokens": 20, "logit_bias": {65: 50}}
    assert (await exact.complete(PROMPT, **options)).text == "A" * 20
    tokens = (await exact.complete(PROMPT, repeat_last_n=4, **options, **penalty)).choices[0].tokens
    assert [position for position, token in enumerate(tokens) if token == 65] == [0, 5, 10, 15]


@pytest.mark.anyio
async def test_dry_breaks_a_loop_and_xtc_drops_the_favourite(exact):
    looping = {"temperature": 0, "max_tokens": 30, "logit_bias": {65: 30}}
    assert "A" * 15 not in (await exact.complete(PROMPT, dry_multiplier=2, **looping)).text
    favourite, (second, chance) = next(iter(chances := await distribution(exact))), list(chances.items())[1]
    counts = await first_tokens(
        exact, 128, xtc_probability=1, xtc_threshold=chance * 0.99, top_k=0, top_p=1, min_p=0
    )
    assert second in counts and favourite not in counts


@pytest.mark.anyio
@pytest.mark.parametrize(
    "sampler", [{"mirostat": 1}, {"mirostat": 2}, {"typical_p": 0.5, "top_k": 0}], ids=str
)
async def test_entropy_samplers_vary_and_respect_bans(exact, sampler):
    end = (await exact.tokenize("<|im_end|>"))[0]
    options = {"n": 2, "max_tokens": 30, "seed": 1, "logit_bias": {end: 100}, **sampler}
    assert (await exact.complete(PROMPT, **options)).choices[0].tokens == [end]
    first, second = (await exact.complete(PROMPT, ignore_eos=True, **options)).choices
    assert len(first.tokens) == 30 and first.tokens != second.tokens


@pytest.mark.anyio
async def test_streamed_text_equals_plain_text_on_the_real_model(engine):
    prompt, options = "Say:", {"temperature": 0, "choice": ["日本語 🙂"], "logprobs": 0}
    plain = await engine.complete(prompt, **options)
    async with engine.stream(prompt=prompt, **options) as stream:
        assert "".join([delta.text async for delta in stream]) == plain.text
    assert plain.text == "日本語 🙂" and len(plain.choices[0].tokens) > 5

    counting = {"prompt": "1, 2, 3, 4, 5,", "temperature": 0, "max_tokens": 12}
    async with engine.stream(stop=["7, 8", "never"], **counting) as stream:
        assert "".join([delta.text async for delta in stream]) == " 6, "
        stopped = (await stream.reply()).choices[0]
    assert (stopped.finish_reason, stopped.stop_string) == ("stop", "7, 8")
    assert (await engine.complete(stop="9, and on", **counting)).text == " 6, 7, 8, 9,"


@pytest.mark.anyio
async def test_prompt_logprobs_span_chunks_and_survive_a_cache_hit(exact):
    prompt, options = letters(300, 3), {"temperature": 0, "logprobs": 2}
    generated = (await exact.complete(prompt, max_tokens=100, **options)).choices[0]
    scored = (
        await exact.complete(prompt + generated.tokens[:90], echo=True, max_tokens=10, **options)
    ).choices[0]
    assert scored.text == bytes(prompt).decode() + generated.text
    assert [entry.token for entry in scored.logprobs] == prompt + generated.tokens
    expected = [entry.logprob for entry in generated.logprobs]
    assert [entry.logprob for entry in scored.logprobs[300:]] == pytest.approx(expected, abs=0.003)


@given(
    st.lists(st.integers(-40, 40), min_size=1, max_size=60),
    st.floats(0, 0.999),
    st.sampled_from([0, 0.05, 1]),
)
def test_the_nucleus_is_what_a_full_sort_gives(values, top_p, min_p):
    logits = np.array(values, np.float32) / 4
    weights = np.sort(np.exp(logits.astype(np.float64) - logits.max()))[::-1]

    def count(share):
        return min(np.searchsorted(np.cumsum(weights), share * weights.sum()) + 1, (weights >= min_p).sum())

    kept = nucleus(logits, top_p, min_p)
    assert count(top_p - 1e-6) <= len(set(kept)) <= count(top_p + 1e-6)
    assert sorted(logits[kept]) == sorted(logits)[-len(kept) :]


@given(
    st.lists(st.text("ab", max_size=4)),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_do_not_depend_on_the_split(pieces, stops):
    whole = "".join(pieces)
    ends = [
        (end, -len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)
    ]
    matcher, sent = StopMatcher(stops), ""
    for piece in pieces:
        text, stop = matcher.feed(piece)
        sent += text
        if stop:
            break
    assert sent + matcher.release() == (whole[: sum(min(ends))] if ends else whole)


@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([0, 0.5, 0.999]))
def test_narrowing_loses_none_of_the_top_k(seed, k, banned):
    rng = np.random.default_rng(seed)
    logits = np.where(rng.random(5003) < banned, -np.inf, rng.normal(size=5003)).astype(np.float32)
    best = [token for token in np.argsort(-logits)[:k] if np.isfinite(logits[token])]
    assert set(best) <= set(top_k_superset(logits, k))


@pytest.mark.anyio
@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_numpy_and_the_library_pick_alike(engine, temperature):
    samplers, picks = engine._system.actors.ingress._runtime.preparer._writers._samplers, []
    for samplers.picks_without_numpy in (10**6, 0):
        options = {"temperature": temperature, "seed": 1, "max_tokens": 1, "cache_prompt": False}
        picks.append(
            [(await engine.complete("She saw a", **options | {"seed": seed})).text for seed in range(12)]
        )
    assert picks[0] == picks[1]


class PiecesInOrder:
    """Stands where a vocabulary and a sampler would: the test is about what the writer makes of the bytes."""

    end_of_generation = frozenset()

    def __init__(self, pieces):
        self.pieces, self._next = pieces, iter(range(len(pieces)))

    def pick(self, row):
        return next(self._next)


@given(st.text(min_size=1).map(str.encode) | st.binary(min_size=1), st.data())
def test_characters_stay_whole_however_tokens_split_them(data, draw):
    cuts = sorted(draw.draw(st.sets(st.integers(1, len(data)))) | {0, len(data)})
    source = PiecesInOrder([data[start:end] for start, end in pairwise(cuts)])
    writer = WriterFactory(
        vocabulary=source,
        request_id="a",
        first_index=0,
        prompt=[0],
        max_tokens=len(source.pieces),
        new_sampler=lambda prompt, number: source,
        stop=[],
        hidden_tokens=frozenset(),
    ).new_writer(0)
    text = ""
    while not writer.finish_reason:
        writer.sample(0)
        text += writer.drain().text
    assert text == data.decode(errors="replace")
