"""Rewrites a conversation for a template that cannot show all of it as it is."""

import hashlib
import json
from itertools import groupby

from callboard.protocols.requests import JsonObject

from .formats import GENERIC, GPT_OSS, CallFormat

_INSTRUCTIONS = """\
You can call these functions:
{tools}

Results come back in <tool_response> tags. If you need no function, just answer. To call one, reply with only this:
<tool_call>
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(messages: list[JsonObject], role: str) -> JsonObject:
    return {"role": role, "content": "\n\n".join(filter(None, (each["content"] for each in messages)))}


def fit_tools(messages: list[JsonObject], tools: list[JsonObject], form: CallFormat) -> list[JsonObject]:
    if form is GENERIC:
        return _with_instructions(_calls_as_text(messages), tools)
    if form.short_ids:
        messages = [_with_short_ids(message) for message in messages]
    if form.separator is None:
        messages = _one_call_a_turn(messages)
    return [_with_thinking(message) for message in messages] if form is GPT_OSS else messages


def _with_instructions(messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    if not tools:
        return messages
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    own = messages[:1] if messages[0]["role"] == "system" else []
    return [
        _joined([*own, {"content": _INSTRUCTIONS.format(tools=listing)}], "system"),
        *messages[len(own) :],
    ]


def _calls_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    """Results become one user turn, with any user text beside them: many templates want turns to alternate."""
    result: list[JsonObject] = []
    for incoming, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        texts = [_as_text(message) for message in run]
        has_results = incoming and any(message["role"] == "tool" for message in run)
        result += [_joined(texts, "user")] if has_results else texts
    return result


def _as_text(message: JsonObject) -> JsonObject:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    message = dict(message)
    calls = [
        f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_short_ids(message: JsonObject) -> JsonObject:
    def short(call_id: str) -> str:
        return call_id if len(call_id) == 9 else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message


def _one_call_a_turn(messages: list[JsonObject]) -> list[JsonObject]:
    """Parallel calls become turns of their own, each just before its result."""
    result: list[JsonObject] = []
    waiting: dict[str, JsonObject] = {}
    for message in messages:
        if message["role"] != "tool":
            result += waiting.values()
            waiting = {}
        elif message["tool_call_id"] in waiting:
            result.append(waiting.pop(message["tool_call_id"]))
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                turn = {"role": "assistant", "content": ""} if waiting else message
                waiting[call["id"]] = turn | {"tool_calls": [call]}
        else:
            result.append(message)
    return [*result, *waiting.values()]


def _with_thinking(message: JsonObject) -> JsonObject:
    """gpt-oss has its own name for reasoning, and beside a call it takes that or content, not both."""
    if "reasoning_content" not in message or ("tool_calls" in message and message["content"]):
        return message
    return message | {"thinking": message["reasoning_content"]}


def fit_system(messages: list[JsonObject], *, first: bool, later: bool) -> list[JsonObject]:
    """Moves the system messages that the template would refuse or drop into the turn beside them."""
    if first and later:
        return messages
    lead = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    result = [_joined(messages[:lead], "system")] if first and lead else []
    rest = messages[lead:] if first else messages
    for incoming, group in groupby(rest, lambda message: message["role"] in ("user", "system")):
        run = list(group)
        has_system = incoming and any(message["role"] == "system" for message in run)
        result += [_joined(run, "user")] if has_system else run
    return result
