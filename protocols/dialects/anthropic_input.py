"""Anthropic's messages, put in the native shape."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequestError
from ..events import ModelInfo
from ..requests import Chat, Count, JsonObject
from .anthropic_tools import MENTIONS, Toolset, tool_choice
from .conversation import (
    call_of,
    drop_reasoning,
    image,
    read_chat_options,
    turns_of,
    without_billing_header,
)
from .fields import Body, RequestBuilder, unsupported

_ROLES = ("user", "assistant", "system")
_MEDIA = ("document", "upload", "image", "audio", "video", "file")
_STATELESS = "this server stores nothing, so send the whole conversation as `messages`"


def read_conversation(body: Body, builder: RequestBuilder[Chat], model: ModelInfo) -> None:
    _refuse_server_features(body)
    body.need_items("messages", list)
    system = without_billing_header([part for block in _blocks(body, "system") for part in _parts(block)])
    turns = [(0, {"role": "system", "content": system})] if any(system) else []
    tools = Toolset(body)
    effort = body.child("output_config").get("effort", str)
    messages = body.children("messages")
    last_user = max((at for at, each in enumerate(messages) if each.raw("role") == "user"), default=0)
    for at, message in enumerate(messages):
        effort = message.child("output_config").get("effort", str) or effort
        expired = message.raw("clear_at") == "next_user_message" and at < last_user
        turns += [(at, turn) for turn in _turns(message, tools, expired)]
    native = [turn for _, turn in turns]
    for edit in body.child("context_management").children("edits"):
        _clear_thinking(edit, native)
    builder.set("messages", native)
    builder.origins = [at for at, _ in turns]
    builder.set("tools", tools.functions)
    builder.names |= tools.client_paths
    if any(system):
        builder.names["messages[0].content"] = "system"
    if (choice := body.child("tool_choice")).values:
        builder.set("tool_choice", tool_choice(choice))
        builder.set("parallel_tool_calls", not choice.flag("disable_parallel_tool_use"))
    read_chat_options(body, builder, model, effort)


def _refuse_server_features(body: Body) -> None:
    body.refuse({"mcp_servers": ([],), "container": (), "compaction": ()})
    body.child("output_config").refuse({"task_budget": ()})
    # The request that creates a thread holds the whole conversation. Claude Code sends it again after a refusal.
    if (thread := body.child("thread")).values and _kind(thread) != "create":
        raise unsupported("thread", _STATELESS)
    if body.child("resumption").raw("token") is not None:
        raise unsupported("resumption.token", _STATELESS)


def _clear_thinking(edit: Body, messages: list[JsonObject]) -> None:
    """Applies an edit of `context_management`. By default, only the last turn that has thinking keeps it."""
    if not edit.need("type", str).startswith("clear_thinking"):
        raise edit.wrong_type("only thinking can be cleared. Shorten the conversation, or set `truncate`")
    if edit.raw("keep") == "all" or _kind(keep := edit.child("keep")) == "all":
        return
    turns = [turn for turn in turns_of(messages) if any(each["reasoning_content"] for each in turn)]
    kept = keep.need("value", Count) if keep.values else 1
    drop_reasoning(turns[: max(0, len(turns) - kept)])


def _kind(holder: Body) -> str:
    return holder.get("type", str) or ""


def _blocks(holder: Body, key: str) -> list[Body]:
    content = holder.raw(key)
    if content is None or isinstance(holder.need(key, str | list[Any]), list):
        return holder.children(key)
    return [Body({"type": "text", "text": content}, holder.name(key))]


def _turns(message: Body, tools: Toolset, expired: bool) -> Iterator[JsonObject]:
    """Each tool result is a turn of its own, before what the user says with it. An `expired` text is left out."""
    role = message.need("role", str)
    if role not in _ROLES:
        raise InvalidRequestError(f"must be user or assistant, not {role[:40]!r}", path=message.name("role"))
    if role == "assistant":
        yield _answer(_blocks(message, "content"))
        return
    sets_effort = role == "system" and bool(message.raw("output_config"))
    if not sets_effort:
        message.need("content", Any)
    blocks = [block for block in _blocks(message, "content") if not (expired and _kind(block) == "text")]
    if not blocks and (sets_effort or expired):
        return
    results = [_result(block, tools) for block in blocks if _kind(block) == "tool_result"]
    # Claude Code puts a file that a tool has read beside the result, and not in it.
    read = _parts_or_note if results else _parts
    parts: list[object] = []
    for block in blocks:
        if _kind(block) in ("document", "search_result", "image"):
            block.child("citations").refuse({"enabled": (False,)})
            block.child("transformations").refuse({"oversized_image": ("downsize",)})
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
        key = source.alias("data", "url", "file_id", "path")
        return [image("data:image/*;base64," * (key == "data") + source.need(key, str))]
    if kind == "search_result":
        texts = [each.need("text", str) for each in _blocks(block, "content")]
        return [block.get("title", str) or "", block.get("source", str) or "", *texts]
    if kind == "document" and _kind(source := block.child("source")) in ("text", "content"):
        inside = _blocks(source, source.alias("data", "content"))
        heading = [block.get(key, str) or "" for key in ("title", "context")]
        return [*heading, *(part for each in inside for part in _parts(each))]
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
    content = ["Error: "] * (block.flag("is_error") or block.raw("status") == "failed") + parts
    return {"role": "tool", "tool_call_id": block.raw("tool_use_id"), "content": content or ""}


def _result_parts(given: object, tools: Toolset) -> list[object]:
    """The engine shows as JSON what is no block."""
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str):
        return [tools.mention(Body(given))] if kind in MENTIONS else _parts_or_note(Body(given))
    return [] if given is None else [given]
