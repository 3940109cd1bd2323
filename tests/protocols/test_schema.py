"""The JSON Schema, checked by a real validator against messages that an engine answers, and against its answers."""

import json

import msgspec
import pytest
from jsonschema import Draft202012Validator, validators

from callboard.protocols import Done, Failed, Message
from callboard.protocols.framing import encode
from callboard.protocols.schema import protocol_schema
from callboard.testing import ScriptedEngine, tool_call
from tests.support.http_clients import QUESTION, WEATHER_TOOL

SCHEMA = protocol_schema()
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
CHOSEN = {"type": "function", "function": {"name": "weather"}}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Weather?"}], "name": "Ann"},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": {"degrees": 3}},
]
CHAT = {"type": "chat", "id": "a", "messages": HISTORY, "tools": [WEATHER_TOOL]}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHOSEN]}}
REQUESTS = {
    "generate": [
        CHAT | {"tool_choice": CHOSEN, "logprobs": 1, "progress": True},
        CHAT | {"tool_choice": ALLOWED},
        {"type": "complete", "id": "a", "prompt": ["a", "b"], "logit_bias": {"1": 2}, "max_tokens": 2},
        {"type": "tokenize", "id": "a", "input": CHAT},
        {"type": "detokenize", "id": "a", "tokens": [70]},
    ],
    "embed": [{"type": "embed", "id": "a", "inputs": ["a"]}],
    "rerank": [{"type": "rerank", "id": "a", "query": "a", "documents": ["a"]}],
}


def validator(name):
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": SCHEMA["$defs"]})


def test_it_names_its_draft_and_uses_only_that_drafts_keywords():
    assert validators.validator_for(SCHEMA, default=None) is Draft202012Validator
    Draft202012Validator.check_schema(SCHEMA)
    known = {*Draft202012Validator.VALIDATORS, "title", "description", "default", "contentEncoding"}
    pending = list(SCHEMA["$defs"].values())
    while pending:
        node = pending.pop()
        assert set(node) <= known
        pending += [*node.get("anyOf", ()), *node.get("properties", {}).values()]
        pending += [node[key] for key in ("items", "additionalProperties") if node.get(key)]


@pytest.mark.anyio
@pytest.mark.parametrize("task", REQUESTS)
async def test_real_requests_and_events_fit_and_no_field_of_an_event_may_be_missing(task):
    events = []
    reply = tool_call("weather", {"city": "Oslo"})
    async with ScriptedEngine(reply, task=task) as engine, engine.connect() as channel:
        for request in REQUESTS[task]:
            validator("Message").validate(request)
            await channel.send(msgspec.convert(request, Message, str_keys=True))
            while not isinstance(event := await channel.receive(), Done | Failed):
                events.append(event)
            assert isinstance(event, Done), event
            events.append(event)
    for kind, event in {type(event): event for event in events}.items():
        fields = json.loads(encode(event, "json"))
        assert set(SCHEMA["$defs"][kind.__name__]["required"]) == set(fields)
    for event in events:
        validator("Event").validate(json.loads(encode(event, "json")))


@pytest.mark.parametrize(
    "change",
    [
        {"messages": [{"role": "usr", "content": "Hi"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": 7}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        {"tools": [{"name": "weather"}]},
        {"tool_choice": {"type": "function"}},
        {"max_token": 3},
    ],
)
def test_a_mistake_in_a_chat_does_not_fit(change):
    chat = {"type": "chat", "id": "a", "messages": QUESTION}
    assert validator("Message").is_valid(chat)
    assert not validator("Message").is_valid(chat | change)
