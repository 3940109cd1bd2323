"""Where a choice ends and what steers it: stops, the reasoning budget and a caller's own functions."""

import ctypes
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError, InvalidRequestError
from callboard.engine.llama import library
from callboard.engine.llama.library import llama
from callboard.engine.output.repetition import Dry
from callboard.engine.output.sampling import NonFiniteLogitsError, SamplingSettings, nucleus, top_k_superset
from callboard.testing import ScriptedEngine
from tests.support.chat_fixtures import TEMPLATES, USER
from tests.support.probes import exact_engine, gather, letters

pytestmark = pytest.mark.anyio
THOUGHTFUL = "<think>Task: añade</think>\n\nDone. Task: rest"


@pytest.fixture(scope="module")
async def exact(tiny, anyio_backend):
    async with exact_engine(tiny(), chat_template=TEMPLATES["Qwen XML"]) as engine:
        yield engine


async def test_stop_strings_apply_to_the_answer_and_not_the_reasoning():
    async with ScriptedEngine(THOUGHTFUL) as engine:
        reply = await engine.chat([USER], stop=["Task:", "\n"])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Task: añade", "Done. ", "stop")
    assert reply.usage.reasoning_tokens == len("Task: añade</think>".encode())


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}, {"regex": "Done.*"}], ids=str)
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (4, "Task"), (8, "Task: añ"), (99, "Task: añade")])
async def test_the_budget_closes_a_thought_between_characters(budget, thought, options):
    async with ScriptedEngine(THOUGHTFUL) as engine:
        reply = await engine.chat([USER], reasoning_budget=budget, **options)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (thought, "Done. Task: rest", "stop")
    assert len(reply.choices[0].logprobs) == reply.usage.completion_tokens * ("logprobs" in options)


async def test_a_model_that_would_think_for_ever_answers_after_its_budget(exact):
    reply = await exact.chat([USER], reasoning_budget=5, choice=["yes", "no"], temperature=0, max_tokens=40)
    assert (reply.usage.reasoning_tokens, reply.finish_reason) == (5, "stop")
    assert reply.text in ("yes", "no")


async def test_min_tokens_holds_off_every_kind_of_stop(exact):
    [end], prompt = await exact.tokenize("<|im_end|>"), letters(5)
    options = {"temperature": 0, "max_tokens": 9, "min_tokens": 3}
    ended = await exact.complete(prompt, logit_bias={end: 90, 65: 50}, **options)
    assert ended.choices[0].tokens == [65, 65, 65, end]
    stopped = await exact.complete(prompt, logit_bias={66: 90, 65: 50}, stop_token_ids=[66], **options)
    assert (stopped.text, stopped.choices[0].tokens[-1], stopped.finish_reason) == ("AAA", 66, "stop")
    assert (await exact.complete(prompt, logit_bias={65: 50}, stop=["A"], **options)).text == "AAA"
    assert (await exact.complete(prompt, choice=["a"], **options)).finish_reason == "stop"
    with pytest.raises(InvalidRequestError, match="stop_token_ids"):
        await exact.complete(prompt, stop_token_ids=[10**6])


async def test_a_bias_on_text_goes_to_each_of_its_tokens(exact):
    reply = await exact.complete(letters(5), text_bias={"AB": 50}, max_tokens=40, seed=1, top_p=1, min_p=0)
    assert set(reply.text) == {"A", "B"}


async def test_a_processor_sees_the_tokens_so_far_and_decides(exact):
    def next_letter(tokens, logits):
        logits[tokens[-1] + 1] = np.inf
        return logits

    options = {"logits_processor": next_letter, "stop_when": lambda text: text.endswith("e"), "max_tokens": 9}
    async with ScriptedEngine("xxxxxxxx") as scripted:
        for engine in (exact, scripted):
            reply = await engine.complete("a", **options)
            assert (reply.text, reply.finish_reason) == ("bcde", "stop")


async def nothing(*arguments):
    pass


@pytest.mark.parametrize(
    "callback",
    [
        {"logits_processor": lambda tokens, logits: 1 / 0},
        {"logits_processor": lambda tokens, logits: None},
        {"logits_processor": lambda tokens, logits: logits[:5]},
        {"logits_processor": lambda tokens, logits: logits * np.nan},
        {"logits_processor": lambda tokens, logits: logits - np.inf},
        {"stop_when": sys.exit},
        {"stop_when": lambda text: np.ones(2)},
        {"stop_when": lambda text: nothing()},
    ],
)
async def test_a_bad_callback_ends_only_its_own_request(callback):
    async with ScriptedEngine("hello") as engine:
        bad, good = await gather(engine.complete("a", **callback), engine.complete("b"))
    assert isinstance(bad, CallboardError) and next(iter(callback)) in str(bad)
    assert good.text == "hello"


async def test_the_choices_of_a_scored_prompt_share_its_logprobs(exact):
    first, second = (await exact.complete(letters(9), echo=True, logprobs=3, n=2, max_tokens=1)).choices
    assert len(first.logprobs) == 10
    assert all(one is other for one, other in zip(first.logprobs[1:9], second.logprobs[1:9], strict=True))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("narrow", [lambda row: top_k_superset(row, 40), lambda row: nucleus(row, 0.9, 0)])
def test_one_logit_that_is_not_finite_is_noticed(bad, narrow):
    logits = np.zeros(5000, np.float32)
    logits[77] = bad
    with pytest.raises(NonFiniteLogitsError):
        narrow(logits)


@given(st.text("aab\nc", min_size=1, max_size=40), st.integers(1, 40), st.integers(0, 3), st.integers(0, 40))
async def test_dry_gives_what_the_library_does(exact, text, window, allowed, cut):
    vocabulary = exact._system.actors.ingress._runtime.preparer._writers._vocabulary
    tokens, breakers = list(text.encode()), ("\n", "cb")
    settings = SamplingSettings(
        dry_multiplier=0.8, dry_allowed_length=allowed, dry_sequence_breakers=breakers
    )
    ours, logits = Dry(settings, window, tokens[:cut], vocabulary.pieces), np.zeros(128, np.float32)
    for token in tokens[cut:]:
        ours.accept(token)
    ours.apply(logits)

    strings = (ctypes.c_char_p * 2)(*map(str.encode, breakers))
    theirs = llama.llama_sampler_init_dry(vocabulary.pointer, 0.8, 1.75, allowed, window, strings, 2)
    pointer = ctypes.cast(theirs, ctypes.c_void_p).value
    for token in tokens:
        library.sampler_accept(pointer, token)
    records = np.array([(token, 0, 0) for token in range(128)], "i4, f4, f4")
    library.sampler_apply(pointer, library.Candidates(records.ctypes.data, 128, -1, False))
    library.sampler_free(pointer)
    assert logits == pytest.approx(records["f1"], rel=1e-4)
