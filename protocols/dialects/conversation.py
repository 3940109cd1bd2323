"""What the dialects share in putting a conversation in the native shape."""

import re
from typing import Any

from ..events import ModelInfo
from ..requests import Chat, JsonObject
from .fields import Body, RequestBuilder, unsupported
from .thinking import template_variables

_BILLING_HEADER = re.compile(r"\s*+x-anthropic-billing-header:(?:[ \t]*+(?:[^;\s]*+;|[\w.-]++=\S*+))*+\s*")
# Ours, llama-server's two, and vLLM's.
_BUDGET_KEYS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)
# vLLM's and SGLang's.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
    "mm_processor_kwargs": ({},),
    "separate_reasoning": (True,),
}


def read_chat_options(
    body: Body, builder: RequestBuilder[Chat], model: ModelInfo, effort: str | None = None
) -> None:
    """The fields of every route for conversations. `effort` is from the dialect's own field."""
    body.refuse(_UNSUPPORTED)
    builder.set("chat_template_kwargs", template_variables(body, model.chat_template or "", effort))
    builder.take(body, "continue_final_message")
    builder.take(body, "truncate")
    if body.get(key := body.alias(*_BUDGET_KEYS), int) != -1:
        builder.take(body, "reasoning_budget", key)
    # Anthropic's and OpenRouter's.
    for name, key in (("thinking", "budget_tokens"), ("reasoning", "max_tokens")):
        holder = body.child_if_object(name)
        if holder.raw("type") != "disabled" and holder.raw(key) != -1:
            builder.take(holder, "reasoning_budget", key)


def turns_of(messages: list[JsonObject]) -> list[list[JsonObject]]:
    """The assistant's messages, grouped by the user's question. A call and its result do not end a turn."""
    turns: list[list[JsonObject]] = [[]]
    previous = None
    for message in messages:
        if message["role"] == "assistant":
            turns[-1].append(message)
        elif message["role"] == "user" and previous != "tool":
            turns.append([])
        previous = message["role"]
    return turns


def drop_reasoning(turns: list[list[JsonObject]]) -> None:
    for turn in turns:
        for message in turn:
            message["reasoning_content"] = ""


def refuse_indirect(tool: Body) -> None:
    """A tool may be meant only for code that the provider runs, and then the model must not call it."""
    if "direct" not in (tool.get("allowed_callers", list[str]) or ["direct"]):
        raise unsupported(
            tool.name("allowed_callers"), "this server runs no code, so it must include `direct`"
        )


def without_billing_header(content: Any) -> Any:
    """Claude Code opens its system prompt with a line that changes each time, which would defeat the cache.

    Proxies carry that line into the other dialects.
    """
    if isinstance(content, str):
        return content[found.end() :] if (found := _BILLING_HEADER.match(content)) else content
    if not isinstance(content, list):
        return content
    parts = [part["text"] if _is_text(part) else part for part in content]
    kept = [without_billing_header(part) if isinstance(part, str) else part for part in parts]
    return content if kept == parts else [part for part in kept if part != ""]


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def function_tool(name: str, description: str | None, parameters: object, strict: bool) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def call_of(call_id: object, name: object, arguments: object) -> JsonObject:
    """A call in the native shape. Nothing is checked: a model wrote the call, and the engine makes the best of it."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def image(url: str, detail: str | None = None) -> JsonObject:
    """An `image_url` part. The engine refuses all but a data URL, and says why."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
