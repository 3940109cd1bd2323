"""Anthropic's messages and tools, put in the native shape."""

from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequestError
from ..requests import Chat, JsonObject
from .fields import Body, RequestBuilder
from .options import read_template_arguments

_ROLES = ("user", "assistant", "system")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_conversation(body: Body, builder: RequestBuilder[Chat]) -> None:
    body.refuse({"mcp_servers": ([],), "container": ()})
    if not body.need("messages", list):
        raise InvalidRequestError("`messages` must not be empty")
    system = [{"role": "system", "content": _texts(body, "system")}] if body.raw("system") else []
    builder.set(
        "messages", system + [each for message in body.children("messages") for each in _turns(message)]
    )
    builder.set("tools", [_tool(tool) for tool in body.children("tools")])
    if (choice := body.child("tool_choice")).values:
        builder.set("tool_choice", _tool_choice(choice))
        builder.set("parallel_tool_calls", not choice.flag("disable_parallel_tool_use"))
    thinking = body.child("thinking").get("type", str)
    effort = body.child("output_config").get("effort", str)
    read_template_arguments(body, builder, effort, None if thinking is None else thinking != "disabled")


def _blocks(holder: Body, key: str) -> list[Body]:
    content = holder.raw(key)
    if content is None or isinstance(holder.need(key, str | list[Any]), list):
        return holder.children(key)
    return [Body({"type": "text", "text": content}, holder.name(key))]


def _text(block: Body) -> str:
    if block.need("type", str) != "text":
        raise block.wrong_type("only text, tool use and thinking are supported, not images or documents")
    return str(block.need("text", str))


def _texts(holder: Body, key: str) -> list[str]:
    return [_text(block) for block in _blocks(holder, key)]


def _turns(message: Body) -> Iterator[JsonObject]:
    """Each tool result is a turn of its own, before what the user says with it."""
    role = message.need("role", str)
    if role not in _ROLES:
        raise InvalidRequestError(f"`{message.name('role')}` must be user or assistant, not {role[:40]!r}")
    message.need("content", Any)
    texts, thoughts, calls, results = [], [], [], []
    for block in _blocks(message, "content"):
        match role, block.need("type", str):
            case "user", "tool_result":
                results.append(_result(block))
            case "assistant", "tool_use":
                function = {"name": block.need("name", str), "arguments": block.get("input", dict)}
                calls.append({"id": block.need("id", str), "function": function})
            case "assistant", "thinking" | "redacted_thinking":
                thoughts.append(block.get("thinking", str) or "")
            case _:
                texts.append(_text(block))
    yield from results
    if texts or not results:
        yield {"role": role, "content": texts, "reasoning_content": "".join(thoughts), "tool_calls": calls}


def _result(block: Body) -> JsonObject:
    # No template has a place for the flag, so the model is told in words.
    content = ["Error: "] * block.flag("is_error") + _texts(block, "content")
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content}


def _tool(tool: Body) -> JsonObject:
    if tool.get("type", str) not in (None, "custom"):
        raise tool.wrong_type("only tools with their own `input_schema` are supported")
    function = {
        "name": tool.need("name", str),
        "description": tool.get("description", str),
        "parameters": tool.get("input_schema", dict),
    }
    return {"type": "function", "function": function}


def _tool_choice(choice: Body) -> str | JsonObject:
    kind = choice.need("type", str)
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.need("name", str)}}
    if kind not in _TOOL_CHOICES:
        raise choice.wrong_type("it must be auto, any, tool or none")
    return _TOOL_CHOICES[kind]
