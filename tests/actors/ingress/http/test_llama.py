"""llama-server's own routes."""

import anyio
import pytest

from callboard import Engine
from tests.support import reference
from tests.support.http_clients import QUESTION, clients_of

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def api(engine):
    async with clients_of(engine) as clients:
        yield clients


@pytest.fixture(scope="module")
async def coder(anyio_backend, tiny):
    async with Engine(tiny(fim=True), slots=4, threads=1) as engine, clients_of(engine) as clients:
        yield clients


@pytest.mark.parametrize("singles", [0, 6])
async def test_nine_pinned_groups_all_finish(api, singles):
    answers = []

    async def ask(**options):
        answers.append(await api.post("/completion", prompt="Hello", n_predict=4, **options))

    async with anyio.create_task_group() as tasks:
        for number, slot in enumerate([0, 3, 2, 1, 0, 3, 2, 1, 0]):
            tasks.start_soon(lambda slot=slot: ask(n_cmpl=3, id_slot=slot))
            if number < singles:
                tasks.start_soon(ask)
    groups = [answer for answer in answers if isinstance(answer, list)]
    assert [[result["index"] for result in group] for group in groups] == [[0, 1, 2]] * 9
    assert len(answers) == 9 + singles


async def test_tokens_go_there_and_back(api):
    for text, tokens in reference.TOKENIZED.items():
        assert await api.post("/tokenize", content=text) == {"tokens": tokens, "count": len(tokens)}
        assert await api.post("/detokenize", tokens=tokens) == {"content": text}
    pieces = [
        each["piece"] for each in (await api.post("/tokenize", content="a 日", with_pieces=True))["tokens"]
    ]
    assert pieces[0] == "a"
    assert bytes(byte for piece in pieces[1:] for byte in piece).decode() == " 日"
    assert (await api.post("/apply-template", messages=QUESTION))["prompt"].endswith(
        "<|im_start|>assistant\n"
    )


async def test_the_server_describes_itself(api):
    assert (await api.http.get("/health")).json() == {"status": "ok"}
    props = (await api.http.get("/props")).json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 2048)
    assert "<|im_start|>" in props["chat_template"]
    assert [slot["id"] for slot in (await api.http.get("/slots")).json()] == [0, 1, 2, 3]
    metrics = await api.http.get("/metrics")
    assert metrics.headers["content-type"].startswith("text/plain")
    assert "vllm:num_requests_waiting 0.0" in metrics.text


async def test_a_stream_has_progress_then_tokens_then_the_result(coder):
    options = {"prompt": "q" * 300, "n_predict": 6, "temperature": 0, "n_probs": 2, "cache_prompt": False}
    whole = await coder.post("/completion", return_tokens=True, **options)
    *chunks, last = await coder.events("/completion", return_progress=True, timings_per_token=True, **options)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["total"] == whole["tokens_evaluated"] == 300
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert [entry["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    assert (chunks[-1]["timings"]["prompt_n"], chunks[-1]["timings"]["predicted_n"]) == (300, 6)
    assert (last["stop"], last["stop_type"], last["timings"]["predicted_n"]) == (True, "limit", 6)


async def test_stop_types(coder):
    result = await coder.post(
        "/completion", prompt="x", logit_bias=[[ord("!"), 100]], stop=["!!"], grammar=""
    )
    assert (result["stop_type"], result["stopping_word"], result["content"]) == ("word", "!!", "")
    assert (await coder.post("/completion", prompt="x", choice=["yes"], n_predict=-1))["stop_type"] == "eos"


async def test_samplers_and_bans_shape_the_text(coder):
    async def tokens(**options):
        result = await coder.post(
            "/completion", prompt="x", n_predict=12, seed=1, return_tokens=True, **options
        )
        return result["tokens"]

    greedy = await tokens(temperature=0)
    assert await tokens(top_k=1, samplers=["top_k", "temperature"]) == greedy
    assert await tokens(top_k=1, samplers=["temperature"]) != greedy
    assert greedy[0] not in await tokens(temperature=0, logit_bias=[[greedy[0], False]])


async def test_infill_takes_what_editors_send(coder):
    editor = {
        "input_prefix": "def f():\n",
        "prompt": "  re",
        "input_suffix": "\nf()",
        "input_extra": [{"filename": "g.py", "text": "g = 1", "time": [12, 34]}],
        "samplers": ["top_k", "top_p", "infill"],
        "id_slot": 0,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/cache_n", "tokens_evaluated", "no/such"],
    }
    warm = await coder.post("/infill", n_predict=0, **editor)
    assert (warm["content"], set(warm)) == ("", {"content", "timings/cache_n", "tokens_evaluated"})
    results = await coder.post("/infill", n_predict=8, n_cmpl=2, top_k=1, **editor)
    extra = [{"filename": "g.py", "text": "g = 1"}]
    expected = await coder.engine.infill("def f():\n  re", "\nf()", extra=extra, max_tokens=8, temperature=0)
    assert [result["content"] for result in results] == [expected.text] * 2
    assert results[0]["timings/cache_n"] >= warm["tokens_evaluated"] - 1


async def test_a_suffix_makes_a_completion_an_infill(coder, api):
    options = {"max_tokens": 8, "temperature": 0}
    filled = await coder.post("/v1/completions", prompt="a", suffix="c", **options)
    spelt_out = await coder.engine.complete("<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>", **options)
    assert filled["choices"][0]["text"] == spelt_out.text
    assert "cannot fill in the middle" in await api.refusal("/v1/completions", prompt="a", suffix="c")


async def test_n_indent_ends_a_choice_where_the_block_does(coder):
    # This grammar never ends, so only a cancel stops it before the context is full.
    options = {"input_prefix": "a", "input_suffix": "b", "n_indent": 2, "regex": r"x\n  y\n z{9000}"}
    whole = await coder.post("/infill", **options)
    chunks = await coder.events("/infill", **options)
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == "x\n  y\n "
    assert (whole["stop_type"], whole["truncated"]) == ("limit", False)
