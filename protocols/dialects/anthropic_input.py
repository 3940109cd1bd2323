"""Anthropic's messages and tools, put in the native shape."""

from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequestError
from ..requests import Chat, JsonObject
from .conversation import call_of, function_tool, picture, read_chat_options, without_billing_header
from .fields import Body, RequestBuilder

_ROLES = ("user", "assistant", "system")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Anthropic's own servers run these, so a client loses nothing but an offer when they are skipped.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")


def read_conversation(body: Body, builder: RequestBuilder[Chat]) -> None:
    body.refuse({"mcp_servers": ([],), "container": ()})
    if not body.need("messages", list):
        raise InvalidRequestError("`messages` must not be empty")
    system = without_billing_header([part for block in _blocks(body, "system") for part in _parts(block)])
    turns = [(0, {"role": "system", "content": system})] if any(system) else []
    turns += [(at, turn) for at, message in enumerate(body.children("messages")) for turn in _turns(message)]
    builder.set("messages", [turn for _, turn in turns])
    builder.origins = [at for at, _ in turns]
    tools = [each for each in body.children("tools") if not _kind(each).startswith(_HOSTED_TOOLS)]
    builder.set("tools", [_tool(tool) for tool in tools])
    builder.tool_places = [tool.place for tool in tools]
    if (choice := body.child("tool_choice")).values:
        builder.set("tool_choice", _tool_choice(choice))
        builder.set("parallel_tool_calls", not choice.flag("disable_parallel_tool_use"))
    thinking = body.child("thinking")
    mode, effort = _kind(thinking), body.child("output_config").get("effort", str)
    read_chat_options(body, builder, effort, mode != "disabled" if mode else None)
    if mode != "disabled":
        builder.take(thinking, "reasoning_budget", "budget_tokens")


def _kind(holder: Body) -> str:
    return holder.get("type", str) or ""


def _blocks(holder: Body, key: str) -> list[Body]:
    content = holder.raw(key)
    if content is None or isinstance(holder.need(key, str | list[Any]), list):
        return holder.children(key)
    return [Body({"type": "text", "text": content}, holder.name(key))]


def _turns(message: Body) -> Iterator[JsonObject]:
    """Each tool result is a turn of its own, before what the user says with it."""
    role = message.need("role", str)
    if role not in _ROLES:
        raise InvalidRequestError(f"`{message.name('role')}` must be user or assistant, not {role[:40]!r}")
    if role == "assistant":
        yield _answer(_blocks(message, "content"))
        return
    message.need("content", Any)
    blocks = _blocks(message, "content")
    results = [_result(block) for block in blocks if _kind(block) == "tool_result"]
    # Claude Code puts a file that a tool has read beside the result, and not in it.
    read = _parts_or_note if results else _parts
    parts = [part for block in blocks if _kind(block) != "tool_result" for part in read(block)]
    yield from results
    if parts or not results:
        yield {"role": role, "content": parts}


def _answer(blocks: list[Body]) -> JsonObject:
    """Other blocks are what Anthropic's own tools once did, and are left out."""

    def words(kind: str, key: str) -> list[str]:
        return [block.get(key, str) or "" for block in blocks if _kind(block) == kind]

    calls = [block for block in blocks if _kind(block) == "tool_use"]
    return {
        "role": "assistant",
        "content": words("compaction", "content") + words("text", "text"),
        "reasoning_content": "".join(words("thinking", "thinking")),
        "tool_calls": [call_of(call.raw("id"), call.raw("name"), call.raw("input")) for call in calls],
    }


def _parts(block: Body) -> list[object]:
    kind = block.need("type", str)
    if kind == "text":
        return [block.need("text", str)]
    if kind == "image":
        source = block.child("source")
        key = source.spelling("data", "url", "file_id", "path")
        return [picture("data:image/*;base64," * (key == "data") + source.need(key, str))]
    if kind == "search_result":
        texts = [each.need("text", str) for each in _blocks(block, "content")]
        return [block.get("title", str) or "", block.get("source", str) or "", *texts]
    if kind == "document" and _kind(source := block.child("source")) in ("text", "content"):
        inside = _blocks(source, source.spelling("data", "content"))
        return [block.get("title", str) or "", *(part for each in inside for part in _parts(each))]
    raise block.wrong_type("only text and images are supported, and the server never fetches a file")


def _parts_or_note(block: Body) -> list[object]:
    try:
        return _parts(block)
    except InvalidRequestError:
        return [f"[{block.raw('type')!s:.40} left out]"]


def _result(block: Body) -> JsonObject:
    given = block.raw("content")
    parts = [part for each in (given if isinstance(given, list) else [given]) for part in _result_parts(each)]
    # No template has a place for the flag, so the model is told in words.
    content = ["Error: "] * block.flag("is_error") + parts
    return {"role": "tool", "tool_call_id": block.raw("tool_use_id"), "content": content or ""}


def _result_parts(given: object) -> list[object]:
    """The engine shows what is not known here, such as a `tool_reference`, as JSON."""
    if isinstance(given, dict) and given.get("type") in ("text", "image", "search_result", "document"):
        return _parts_or_note(Body(given))
    return [] if given is None else [given]


def _tool(tool: Body) -> JsonObject:
    if _kind(tool) not in ("", "custom"):
        raise tool.wrong_type("only tools with their own `input_schema` are supported")
    description, schema = tool.get("description", str), tool.get("input_schema", dict)
    return function_tool(tool.need("name", str), description, schema, tool.flag("strict"))


def _tool_choice(choice: Body) -> str | JsonObject:
    kind = choice.need("type", str)
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.need("name", str)}}
    if kind not in _TOOL_CHOICES:
        raise choice.wrong_type("it must be auto, any, tool or none")
    return _TOOL_CHOICES[kind]
