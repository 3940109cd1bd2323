"""The input items of OpenAI's responses, put in the native shape."""

from dataclasses import dataclass
from typing import Any

from ..errors import InvalidRequestError
from ..events import ModelInfo
from ..requests import Chat, JsonObject
from .conversation import (
    call_of,
    drop_reasoning,
    image,
    read_chat_options,
    turns_of,
    without_billing_header,
)
from .fields import Body, RequestBuilder, unsupported
from .responses_tools import Callee, Toolset

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"
_STATELESS = "this server stores nothing, so send the whole conversation as `input`"


@dataclass(slots=True)
class Conversation:
    """The settings that an input item may change, as they stand after the last item."""

    tools: Toolset
    effort: str | None
    form: Body

    def update(self, item: Body) -> None:
        item.child("reasoning").refuse({"experimental": ({},)})
        self.effort = item.child("reasoning").get("effort", str) or self.effort
        if (form := item.child("text").child("format")).values:
            self.form = form


def read_conversation(body: Body, builder: RequestBuilder[Chat], model: ModelInfo) -> Conversation:
    for key in ("previous_response_id", "conversation", "prompt"):
        if body.raw(key):
            raise unsupported(key, _STATELESS)
    body.refuse(
        {
            "background": (False,),
            "truncation": ("auto", "disabled"),
            "context_management": ([],),
            "moderation": (),
            "personality": (),
        }
    )
    reasoning = body.child("reasoning")
    reasoning.refuse({"mode": ("standard",)})
    instructions = without_billing_header(body.get("instructions", str))
    messages: list[JsonObject] = [{"role": "system", "content": instructions}] if instructions else []
    builder.origins = [0] * len(messages)
    tools = Toolset(body)
    read = Conversation(tools, None, body.child("response_format"))
    read.update(body)
    for number, item in enumerate(_items(body)):
        if item.raw("type") == "configuration_update":
            read.update(item)
            tools.update(item.child("tools"))
        _add_item(item, messages, tools)
        builder.origins += [number] * (len(messages) - len(builder.origins))
    if reasoning.raw("context") == "current_turn":
        drop_reasoning(turns_of(messages)[:-1])
    builder.set("messages", messages, "input")
    builder.set("tools", tools.functions)
    builder.names |= tools.client_paths
    choice = body.raw("tool_choice")
    builder.set(
        "tool_choice", tools.choice(body.child("tool_choice")) if isinstance(choice, dict) else choice
    )
    builder.take(body, "parallel_tool_calls")
    read_chat_options(body, builder, model, read.effort)
    if body.raw("truncation") == "auto":
        builder.set("truncate", True)
    return read


def _items(body: Body) -> list[Body]:
    given = body.need_items("input", str | list[Any])
    if isinstance(given, str):
        return [Body({"role": "user", "content": given}, "input")]
    return body.children("input")


def _add_item(item: Body, messages: list[JsonObject], tools: Toolset) -> None:
    """An item of no known kind is what another server or its tools once did, and is left out."""
    kind = item.get("type", str) or "message"
    if kind in ("additional_tools", "tool_search_output"):
        tools.add(item, only_new=True)
    if kind == "message":
        _add_message(item, messages)
    elif kind == "reasoning":
        if thought := "".join(_texts(item.raw("content") or item.raw("summary"))):
            _assistant_turn(messages)["reasoning_content"] += thought
    elif kind == "function_call" or (kind.endswith("_call") and item.raw("call_id")):
        _assistant_turn(messages)["tool_calls"].append(_call(item, kind))
    elif kind.endswith("_output"):
        messages.append({"role": "tool", "tool_call_id": item.raw("call_id"), "content": _result(item)})
    elif kind == "item_reference":
        raise item.wrong_type(_STATELESS)
    elif kind in ("compaction", "compaction_trigger"):
        raise item.wrong_type(
            "this server neither writes nor reads encrypted summaries, so send the messages"
        )
    elif kind in _TEXT_KEYS or kind.startswith("input_"):
        raise item.wrong_type("that is a part, which belongs in the `content` of a message")
    elif texts := _texts(item.raw("content")):
        # Such as what another agent sent to this one.
        messages.append({"role": "user", "content": texts})


def _add_message(item: Body, messages: list[JsonObject]) -> None:
    role = item.need("role", str)
    if role not in _ROLES:
        raise InvalidRequestError(f"must be one of {', '.join(_ROLES)}", path=item.name("role"))
    if role == "assistant":
        _assistant_turn(messages)["content"] += _texts(item.raw("content"))
        return
    content = item.need("content", str | list[Any])
    if isinstance(content, list):
        content = [_part(part) for part in item.children("content")]
    messages.append({"role": role, "content": content if role == "user" else without_billing_header(content)})


def _assistant_turn(messages: list[JsonObject]) -> JsonObject:
    """The items of one answer are one message to a chat template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
    return messages[-1]


def _call(item: Body, kind: str) -> JsonObject:
    name = item.raw("name")
    if isinstance(name, str):
        name = Callee(name, item.get("namespace", str)).flat_name
    given = item.raw(item.alias("arguments", "action", "operation"))
    arguments = {"input": item.raw("input")} if kind == "custom_tool_call" else given
    return call_of(item.raw("call_id"), name or kind.removesuffix("_call"), arguments)


def _result(item: Body) -> object:
    """The engine shows whatever is not text or an image."""
    output = item.raw("output")
    if not isinstance(output, list):
        return output
    return [
        _part(Body(part, f"{item.name('output')}[{index}]"))
        if isinstance(part, dict) and part.get("type") == "input_image"
        else part
        for index, part in enumerate(output)
    ]


def _texts(content: object) -> list[str]:
    """The words in what a model wrote, whatever else is there."""
    parts = content if isinstance(content, list) else [content]
    found = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
    return [text for text in found if isinstance(text, str)]


def _part(part: Body) -> object:
    kind = part.need("type", str)
    if kind == "input_image":
        key = part.alias("image_url", "file_id")
        # Some clients nest the URL, as in chat completions.
        holder, key = (part.child(key), "url") if isinstance(part.raw(key), dict) else (part, key)
        return image(holder.need(key, str), holder.get("detail", str) or part.get("detail", str))
    if kind not in _TEXT_KEYS:
        raise part.wrong_type("only text and images are supported, and the server never fetches a file")
    return part.need(_TEXT_KEYS[kind], str)
