"""Responses have the shapes that Open Responses requires, and messages have Anthropic's stop reasons."""

import time

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from callboard.testing import ScriptedEngine, tool_call
from tests.support.http_clients import QUESTION, WEATHER_SCHEMA, app_of

pytestmark = pytest.mark.anyio

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


async def both_ways(api, **body):
    *_, last = await api.events(RESPONSES, input=QUESTION, **body)
    return await api.post(RESPONSES, input=QUESTION, **body), last["response"]


async def test_a_response_reports_the_defaults_that_applied():
    began = int(time.time())
    async with app_of(ScriptedEngine("Fine.")) as api:
        defaults = (await api.http.get("/props")).json()["default_generation_settings"]["params"]
        replies = await both_ways(api)
        cut, _ = await both_ways(api, max_output_tokens=1)
    expected = {
        **{
            name: defaults[name] for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")
        },
        **dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")),
        "top_logprobs": 0,
        "background": False,
        "service_tier": "default",
        "text": {"format": {"type": "text"}},
    }
    for reply in replies:
        assert {name: reply[name] for name in expected} == expected
        assert began <= reply["created_at"] <= reply["completed_at"] <= time.time()
    assert (cut["status"], cut["completed_at"]) == ("incomplete", None)


async def test_a_response_repeats_sparse_and_loose_settings_in_full():
    sent = {
        "temperature": "0.5",
        "parallel_tool_calls": "false",
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low", "format": {"type": "json_schema", "name": "n", "schema": {}}},
        "tools": [{"type": "web_search"}, {"type": "function", "name": "f"}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
        "prompt_cache_key": "k",
    }
    form = {"type": "json_schema", "name": "n", "description": None, "schema": None, "strict": False}
    expected = {
        "temperature": 0.5,
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": None},
        "text": {"verbosity": "low", "format": form},
        "tools": [
            {"type": "function", "name": "f", "description": None, "parameters": None, "strict": False}
        ],
        "tool_choice": sent["tool_choice"] | {"mode": "auto"},
        "prompt_cache_key": "k",
    }
    async with app_of(ScriptedEngine("7")) as api:
        for reply in await both_ways(api, **sent):
            assert {name: reply[name] for name in expected} == expected


async def test_reasoning_streams_in_the_events_that_both_specifications_have():
    async with app_of(ScriptedEngine("<think>Hm.</think>Rome.")) as api:
        events = await api.events(RESPONSES, input=QUESTION)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    thinking = [event for event in events if "reasoning" in event["type"]]
    assert list(dict.fromkeys(event["type"] for event in thinking)) == [
        f"response.reasoning_summary_{kind}"
        for kind in ("part.added", "text.delta", "text.done", "part.done")
    ]
    item = events[-1]["response"]["output"][0]
    streamed = "".join(event.get("delta", "") for event in thinking)
    assert streamed == item["summary"][0]["text"] == item["content"][0]["text"] == "Hm."


async def stop_reasons(api, **body):
    whole = await api.post(MESSAGES, messages=QUESTION, **body)
    *_, ending, _ = await api.events(MESSAGES, messages=QUESTION, **body)
    return {whole["stop_reason"], ending["delta"]["stop_reason"]}


async def test_a_full_context_is_told_from_max_tokens():
    async with app_of(ScriptedEngine("word " * 200, ctx_size=256)) as api:
        assert await stop_reasons(api, max_tokens=5) == {"max_tokens"}
        assert await stop_reasons(api, max_tokens=5000) == {"model_context_window_exceeded"}


async def test_a_failed_schema_check_is_told_from_max_tokens():
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    config = {"format": {"type": "json_schema", "schema": unique}}
    async with app_of(ScriptedEngine("[1, 1]")) as api:
        assert await stop_reasons(api, output_config=config) == {"schema_enforcement_failed"}
        assert await stop_reasons(api, output_config=config, max_tokens=2) == {"max_tokens"}
    schema = WEATHER_SCHEMA | {"properties": {"city": unique}}
    async with app_of(ScriptedEngine(tool_call("f", {"city": [1, 1]}))) as api:
        tools = [{"name": "f", "input_schema": schema, "strict": True}]
        assert await stop_reasons(api, tools=tools) == {"schema_enforcement_failed"}
