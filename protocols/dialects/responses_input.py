"""The input items and tools of OpenAI's responses, put in the native shape."""

from typing import Any

from ..errors import InvalidRequestError
from ..requests import Chat, JsonObject
from .fields import Body, RequestBuilder, unsupported
from .options import read_template_arguments

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"


def read_conversation(body: Body, builder: RequestBuilder[Chat]) -> None:
    for key in ("previous_response_id", "conversation", "prompt"):
        if body.raw(key):
            raise unsupported(key, "this server stores nothing, so send the whole conversation as `input`")
    body.refuse(
        {"background": (False,), "truncation": ("disabled",), "context_management": ([],), "moderation": ()}
    )
    instructions = body.get("instructions", str)
    system = [{"role": "system", "content": instructions}] if instructions else []
    builder.set("messages", system + _messages(body), "input")
    builder.set("tools", [_tool(tool) for tool in body.children("tools")])
    choice = body.raw("tool_choice")
    builder.set("tool_choice", _named(body.child("tool_choice")) if isinstance(choice, dict) else choice)
    builder.take(body, "parallel_tool_calls")
    read_template_arguments(body, builder, body.child("reasoning").get("effort", str))


def _messages(body: Body) -> list[JsonObject]:
    given = body.need("input", str | list[Any])
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not given:
        raise InvalidRequestError("`input` must not be an empty list")
    messages: list[JsonObject] = []
    for item in body.children("input"):
        _add_item(item, messages)
    return messages


def _add_item(item: Body, messages: list[JsonObject]) -> None:
    match item.get("type", str) or "message":
        case "message":
            role = item.need("role", str)
            if role not in _ROLES:
                raise InvalidRequestError(f"`{item.name('role')}` must be one of {', '.join(_ROLES)}")
            if role == "assistant":
                _assistant_turn(messages)["content"] += _texts(item, "content")
            else:
                messages.append({"role": role, "content": _texts(item, "content")})
        case "reasoning":
            key = "content" if item.raw("content") else "summary"
            _assistant_turn(messages)["reasoning_content"] = "".join(
                _texts(item, key) if item.raw(key) else ()
            )
        case "function_call":
            function = {"name": item.need("name", str), "arguments": item.raw("arguments")}
            _assistant_turn(messages)["tool_calls"].append(
                {"id": item.need("call_id", str), "function": function}
            )
        case "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.need("call_id", str), "content": _texts(item, "output")}
            )
        case _:
            raise item.wrong_type(
                "only message, reasoning, function_call and function_call_output are supported"
            )


def _assistant_turn(messages: list[JsonObject]) -> JsonObject:
    """The items of one answer are one message to a chat template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


def _texts(item: Body, key: str) -> list[str]:
    content = item.need(key, str | list[Any])
    return [content] if isinstance(content, str) else [_text(part) for part in item.children(key)]


def _text(part: Body) -> str:
    if (key := _TEXT_KEYS.get(part.need("type", str))) is None:
        raise part.wrong_type("only text is supported, not images, audio or files")
    return str(part.need(key, str))


def _named(holder: Body) -> JsonObject:
    if holder.need("type", str) != "function":
        raise holder.wrong_type("only 'function' is supported")
    return {"type": "function", "function": {"name": holder.need("name", str)}}


def _tool(tool: Body) -> JsonObject:
    native = _named(tool)
    native["function"].update(
        description=tool.get("description", str), parameters=tool.get("parameters", dict)
    )
    return native
