"""The same parts of a conversation, as each HTTP dialect spells them."""

import json

from tests.support.http_clients import QUESTION, WEATHER_SCHEMA

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def tool(path, name="weather", schema=WEATHER_SCHEMA, **fields):
    if path == MESSAGES:
        return {"name": name, "input_schema": schema, **fields}
    function = {"name": name, "parameters": schema, **fields}
    return {"type": "function", **(function if path == RESPONSES else {"function": function})}


def call(path, arguments, name="weather"):
    if path == RESPONSES:
        return {"type": "function_call", "call_id": "a", "name": name, "arguments": arguments}
    if path == MESSAGES:
        block = {"type": "tool_use", "id": "a", "name": name, "input": arguments}
        return {"role": "assistant", "content": [block]}
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}


def result(path, content):
    if path == RESPONSES:
        return {"type": "function_call_output", "call_id": "a", "output": content}
    if path == MESSAGES:
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
    return {"role": "tool", "tool_call_id": "a", "content": content}


async def ask(api, path, messages=QUESTION, **fields):
    """Sends escapes, as JavaScript does for half a character."""
    body = {"input" if path == RESPONSES else "messages": messages, **fields}
    response = await api.http.post(path, content=json.dumps(body))
    assert response.status_code == 200, response.text
    return response.json()


def calls_in(reply):
    if "choices" in reply:
        functions = [each["function"] for each in reply["choices"][0]["message"].get("tool_calls", ())]
    else:
        functions = [each for each in reply.get("output", reply.get("content")) if "name" in each]
    return [
        (each["name"], each["input"] if "input" in each else json.loads(each["arguments"]))
        for each in functions
    ]
