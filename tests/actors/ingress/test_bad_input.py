"""Bad input gets an error that names its cause. Much of it would end the process if it reached the library."""

import math
from types import MappingProxyType

import pytest
from gguf import GGUFReader, TokenType

from callboard import ContextOverflowError, Engine, InvalidRequestError, Limits, ModelError, OverloadedError
from callboard.engine.backend import Row
from callboard.engine.prepare.cutting import Markers
from callboard.protocols import Complete, Embed, Failed
from tests.conftest import EMBEDDING_MODEL, RERANK_MODEL
from tests.support.probes import Stop, events_until_ended, exact_engine, gather, letters, stepper_of
from tests.support.tiny_models import CONTEXT_LENGTH

pytestmark = pytest.mark.anyio

NESTED = {}
for _ in range(5000):
    NESTED = {"items": NESTED}
CIRCULAR = {}
CIRCULAR["a"] = CIRCULAR["b"] = CIRCULAR

REFUSED = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["a", ""]}, "empty"),
    ({"prompt": None}, "prompt"),
    ({"prompt": object()}, "object"),
    ({"prompt": [1, -1]}, "token id -1"),
    ({"prompt": [1, 10**6]}, "token id 1000000"),
    ({"prompt": [2**32 + 5]}, "token id 4294967301"),
    ({"prompt": ["a"] * 3000}, "limit is 2048"),
    ({"logit_bias": {10**6: 1}}, "logit_bias"),
    ({"logit_bias": {1: math.inf}}, "logit_bias"),
    *[
        ({name: value}, name)
        for name in ("temperature", "top_p", "repeat_penalty", "dry_base", "timeout")
        for value in (math.nan, math.inf, -1)
    ],
    ({"top_k": 2**40}, "top_k"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"prompt": ["a"] * 100, "n": 100}, "10000 choices"),
    ({"n": 0}, "`n`"),
    ({"n": 10**9}, "`n`"),
    ({"id_slot": 4}, "id_slot"),
    ({"mirostat": 3}, "mirostat"),
    ({"stop": ["a"] * 65}, "limit is 64"),
    ({"stop": "a" * 2000}, "limit of 1024"),
    ({"regex": "a" * 300_000}, "too large"),
    ({"json_schema": NESTED}, "nested"),
    ({"json_schema": CIRCULAR}, "nested"),
    ({"json_schema": {"maximum": math.nan}}, "finite"),
    ({"grammar": 'root ::= "a'}, "grammar"),
    ({"grammar": 'root ::= "a"', "ignore_eos": True}, "ignore_eos"),
]

EXTREME = [
    {"repeat_last_n": 2**31 - 1, "repeat_penalty": 1e6},
    {"repeat_last_n": -1, "repeat_penalty": 1e-6, "frequency_penalty": -1e6},
    {"dry_multiplier": 1e6, "dry_base": 1e6, "dry_penalty_last_n": 2**31 - 1, "dry_allowed_length": 0},
    {"dry_multiplier": 1, "dry_allowed_length": 2**31 - 1, "dry_sequence_breakers": ["", "\0", "é" * 200]},
    {"temperature": 1e-30},
    {"temperature": 1e6, "top_k": 2**31 - 1, "top_p": 0, "min_p": 1},
    {"typical_p": 0, "xtc_probability": 1, "xtc_threshold": 0},
    {"mirostat": 1, "mirostat_tau": 100, "mirostat_eta": 10},
    {"mirostat": 1, "mirostat_tau": 0, "temperature": 1e-5},
    {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 10},
    {"logit_bias": dict.fromkeys(range(256), -1e6), "logprobs": 100},
    {"seed": -(2**63)},
]


@pytest.fixture(scope="module")
async def exact(tiny, anyio_backend):
    async with exact_engine(tiny()) as engine:
        yield engine


async def test_refusals_name_the_cause_and_leave_a_running_request_alone(exact):
    innocent = {"prompt": "a", "max_tokens": 400, "temperature": 0}
    expected = await exact.complete(**innocent)
    async with exact.stream(**innocent) as stream:
        for options, cause in REFUSED:
            with pytest.raises(InvalidRequestError, match=cause):
                await exact.complete(**{"prompt": "a", **options})
        assert (await stream.reply()).text == expected.text


async def test_extreme_sampler_settings_still_sample(exact):
    for options in EXTREME:
        reply = await exact.complete("aaaaaa", max_tokens=12, ignore_eos=True, **options)
        assert len(reply.choices[0].tokens) == 12, options


async def test_a_misspelt_option_is_a_type_error(exact):
    with pytest.raises(TypeError, match="max_token"):
        await exact.complete("a", max_token=1)


async def test_an_overflow_gives_both_sizes_before_a_stream_opens(exact):
    with pytest.raises(ContextOverflowError, match=r"maximum context length is 2048 .* has 3000 tokens"):
        await exact.stream(prompt=letters(3000)).__aenter__()
    with pytest.raises(ContextOverflowError, match="at least"):
        await exact.complete("a" * 2_000_000)
    with pytest.raises(InvalidRequestError, match="bytes") as caught:
        await exact.complete("a" * 17_000_000)
    assert caught.value.code == "too_large"
    reply = await exact.complete(letters(2040), temperature=0)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 8)


async def test_positions_stay_within_the_trained_length(tiny):
    async with exact_engine(tiny(), ctx_size=2 * CONTEXT_LENGTH) as engine:
        with pytest.raises(ContextOverflowError, match=str(CONTEXT_LENGTH)):
            await engine.complete(letters(CONTEXT_LENGTH + 1))


async def test_the_most_slots_and_outputs_in_the_smallest_context(tiny):
    async with exact_engine(tiny(), slots=192, ctx_size=8) as engine:
        assert len((await engine.complete("ab", n=128, max_tokens=2)).choices) == 128
    async with exact_engine(tiny(), slots=192) as engine:
        reply = await engine.complete(
            [letters(9, seed) for seed in range(192)], echo=True, logprobs=0, max_tokens=1
        )
        assert {len(choice.logprobs) for choice in reply.choices} == {10}


async def test_detokenising_checks_ids(exact):
    for token in (-1, 10**6, 2**32):
        with pytest.raises(InvalidRequestError, match="token id"):
            await exact.detokenize([token])


def edited_copy(source, target, edit):
    target.write_bytes(source.read_bytes())
    reader = GGUFReader(target, "r+")
    edit(reader)
    reader.data.flush()
    return target


@pytest.mark.parametrize("splitter", ["gpt-4o", "exaone-moe"])
async def test_long_runs_do_not_overflow_the_stack_of_std_regex(tiny, splitter):
    async with exact_engine(tiny(splitter=splitter)) as engine:
        for run in ("a", " ", "!", "7", "\n", "/\n", "é", "a ", "한 "):
            text = run * 100_000
            assert await engine.detokenize(await engine.tokenize(text)) == text
        text = "a" * 2040 + "<|im_end|>" + "a" * 3000
        assert (await engine.tokenize("<|im_end|>"))[0] in await engine.tokenize(text)


async def test_a_vocabulary_without_byte_tokens_refuses_what_it_cannot_spell(tiny, tmp_path):
    def drop_byte_tokens(reader):
        types = reader.fields["tokenizer.ggml.token_type"]
        names = reader.fields["tokenizer.ggml.tokens"]
        for kind, name in zip(types.data[128:256], names.data[128:256], strict=True):
            types.parts[kind][0], names.parts[name][1] = 1, ord("1")

    async with exact_engine(edited_copy(tiny(spm=True), tmp_path / "spm.gguf", drop_byte_tokens)) as engine:
        assert await engine.tokenize("a b")
        with pytest.raises(InvalidRequestError, match="cannot spell"):
            await engine.tokenize("日")
        dry = {"prompt": "a b", "max_tokens": 2, "ignore_eos": True, "dry_multiplier": 1}
        assert (await engine.complete(**dry, dry_sequence_breakers=["\n", "a b"])).finish_reason == "length"
        assert (await engine.complete(**dry, dry_sequence_breakers=["a日"])).finish_reason == "length"


async def test_a_batch_past_the_limits_of_the_context_never_reaches_the_library(exact):
    backend = stepper_of(exact).backend
    traits = backend.traits
    for tokens, outputs in ((traits.max_batch + 1, 1), (traits.max_outputs + 1, traits.max_outputs + 1)):
        with pytest.raises(ValueError):
            backend.decode([Row(0, 0, letters(tokens), outputs)])


async def test_a_list_with_a_token_id_anywhere_is_one_prompt(exact):
    reply = await exact.complete(["x", 121, "z"], echo=True, max_tokens=0)
    assert [choice.text for choice in reply.choices] == ["xyz"]


@pytest.mark.parametrize("damage", ["missing", "empty", "text", "cut in the header", "cut in the weights"])
async def test_a_missing_or_damaged_model(tiny, tmp_path, damage):
    whole, path = tiny().read_bytes(), tmp_path / "model.gguf"
    contents = {
        "empty": b"",
        "text": b"<html>" * 99,
        "cut in the header": whole[:500],
        "cut in the weights": whole[:-9999],
    }
    if damage in contents:
        path.write_bytes(contents[damage])
    with pytest.raises(ModelError, match=r"model\.gguf"):
        await Engine(path).start()


@pytest.mark.parametrize(
    "setting",
    [
        {"slots": 0},
        {"slots": 300},
        {"ctx_size": 2**40},
        {"threads": 0},
        {"step_budget": math.nan},
        {"cache_type": "q3"},
    ],
    ids=str,
)
def test_bad_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Engine(**setting)


@pytest.mark.slow
async def test_a_task_that_the_model_cannot_do(exact):
    for call in (exact.embed(["a"]), exact.rerank("a", ["b"]), exact.infill("a", "b")):
        with pytest.raises(InvalidRequestError, match="cannot") as caught:
            await call
        assert caught.value.code == "unsupported"
    for model in (EMBEDDING_MODEL, RERANK_MODEL):
        async with Engine(model, threads=1) as engine:
            with pytest.raises(InvalidRequestError, match="cannot generate"):
                await engine.complete("a")


async def test_a_full_queue_and_a_capped_priority(tiny):
    async with exact_engine(tiny(), slots=1, limits=Limits(max_queue=3, min_priority=-1)) as engine:
        stop = Stop(stepper_of(engine).backend, "decode")
        async with engine.stream(prompt=["a", "b", "c"], max_tokens=1) as stream:
            with pytest.raises(OverloadedError, match="at most 3"):
                await engine.complete("d")
            stop.resume()
            await stream.reply()
        allowed, refused = await gather(*(engine.complete("d", max_tokens=1, priority=p) for p in (-1, -2)))
        assert allowed.finish_reason == "length"
        assert "priority" in str(refused)


async def test_a_channel_survives_what_is_not_a_request(exact):
    async with exact.connect() as channel:
        await channel.send(Complete(id="a", prompt="a", max_tokens=300, temperature=0))
        for message in (Complete(id="a", prompt="b"), {"type": "complete"}, Embed(id=[], inputs=[])):
            await channel.send(message)
        events = await events_until_ended(channel, "a")
    assert [type(event) for event in events[None]] == [Failed] * 3
    assert events["a"][-1].usage.completion_tokens == 300


@pytest.mark.parametrize("spm", [False, True])
@pytest.mark.parametrize("phrase", ["the end <|im_end|> of it<|im_start|>a <b> c", "in the  rain "])
async def test_cutting_a_long_text_at_control_tokens_or_words_changes_no_token(tiny, spm, phrase):
    async with exact_engine(tiny(spm=spm)) as engine:
        text = phrase * 1000
        whole = engine._system.actors.ingress._runtime.preparer._vocabulary._tokenize(text, True, True)
        assert await engine.tokenize(text, add_special=True) == whole


@pytest.mark.parametrize("phrase", ["he x. ", "x hehe", "he", "<he>", "[<s>]"])
async def test_text_full_of_special_tokens_reaches_the_library_in_pieces(tiny, tmp_path, phrase):
    """The library takes quadratic time over them, and not all are in brackets: Gemma has runs of newlines."""

    def make_he_special(reader):
        types = reader.fields["tokenizer.ggml.token_type"]
        types.parts[types.data[257]][0] = TokenType.USER_DEFINED

    async with exact_engine(edited_copy(tiny(spm=True), tmp_path / "spm.gguf", make_he_special)) as engine:
        vocabulary, lengths = engine._system.actors.ingress._runtime.preparer._vocabulary, []
        real = vocabulary._tokenize
        vocabulary._tokenize = lambda text, *flags: lengths.append(len(text)) or real(text, *flags)
        text = phrase * (9000 // len(phrase))
        assert await engine.tokenize(text) == real(text, False, True)
        assert len(lengths) == 2


def test_a_cut_leaves_a_special_token_the_space_that_it_swallows():
    text = "word \n<mask>" * 3000
    assert {text[cut : cut + 8] for cut in Markers({"<mask>": True}).cuts(text)} == {" \n<mask>"}


async def test_a_chat_that_cannot_fit_is_not_even_rendered(exact):
    parts = [{"type": "text", "text": "a" * 1000}] * 1000
    for messages in ([{"role": "user", "content": "a"}] * 3000, [{"role": "user", "content": parts}]):
        with pytest.raises(ContextOverflowError, match="at least"):
            await exact.chat(messages)


async def test_any_mapping_or_sequence_will_do(exact):
    assert (await exact.complete(range(97, 100), max_tokens=1)).usage.prompt_tokens == 3
    assert "hi" in await exact.apply_template([MappingProxyType({"role": "user", "content": "hi"})])


@pytest.mark.parametrize(
    "limit", [{"max_queue": 1e4}, {"max_choices": 0}, {"max_send_seconds": math.nan}], ids=str
)
def test_bad_limits(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        Limits(**limit)
