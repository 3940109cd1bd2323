"""Anthropic's messages, put in the native shape."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequestError
from ..requests import Chat, JsonObject
from .anthropic_tools import MENTIONS, Toolset, tool_choice
from .conversation import call_of, picture, read_chat_options, without_billing_header
from .fields import Body, RequestBuilder

_ROLES = ("user", "assistant", "system")
_MEDIA = ("document", "upload", "image", "audio", "video", "file")


def read_conversation(body: Body, builder: RequestBuilder[Chat]) -> None:
    body.refuse({"mcp_servers": ([],), "container": ()})
    if not body.need("messages", list):
        raise InvalidRequestError("`messages` must not be empty")
    system = without_billing_header([part for block in _blocks(body, "system") for part in _parts(block)])
    turns = [(0, {"role": "system", "content": system})] if any(system) else []
    tools = Toolset(body)
    for at, message in enumerate(body.children("messages")):
        turns += [(at, turn) for turn in _turns(message, tools)]
    builder.set("messages", [turn for _, turn in turns])
    builder.origins = [at for at, _ in turns]
    builder.set("tools", tools.functions)
    builder.tool_places = tools.places
    if (choice := body.child("tool_choice")).values:
        builder.set("tool_choice", tool_choice(choice))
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


def _turns(message: Body, tools: Toolset) -> Iterator[JsonObject]:
    """Each tool result is a turn of its own, before what the user says with it."""
    role = message.need("role", str)
    if role not in _ROLES:
        raise InvalidRequestError(f"`{message.name('role')}` must be user or assistant, not {role[:40]!r}")
    if role == "assistant":
        yield _answer(_blocks(message, "content"))
        return
    message.need("content", Any)
    blocks = _blocks(message, "content")
    results = [_result(block, tools) for block in blocks if _kind(block) == "tool_result"]
    # Claude Code puts a file that a tool has read beside the result, and not in it.
    read = _parts_or_note if results else _parts
    parts: list[object] = []
    for block in blocks:
        if _kind(block) != "tool_result":
            parts += [tools.mention(block)] if _kind(block) in MENTIONS else read(block)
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
    if any(word in kind for word in _MEDIA):
        raise block.wrong_type("only `text` and `image` are supported, and the server never fetches a file")
    # Agents gain new kinds of block often, and the model may make sense of one.
    return [
        json.dumps(
            {key: it for key, it in block.values.items() if key != "cache_control"}, ensure_ascii=False
        )
    ]


def _parts_or_note(block: Body) -> list[object]:
    try:
        return _parts(block)
    except InvalidRequestError:
        return [f"[{block.raw('type')!s:.40} left out]"]


def _result(block: Body, tools: Toolset) -> JsonObject:
    given = block.raw("content")
    listed = given if isinstance(given, list) else [given]
    parts = [part for each in listed for part in _result_parts(each, tools)]
    # No template has a place for the flag, so the model is told in words.
    content = ["Error: "] * block.flag("is_error") + parts
    return {"role": "tool", "tool_call_id": block.raw("tool_use_id"), "content": content or ""}


def _result_parts(given: object, tools: Toolset) -> list[object]:
    """The engine shows as JSON what is no block."""
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str):
        return [tools.mention(Body(given))] if kind in MENTIONS else _parts_or_note(Body(given))
    return [] if given is None else [given]
