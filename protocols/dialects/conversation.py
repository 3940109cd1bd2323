"""What the dialects share in putting a conversation in the native shape."""

import re
from typing import Any

from ..requests import Chat, JsonObject
from .fields import Body, RequestBuilder

_BILLING_HEADER = re.compile(r"\s*+x-anthropic-billing-header:(?:[ \t]*+(?:[^;\s]*+;|[\w.-]++=\S*+))*+\s*")
# Ours, llama-server's two, and vLLM's.
_BUDGET_KEYS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)


def read_chat_options(
    body: Body, builder: RequestBuilder[Chat], effort: str | None, thinking: bool | None = None
) -> None:
    """How much to reason is the chat template's business, under the two names that templates use."""
    implied: JsonObject = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    implied = {"enable_thinking": thinking} | implied | (body.get("chat_template_kwargs", dict) or {})
    builder.set("chat_template_kwargs", {name: value for name, value in implied.items() if value is not None})
    builder.take(body, "continue_final_message")
    builder.take(body, "truncate")
    if body.get(key := body.spelling(*_BUDGET_KEYS), int) != -1:
        builder.take(body, "reasoning_budget", key)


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
    """Nothing is checked: a model wrote this, and the engine makes the best of it."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def picture(url: str, detail: str | None = None) -> JsonObject:
    """The engine refuses all but a data URL, and says why."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
