"""Requests as people send them, good and bad."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Engine, InvalidRequestError, Limits
from callboard.actors.ingress.http.api import _POSTS
from callboard.protocols import ModelInfo
from callboard.protocols.checking import MAX_CONTAINERS, plain
from callboard.protocols.decoding import decode_object
from callboard.protocols.dialects.fields import Body
from callboard.protocols.dialects.translation import Context
from tests.support.http_clients import QUESTION, clients_of

PLAIN = {"prompt": 'café "[{\\', "max_tokens": 4, "temperature": 0}
TEXT = json.dumps(PLAIN, ensure_ascii=False, indent=1)
CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
VALID = {"prompt": "a", "messages": QUESTION, "input": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
async def api(anyio_backend, tiny):
    limits = Limits(max_body_bytes=100_000, max_json_depth=10)
    async with Engine(tiny(), slots=2, threads=1, limits=limits) as engine, clients_of(engine) as clients:
        yield clients


def saying(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.anyio
async def test_every_ordinary_spelling_gives_the_same_text(api):
    async def text(content=TEXT, path=COMPLETIONS, **headers):
        response = await api.http.post(path, content=content, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["text"]

    async def in_pieces():
        for byte in TEXT.encode():
            yield bytes([byte])

    nulls = dict.fromkeys(
        ["stop", "logprobs", "n", "stream", "stream_options", "suffix", "logit_bias", "timeout"]
    )
    expected = await text()
    for content in (
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n") + "\r\n",
        in_pieces(),
        json.dumps(PLAIN | nulls | {"never_heard_of": {"it": 1}, "best_of": 1, "dynatemp_range": 0.0}),
        json.dumps(PLAIN | {"max_tokens": 4.0, "temperature": "0", "stream": "false"}),
        json.dumps(PLAIN | {"padding": "[" * 50_000}),
    ):
        assert await text(content) == expected
    for path in ("/completions", "/v1/completions/", "/v1//completions", "/v1/v1/completions?x=1"):
        assert await text(path=path) == expected
    assert await text(**{"content-type": "application/x-www-form-urlencoded"}) == expected


@pytest.mark.anyio
async def test_a_body_that_is_not_a_json_object_is_a_400_that_says_why(api):
    for content, cause in [
        (b"", "empty"),
        (b'{"prompt": "a",}', 'near \'{"prompt": "a",}\''),
        (b'{"prompt": "a', "Unterminated"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "not finite"),
        (b'{"prompt": "a", "top_p": -Infinity}', "not finite"),
        (b'{"prompt": "a", "top_p": 1e999}', "not finite"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "too many digits"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"a":' + b"[" * 50_000, "nested more than 10"),
    ]:
        response = await api.http.post(COMPLETIONS, content=content)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), (
            response.text
        )


@pytest.mark.anyio
async def test_a_bad_field_is_a_400_under_the_clients_name_for_it(api):
    for path, fields, cause in [
        (COMPLETIONS, {"prompt": None}, "`prompt` is required"),
        (COMPLETIONS, {"prompt": [1, 99999]}, "token id 99999"),
        (COMPLETIONS, {"prompt": [["1"]]}, "`prompt[0][0]`"),
        (COMPLETIONS, {"temperature": "nan"}, "`temperature`"),
        (COMPLETIONS, {"repetition_penalty": 0}, "`repetition_penalty`"),
        (COMPLETIONS, {"best_of": 3}, "`best_of`"),
        (COMPLETIONS, {"logit_bias": {"Hello": "up"}}, "`logit_bias`"),
        (COMPLETIONS, {"guided_json": "{"}, "`guided_json` is refused"),
        (COMPLETIONS, {"timeout": 0}, "`timeout`"),
        (COMPLETIONS, {"priority": "high"}, "`priority`"),
        (COMPLETIONS, {"sse_ping_interval": 10**400}, "`sse_ping_interval`"),
        (COMPLETIONS, {"tenant": 7}, "`tenant`"),
        ("/completion", {"n_cmpl": 500}, "`n_cmpl`"),
        ("/completion", {"n_predict": "many"}, "`n_predict`"),
        ("/completion", {"n_probs": 101}, "`n_probs`"),
        ("/completion", {"id_slot": 2}, "`id_slot`"),
        ("/completion", {"lora": [{"id": 0}]}, "`lora`"),
        ("/completion", {"samplers": ["temperature", "top_k"]}, "`samplers`"),
        ("/infill", {"input_suffix": "a"}, "`input_prefix` is required"),
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        (CHAT, {"max_completion_tokens": -5}, "`max_completion_tokens`"),
        (CHAT, {"top_logprobs": 2}, "`top_logprobs` needs"),
        (CHAT, {"functions": [{"name": "f"}]}, "`functions`"),
        (CHAT, {"response_format": {"type": "yaml"}}, "`response_format` has type 'yaml'"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {}}},
            "json_schema.schema` is required",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": {"type": "egg"}}},
            "`response_format` cannot be enforced",
        ),
        (CHAT, {"messages": saying({"type": "image_url"})}, "cannot see images"),
        (
            MESSAGES,
            {"system": "a", "messages": saying({"type": "document"})},
            "`messages[0].content[0]` has type",
        ),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "`stop_sequences`"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`tools[0]`"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        (MESSAGES, {"n": 2}, "`n`"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        (RESPONSES, {"input": saying({"type": "input_file"})}, "`input[0].content[0]` has type"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "`tool_choice` has type 'web_search'"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]},
            "tools[1].name",
        ),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        (RESPONSES, {"truncation": "middle"}, "`truncation`"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -5}}, "`thinking.budget_tokens`"),
        ("/v1/classify", {"labels": []}, "`labels`"),
    ]:
        own = {key: value for key, value in VALID.items() if (path, key) != (RESPONSES, "prompt")}
        assert cause in await api.refusal(path, **own | fields | {"stream": True}), (path, fields)


@pytest.mark.anyio
async def test_an_error_has_the_path_in_the_clients_own_request(api):
    unusable = {"type": "object", "properties": {"a": {"$ref": "elsewhere.json"}}}
    function = {"type": "function", "name": "f", "parameters": unusable}
    image = {"role": "system", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for route, fields, path in [
        (CHAT, {"messages": [{"role": "wizard"}]}, "messages[0].role"),
        (CHAT, {"guided_regex": "(a"}, "guided_regex"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "response_format"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        ("/v1/classify", {"labels": ["a", ""]}, "labels[1]"),
        (RESPONSES, {"instructions": "a", "input": [image]}, "input[0].content[0]"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}, function], "tool_choice": "required"},
            "tools[1].parameters",
        ),
        (
            MESSAGES,
            {"tools": [{"name": "f", "input_schema": unusable}], "tool_choice": {"type": "any"}},
            "tools[0].input_schema",
        ),
    ]:
        own = {key: value for key, value in VALID.items() if key != "prompt"}
        error = (await api.http.post(route, json=own | fields)).json()["error"]
        assert error["message"].startswith(f"`{path}` "), error
        assert route == MESSAGES or error["param"] == path


@pytest.mark.anyio
async def test_a_body_past_the_limit_is_a_413_with_or_without_a_length(api):
    async def without_length():
        for _ in range(40):
            yield b" " * 50_000

    for content in (b" " * 2_000_000, without_length()):
        response = await api.http.post(MESSAGES, content=content)
        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.anyio
async def test_wrong_routes_and_methods_get_json_errors(api):
    missing = await api.http.post("/v1/images/generations", json={"prompt": "a"})
    assert (missing.status_code, "/v1/images/generations" in missing.json()["error"]["message"]) == (
        404,
        True,
    )
    wrong = await api.http.get("/completion")
    assert (wrong.status_code, wrong.headers["allow"], wrong.json()["error"]["code"]) == (405, "POST", 405)
    assert (await api.http.head("/v1/health/")).status_code == 200


def json_values(keys, scalars):
    nested = lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4)  # noqa: E731
    return st.recursive(scalars, nested, max_leaves=10)


def depth_of(value):
    inside = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inside), default=0) if isinstance(value, dict | list) else 0


AWKWARD = st.text('"\\[]{}é', max_size=5)


@given(json_values(AWKWARD, AWKWARD))
def test_depth_is_counted_outside_strings_only(value):
    data, depth = json.dumps({"a": [value]}).encode(), 2 + depth_of(value)
    assert decode_object(data, Limits(max_json_depth=depth)) == {"a": [value]}
    with pytest.raises(InvalidRequestError, match="nested"):
        decode_object(data, Limits(max_json_depth=depth - 1))


@given(st.lists(st.sampled_from(["\ud83e", "\udd14", "\\", "ud83e", "udd14", "é"]), max_size=6).map("".join))
def test_half_a_character_becomes_the_replacement_character(text):
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert plain(decode_object(json.dumps({text: text}).encode(), Limits()), Limits()) == {mended: mended}


def test_a_flood_of_containers_is_refused_undecoded():
    with pytest.raises(InvalidRequestError, match="arrays and objects"):
        decode_object(b'{"a":[' + b"[]," * MAX_CONTAINERS, Limits())


def test_punctuation_in_long_strings_counts_for_nothing():
    value = {"a": ['[{:"' * 100_001, "x", "[" * 300_000]}
    assert decode_object(json.dumps(value).encode(), Limits(max_json_depth=2)) == value


WORDS = st.sampled_from(
    """messages input prompt system content role type text tools tool_choice name stop logit_bias samplers n suffix
    response_format json_schema schema format output_config thinking reasoning documents query input_extra logprobs
    user assistant function tool_use tool_result function_call include stream_options n_predict
    namespace custom allowed_tools image input_image document source output function_call_output
    structured_outputs json ebnf prompt_cache_options prewarm context_management edits keep clear_thinking thread
    configuration_update add remove replace definition reference effort clear_at allowed_callers""".split()  # noqa: SIM905
)
MODEL = ModelInfo(
    name="m", tasks=[], memory="none", slots=1, ctx_size=8, max_length=8, vocab_size=8, embedding_size=8
)


@settings(max_examples=max(300, settings().max_examples))
@given(
    st.dictionaries(WORDS, json_values(WORDS, WORDS | st.none() | st.booleans() | st.integers()), max_size=2)
)
def test_any_body_is_translated_or_refused(fields):
    valid = {
        "messages": QUESTION,
        "input": "a",
        "content": "a",
        "query": "a",
        "texts": ["a"],
        "tokens": [1],
        "labels": ["a"],
    }
    for name, kind in _POSTS.items():
        prompts = (
            {} if name.startswith("responses") else {"prompt": "a", "input_prefix": "a", "input_suffix": "a"}
        )
        try:
            translation = kind(Body(valid | prompts | fields), Context("id", MODEL, 0, float))
        except InvalidRequestError as error:
            assert fields, error
        else:
            assert translation.request.id == "id"
