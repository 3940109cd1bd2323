"""A field that changes the answer is honoured or refused, and a hint changes nothing."""

import json
import math

import pytest

from callboard.testing import ScriptedEngine, tool_call
from tests.support.http_clients import QUESTION, WEATHER_SCHEMA, app_of
from tests.support.sites import recording

pytestmark = pytest.mark.anyio

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ASKING = {
    CHAT: {"messages": QUESTION},
    COMPLETIONS: {"prompt": "Hi"},
    MESSAGES: {"messages": QUESTION},
    RESPONSES: {"input": QUESTION},
    "/completion": {"prompt": "Hi"},
}
COUNTERS = {MESSAGES: "/v1/messages/count_tokens", RESPONSES: "/v1/responses/input_tokens"}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Sales rose."}}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": WEATHER_SCHEMA, **fields}


def saying(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize("path", ASKING)
async def test_each_spelling_of_a_constraint_is_enforced(path):
    schema, grammar = {"enum": [7]}, 'root ::= "7"'
    spellings = [
        {"ebnf": grammar},
        {"ebnf": grammar, "grammar": grammar},
        {"json_schema": json.dumps(schema)},
        {"guided_json": schema},
        {"guided_grammar": grammar},
        {"guided_regex": "7"},
        {"guided_choice": ["7"]},
        {"structured_outputs": {"json": json.dumps(schema)}},
        {"structured_outputs": {"grammar": grammar}},
        {"structured_outputs": {"regex": "7", "json": None, "disable_any_whitespace": False}},
        {"structured_outputs": {"choice": ["7"]}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]
    async with app_of(ScriptedEngine("7")) as api:
        for fields in spellings:
            assert '"7"' in json.dumps(await api.post(path, **ASKING[path], **fields))
        assert "not both" in await api.refusal(path, **ASKING[path], grammar=grammar, ebnf='root ::= "8"')
    async with app_of(ScriptedEngine("x")) as api:
        for fields in [*spellings, {"structured_outputs": {"json_object": True}}]:
            text = (await api.http.post(path, json=ASKING[path] | fields)).text
            assert '"x"' not in text.replace("'x'", ""), fields


@pytest.mark.parametrize("path", ASKING)
async def test_options_of_other_servers_are_refused_by_name(path):
    async with app_of(ScriptedEngine("Fine.")) as api:
        for name, value in {
            "allowed_token_ids": [1],
            "bad_words": ["Fine"],
            "structural_tag": "{}",
            "structured_outputs": {"structural_tag": "{}"},
            "stop_regex": "F.ne",
            "no_stop_trim": True,
            "skip_special_tokens": False,
            "custom_logit_processor": "x",
            "lora_path": "sql",
            "grammar_lazy": True,
            "add_special_tokens": path != COMPLETIONS,
        }.items():
            if (path, name) != ("/completion", "add_special_tokens"):
                assert f"`{name}" in await api.refusal(path, **ASKING[path], **{name: value})


async def test_what_the_sdks_ask_of_a_server_is_refused_by_name_also_in_a_count():
    image = {"type": "image", "source": {"data": "AA"}, "transformations": {"oversized_image": "error"}}
    async with app_of(ScriptedEngine("Fine.")) as api:
        for path, fields, name in [
            (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "`thread`"),
            (MESSAGES, {"compaction": {"type": "summarize"}}, "`compaction`"),
            (MESSAGES, {"resumption": {"type": "enabled", "token": "t"}}, "`resumption.token`"),
            (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "`output_config.task_budget`"),
            (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0]`"),
            (
                MESSAGES,
                {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
                "edits[0]`",
            ),
            (
                MESSAGES,
                {"messages": saying(DOCUMENT | {"citations": {"enabled": True}})},
                "citations.enabled`",
            ),
            (MESSAGES, {"messages": saying(image)}, "oversized_image`"),
            (MESSAGES, {"tools": [{"name": "f", "allowed_callers": ["code"]}]}, "`tools[0].allowed_callers`"),
            (RESPONSES, {"tools": [function("f", allowed_callers=["programmatic"])]}, "allowed_callers`"),
            (RESPONSES, {"tools": [{"type": "file_search"}]}, "'file_search'"),
            (RESPONSES, {"tools": [{"type": "mcp"}]}, "'mcp'"),
            (RESPONSES, {"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
            (RESPONSES, {"reasoning": {"experimental": {"persistent": {}}}}, "`reasoning.experimental`"),
            (RESPONSES, {"personality": "friendly"}, "`personality`"),
            (RESPONSES, {"input": [*QUESTION, {"type": "compaction_trigger"}]}, "`input[1]`"),
            (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "`input[0]`"),
            (RESPONSES, {"documents": [{"text": "a"}]}, "`documents`"),
        ]:
            for route in (path, COUNTERS[path]):
                assert name in await api.refusal(route, **ASKING[path] | fields), fields


async def test_hints_change_nothing():
    openai = {
        "prompt_cache_key": "k",
        "prompt_cache_options": {"mode": "explicit", "prewarm": False},
        "service_tier": "flex",
        "safety_identifier": "u",
        "store": False,
    }
    hints = {
        CHAT: openai | {"verbosity": "low", "bad_words": [], "skip_special_tokens": True, "grammar": ""},
        RESPONSES: openai
        | {
            "include": ["reasoning.encrypted_content"],
            "text": {"verbosity": "low"},
            "reasoning": {"summary": "auto", "context": "all_turns"},
            "tools": [{"type": "web_search"}, {"type": "image_generation"}],
        },
        MESSAGES: {
            "thread": {"type": "create"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "speed": "fast",
            "metadata": {"user_id": "u"},
        },
    }
    engine, prompts = recording("Fine.")
    async with app_of(engine) as api:
        await api.post(CHAT, messages=QUESTION)
        for path, fields in hints.items():
            assert "Fine." in json.dumps(await api.post(path, **ASKING[path], **fields))
    assert prompts == prompts[:1] * 4


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_prewarm_only_fills_the_cache(path):
    warm = ASKING[path] | {"prompt_cache_options": {"prewarm": True}, "max_tokens": 9, "min_tokens": 2}
    async with app_of(ScriptedEngine("Fine.")) as api:
        reply = await api.post(path, **warm)
        after = (await api.post(CHAT, messages=QUESTION))["usage"]
        *_, last = await api.events(path, **warm)
    assert reply["usage"]["total_tokens"] == after["prompt_tokens"]
    assert after["prompt_tokens_details"]["cached_tokens"] == after["prompt_tokens"] - 1
    if path == RESPONSES:
        assert (reply["status"], reply["output"], last["type"]) == ("completed", [], "response.completed")


async def test_anthropics_nested_fields_reach_the_prompt():
    history = [
        *saying(DOCUMENT | {"context": "From 1999."}),
        {"role": "system", "content": "Only once.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        *saying({"type": "tool_result", "tool_use_id": "a", "content": "No file", "status": "failed"}),
        {"role": "system", "content": "Just now.", "clear_at": "next_user_message"},
    ]
    tools = [{"name": "f", "input_schema": WEATHER_SCHEMA, "input_examples": [{"city": "Tromso"}]}]
    engine, prompts = recording("Fine.")
    async with app_of(engine) as api:
        await api.post(MESSAGES, messages=history, tools=tools)
    assert all(words in prompts[0] for words in ("From 1999.", "Error: No file", "Just now.", "Tromso"))
    assert "Only once." not in prompts[0]


async def test_a_configuration_update_changes_the_tools_and_the_format():
    def updating(**change):
        return [*QUESTION, {"type": "configuration_update", **change}]

    def named(name):
        return {"type": "function", "name": name}

    tools = [function("alpha"), function("beta")]
    engine, prompts = recording("7")
    async with app_of(engine) as api:
        for change, offered in [
            ({"add": [{"definition": function("gamma")}], "remove": [named("alpha")]}, ["beta", "gamma"]),
            ({"add": [{"definition": function("alpha")}]}, ["alpha", "beta"]),
            ({"replace": [{"reference": named("beta")}]}, ["beta"]),
            ({"replace": []}, []),
        ]:
            await api.post(RESPONSES, input=updating(tools=change), tools=tools)
            assert [name for name in ("alpha", "beta", "gamma") if name in prompts[-1]] == offered
        form = {"type": "json_schema", "name": "n", "schema": {"enum": [8]}}
        refused = await api.http.post(RESPONSES, json={"input": updating(text={"format": form})})
        assert "breaks the request's constraint" in refused.text
        await api.post(RESPONSES, input=updating(text={"format": {"type": "text"}}), text={"format": form})
        endless = updating(tools={"remove": [named("alpha")] * 2000})
        assert (await api.http.post(RESPONSES, json={"input": endless})).status_code == 413


@pytest.mark.parametrize("limit", [{"max_generation_time": 0.01}, {"t_max_predict_ms": 10}])
async def test_a_time_limit_ends_the_answer_under_either_name(limit):
    async with app_of(ScriptedEngine("On and on. ", token_delay=0.001)) as api:
        reply = await api.post("/v1/completions", prompt="a", ignore_eos=True, max_tokens=20_000, **limit)
    assert reply["choices"][0]["finish_reason"] == "length" and reply["usage"]["completion_tokens"] < 20_000


async def test_a_custom_tools_regex_is_enforced():
    tool = {"type": "custom", "name": "dial", "format": {"syntax": "regex", "definition": r"\d{3}"}}
    replies = [tool_call("dial", {"input": text}) for text in ("112", "112a")]
    async with app_of(ScriptedEngine(replies)) as api:
        (call,) = (await api.post(RESPONSES, input=QUESTION, tools=[tool]))["output"]
        refused = await api.http.post(RESPONSES, json={"input": QUESTION, "tools": [tool]})
    assert call["input"] == "112"
    assert "breaks the request's constraint" in refused.text


async def test_an_embedding_is_never_of_another_kind_than_was_asked_for():
    async with app_of(ScriptedEngine(task="embed")) as api:
        for name, value in {
            "input_type": "clustering",
            "task": "retrieval.query",
            "prompt_name": "clustering",
            "output_dimension": 300,
            "embedding_types": ["int8"],
            "add_special_tokens": False,
        }.items():
            assert f"`{name}`" in await api.refusal("/v1/embeddings", input="a", **{name: value})
        lengths = [
            math.hypot(*(await api.post("/v1/embeddings", input="a a b", **fields))["data"][0]["embedding"])
            for fields in ({"input_type": "", "user": "u"}, {"normalize": False})
        ]
    assert lengths[0] == pytest.approx(1) and lengths[1] > 2


async def test_a_ranking_honours_its_count_and_scale():
    asking = {"query": "a b", "documents": ["a", "a b"]}
    async with app_of(ScriptedEngine(task="rerank")) as api:
        assert "`instruct`" in await api.refusal("/v1/rerank", **asking, instruct="By date")
        (raw,) = (await api.post("/v1/rerank", **asking, top_k=1))["results"]
        scaled, _ = (await api.post("/v1/rerank", **asking, raw_scores=False))["results"]
    assert scaled["relevance_score"] == pytest.approx(1 / (1 + math.exp(-raw["relevance_score"])))
