"""The settings that a response repeats, in the shapes that Open Responses requires."""

from typing import Any

from ..events import ModelInfo
from ..requests import JsonObject
from .constraints import schema_holder
from .fields import Body
from .responses_input import Conversation

# Each setting with the value that has no effect, for a model that reports no default.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def settings_used(body: Body, read: Conversation, request: JsonObject, model: ModelInfo) -> JsonObject:
    """`request` holds the native fields. A setting that the client left out has the value that applied."""
    sampling = _SAMPLING | model.sampling_defaults | request
    return {
        **{name: sampling[name] for name in _SAMPLING},
        "instructions": body.raw("instructions"),
        "max_output_tokens": body.get("max_output_tokens", int),
        "max_tool_calls": body.get("max_tool_calls", int),
        "top_logprobs": request.get("logprobs", 0),
        "tools": [{"type": "function", **_function(tool["function"])} for tool in request["tools"]],
        "tool_choice": _tool_choice(request.get("tool_choice", "auto")),
        "parallel_tool_calls": request.get("parallel_tool_calls", True),
        "text": _text(read.form, body.child("text")),
        "reasoning": _reasoning(read.effort, body.child("reasoning")),
        "truncation": "auto" if request.get("truncate") else "disabled",
        "metadata": body.raw("metadata") or {},
        "safety_identifier": body.get("safety_identifier", str),
        "prompt_cache_key": body.get("prompt_cache_key", str),
        "previous_response_id": None,
        "background": False,
        "store": False,
        "service_tier": "default",
    }


def _function(function: JsonObject) -> JsonObject:
    return function | {"description": function["description"] or None}


def _tool_choice(choice: Any) -> object:
    if isinstance(choice, str):
        return choice
    if choice["type"] == "function":
        return {"type": "function", **choice["function"]}
    tools = [{"type": "function", **tool} for tool in choice["tools"]]
    return {"type": "allowed_tools", "mode": choice["mode"] or "auto", "tools": tools}


def _text(form: Body, text: Body) -> JsonObject:
    shown: JsonObject = {"type": form.raw("type") or "text"}
    if shown["type"] == "json_schema":
        holder = schema_holder(form)
        shown |= {
            "name": holder.get("name", str) or "response",
            "description": holder.get("description", str),
            # Open Responses allows only null here.
            "schema": None,
            "strict": holder.flag("strict"),
        }
    verbosity = _one_of(text.raw("verbosity"), "low", "medium", "high")
    return {"format": shown} | ({"verbosity": verbosity} if verbosity else {})


def _reasoning(effort: str | None, reasoning: Body) -> JsonObject | None:
    if not (effort or reasoning.values):
        return None
    return {
        "effort": _one_of(effort, "none", "low", "medium", "high", "xhigh"),
        "summary": _one_of(reasoning.raw("summary"), "auto", "concise", "detailed"),
    }


def _one_of(value: object, *named: str) -> object:
    """Null for a value that Open Responses has no name for."""
    return value if value in named else None
