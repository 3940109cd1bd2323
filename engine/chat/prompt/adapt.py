"""Rewrites a conversation for a template that cannot show all of it as it is."""

import hashlib
import json
from collections import deque
from itertools import count, groupby

from callboard.protocols.requests import JsonObject

from ..formats import GENERIC, GPT_OSS, CallFormat
from .order import alternate, joined, leading_systems, pair_results, with_a_user, without_blanks
from .template import Template

# They do not name the tags of a result, because a small model would write its call in those.
_INSTRUCTIONS = """\
You can call these functions:
{tools}

If you need no function, just answer. To call one, reply with only this:
{call}"""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def adapted(
    messages: list[JsonObject], tools: list[JsonObject], template: Template, form: CallFormat
) -> JsonObject:
    """The template's `messages` and `tools`."""
    messages = pair_results(messages)
    messages = _calls_as_text(messages) if form is GENERIC else _fit_calls(messages, template, form)
    listed = form is not GENERIC and template.shows_tools
    if tools and not listed:
        messages = _with_instructions(messages, tools, form)
    messages = _fit_system(messages, first=template.shows_first_system, later=template.shows_later_system)
    if template.needs_user:
        messages = with_a_user(messages)
    if template.needs_alternation:
        messages = alternate(messages)
    if template.needs_words:
        messages = without_blanks(messages)
    messages = [_with_reasoning(message, template) for message in messages]
    return {"messages": messages} | ({"tools": tools} if tools and listed else {})


def _fit_calls(messages: list[JsonObject], template: Template, form: CallFormat) -> list[JsonObject]:
    if form.short_ids:
        messages = [_with_short_ids(message) for message in messages]
    if form.numbered_ids:
        messages = _with_numbered_ids(messages)
    if form.python and not template.shows_calls:
        messages = [_with_python_calls(message, form) for message in messages]
    return _one_call_a_turn(messages) if form.separator is None else messages


def _with_instructions(
    messages: list[JsonObject], tools: list[JsonObject], form: CallFormat
) -> list[JsonObject]:
    before, between, after = form.delimiters
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(_json(tool["function"]) for tool in tools),
        call=f'{before}function_name{between}{{"parameter": "value"}}{after}{form.ending}',
    )
    own = messages[:1] if messages[0]["role"] == "system" else []
    return [joined([*own, {"content": instructions}], "system"), *messages[len(own) :]]


def _calls_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    """Results become one user turn, with any user text beside them: many templates want turns to alternate."""
    return _merged_into_user([_as_text(message) for message in messages], "tool")


def _merged_into_user(messages: list[JsonObject], role: str) -> list[JsonObject]:
    """Joins the messages of `role`, and the user's messages beside them, into one user turn."""
    result: list[JsonObject] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", role)):
        run = list(group)
        result += [joined(run, "user")] if any(message["role"] == role for message in run) else run
    return result


def _as_text(message: JsonObject) -> JsonObject:
    if message["role"] == "tool":
        return {"role": "tool", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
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
    waiting: deque[JsonObject] = deque()
    for message in messages:
        if "tool_calls" in message:
            first, *rest = message["tool_calls"]
            waiting.append(message | {"tool_calls": [first]})
            waiting.extend({"role": "assistant", "content": "", "tool_calls": [call]} for call in rest)
        else:
            result += [waiting.popleft(), message] if message["role"] == "tool" else [message]
    return result


def _with_numbered_ids(messages: list[JsonObject]) -> list[JsonObject]:
    """Kimi writes a call's id in place of its name, so it must see no other kind of id."""
    result = []
    numbers = count()
    waiting: deque[str] = deque()
    for message in messages:
        if "tool_calls" in message:
            waiting.extend(
                f"functions.{call['function']['name']}:{next(numbers)}" for call in message["tool_calls"]
            )
            calls = [call | {"id": new} for call, new in zip(message["tool_calls"], waiting, strict=True)]
            result.append(message | {"tool_calls": calls})
        else:
            result.append(
                message | {"tool_call_id": waiting.popleft()} if message["role"] == "tool" else message
            )
    return result


def _with_python_calls(message: JsonObject, form: CallFormat) -> JsonObject:
    if "tool_calls" not in message:
        return message
    message, calls = dict(message), []
    for call in message.pop("tool_calls"):
        arguments = call["function"]["arguments"].items()
        listed = (
            f"{key}={_json(value) if isinstance(value, str) else repr(value)}" for key, value in arguments
        )
        calls.append(f"{call['function']['name']}({', '.join(listed)})")
    return message | {"content": f"{message['content']}{form.delimiters[0]}{', '.join(calls)}{form.ending}"}


def _with_reasoning(message: JsonObject, template: Template) -> JsonObject:
    if "reasoning_content" not in message:
        return message | {"reasoning_content": ""} if template.needs_reasoning else message
    # Beside a call, gpt-oss takes reasoning or content, and refuses both.
    if template.calls is GPT_OSS and "tool_calls" in message and message["content"]:
        return message
    return message | {template.reasoning_field: message["reasoning_content"]}


def _fit_system(messages: list[JsonObject], *, first: bool, later: bool) -> list[JsonObject]:
    """Moves the system messages that the template would refuse or drop into the turn beside them."""
    if first and later:
        return messages
    lead = leading_systems(messages)
    result = [joined(messages[:lead], "system")] if first and lead else []
    return result + _merged_into_user(messages[lead:] if first else messages, "system")
