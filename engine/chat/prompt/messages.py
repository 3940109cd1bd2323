"""Checks OpenAI-shaped messages and tools, and puts them in the one shape that templates expect."""

import json
from typing import Any, NamedTuple, TypeVar

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import JsonObject

from ..answer.calls import TOOL_NAME
from .images import Images
from .repair import arguments_of

T = TypeVar("T")

_LEFT_OUT = {"type": "text", "text": "[image left out]"}
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA = ("image", "input_image", "audio", "input_audio", "file", "input_file", "document")
_KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


def _expect(value: object, kind: type[T], path: str) -> T:
    if not isinstance(value, kind):
        raise InvalidRequestError(
            f"{'is required and ' if value is None else ''}must be {_KINDS[kind]}", path=path
        )
    return value


def _optional(parent: JsonObject, key: str, kind: type[T], path: str) -> T:
    """The field, or an empty value if it is absent or null."""
    return kind() if parent.get(key) is None else _expect(parent[key], kind, f"{path}.{key}")


def read_messages(messages: list[JsonObject], images: Images) -> list[JsonObject]:
    """Every message gets text for content, and every call an id, a name and a dict of arguments.

    What the caller wrote is checked. What a model or a tool wrote is taken as it is: it cannot be changed now.
    """
    if not messages:
        raise InvalidRequestError("must not be empty", path="messages")
    return [_message(given, index, images) for index, given in enumerate(messages)]


def _message(given: JsonObject, index: int, images: Images) -> JsonObject:
    path = f"messages[{index}]"
    role = _ROLES.get(_expect(given.get("role"), str, f"{path}.role"))
    if role is None:
        raise InvalidRequestError(
            f"must be one of {', '.join(_ROLES)}, not {given['role'][:40]!r}", path=f"{path}.role"
        )
    content = given.get("content")
    if content is None and role in ("system", "user"):
        raise InvalidRequestError("is required", path=f"{path}.content")
    message: JsonObject = {"role": role}
    extras: JsonObject = {"name": _optional(given, "name", str, path)}
    if role == "tool":
        message["tool_call_id"] = _as_text(given.get("tool_call_id"))
        content = _result(content)
    elif role == "assistant":
        answer, extras["reasoning_content"] = _answer_and_reasoning(given)
        content = _result(answer) if answer else None
        old_style = [{"function": given["function_call"]}] if given.get("function_call") else []
        extras["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{number}]", f"call_{index}_{number}")
            for number, call in enumerate(_optional(given, "tool_calls", list, path) or old_style)
        ]
    if role in ("tool", "assistant") and isinstance(content, list):
        content = [
            _LEFT_OUT if _is_image(part) and not (role == "tool" and images.can_see(part)) else part
            for part in content
        ]
    message["content"] = _content(content, f"{path}.content", images if role in ("user", "tool") else None)
    return message | {key: value for key, value in extras.items() if value}


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _kind(part: object) -> str:
    return _as_text(part.get("type")) if isinstance(part, dict) else ""


def _result(content: object) -> object:
    """A tool's or a model's data becomes JSON, and what it attached that no prompt can hold is named."""
    known = (*_TEXT_FIELDS, "image_url", *_MEDIA)
    if not isinstance(content, list) or not any(
        isinstance(part, str) or _kind(part) in known for part in content
    ):
        return _as_text(content)
    return [_result_part(part) for part in content]


def _result_part(part: Any) -> object:
    kind = _kind(part)
    if kind in _TEXT_FIELDS:
        return _as_text(part.get(_TEXT_FIELDS[kind]))
    if kind in _MEDIA:
        return f"[{kind} left out]"
    return part if kind == "image_url" else _as_text(part)


def _answer_and_reasoning(message: JsonObject) -> tuple[object, str]:
    content = message.get("content")
    thoughts = [message[field] for field in REASONING_FIELDS if message.get(field)][:1]
    if isinstance(content, list):
        inside = [part.get("thinking") or part.get("text") for part in content if _kind(part) in _THOUGHTS]
        thoughts, content = thoughts or inside, [part for part in content if _kind(part) not in _THOUGHTS]
    reasoning = "\n".join(each for each in thoughts if isinstance(each, str))
    return content or message.get("refusal") or content, reasoning


def _content(content: object, path: str, images: Images | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError("must be a string or a list of parts", path=path)
    texts: list[str] = []
    ends_in_word = False
    for index, part in enumerate(content):
        if _is_image(part):
            if images is None:
                raise InvalidRequestError(
                    "is an image, which only a user's message or a tool's result may hold",
                    path=f"{path}[{index}]",
                )
            texts.append(images.add(part))
            ends_in_word = False
        elif text := _part(part, f"{path}[{index}]"):
            texts.append("\n" + text if ends_in_word and not text[0].isspace() else text)
            ends_in_word = not text[-1].isspace()
    return "".join(texts)


def _part(part: object, path: str) -> str:
    if isinstance(part, str):
        return part
    part = _expect(part, dict, path)
    kind = _expect(part.get("type"), str, f"{path}.type")
    if kind not in _TEXT_FIELDS:
        raise InvalidRequestError(
            f"has type {kind[:40]!r}: only 'text' and 'image_url' are supported", "unsupported", path=path
        )
    return _expect(part.get(_TEXT_FIELDS[kind]), str, f"{path}.{_TEXT_FIELDS[kind]}")


def _function(holder: object, path: str) -> JsonObject:
    """The `function` of a tool or a choice, with its name checked."""
    holder = _expect(holder, dict, path)
    if (kind := _optional(holder, "type", str, path)) not in ("", "function"):
        raise InvalidRequestError(
            f"has type {kind[:40]!r}: only 'function' is supported", "unsupported", path=path
        )
    function: JsonObject = _expect(holder.get("function"), dict, f"{path}.function")
    if not TOOL_NAME.fullmatch(_expect(function.get("name"), str, f"{path}.function.name")):
        raise InvalidRequestError(
            "must be 1 to 256 letters, digits or any of _-.:/", path=f"{path}.function.name"
        )
    return function


def _call(call: object, path: str, default_id: str) -> JsonObject:
    call = _expect(call, dict, path)
    if _kind(call) == "custom":
        custom = _expect(call.get("custom"), dict, f"{path}.custom")
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    else:
        function = _expect(call.get("function"), dict, f"{path}.function")
    name = _as_text(function.get("name")) or "unnamed"
    return {
        "id": _as_text(call.get("id")) or default_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments_of(function.get("arguments"))},
    }


def read_tools(tools: list[JsonObject]) -> dict[str, JsonObject]:
    """The tools by name, each with a description and parameters."""
    result: dict[str, JsonObject] = {}
    for index, tool in enumerate(tools):
        given, path = _function(tool, f"tools[{index}]"), f"tools[{index}].function"
        if (name := given["name"]) in result:
            raise InvalidRequestError(f"is taken: two tools are named {name!r}", path=f"{path}.name")
        parameters = _optional(given, "parameters", dict, path) or {"type": "object", "properties": {}}
        if (kind := parameters.get("type", "object")) != "object":
            if kind not in (None, "OBJECT", "dict") and not (isinstance(kind, list) and "object" in kind):
                raise InvalidRequestError(
                    f"of {name!r} must be a schema of type 'object'", path=f"{path}.parameters"
                )
            parameters = parameters | {"type": "object"}
        description = _optional(given, "description", str, path)
        function = {"name": name, "description": description, "parameters": parameters}
        result[name] = {"type": "function", "function": function}
    return result


def strict_names(tools: list[JsonObject]) -> frozenset[str]:
    """Takes tools that `read_tools` has passed."""
    return frozenset(tool["function"]["name"] for tool in tools if tool["function"].get("strict") is True)


class ToolChoice(NamedTuple):
    names: list[str]
    """The tools that may be called."""
    must_call: bool
    only_one: bool = False


def read_tool_choice(choice: str | JsonObject, tools: dict[str, JsonObject]) -> ToolChoice:
    if isinstance(choice, str):
        mode, names = choice, [] if choice == "none" else list(tools)
    elif choice.get("type") == "allowed_tools":
        # Chat completions nest the mode and the tools, and responses do not.
        allowed = _optional(choice, "allowed_tools", dict, "tool_choice") or choice
        mode = _optional(allowed, "mode", str, "tool_choice") or "auto"
        if mode not in ("auto", "required"):
            raise InvalidRequestError(
                f"must have the mode 'auto' or 'required', not {mode[:40]!r}", path="tool_choice"
            )
        listed = enumerate(_expect(allowed.get("tools"), list, "tool_choice.tools"))
        names = [_chosen(each, tools, f"tool_choice.tools[{index}]") for index, each in listed]
    else:
        return ToolChoice([_chosen(choice, tools, "tool_choice")], must_call=True, only_one=True)
    if mode == "required" and not names:
        raise InvalidRequestError("forces a call, but there are no tools", path="tool_choice")
    return ToolChoice(names, mode == "required")


def _chosen(choice: object, tools: dict[str, JsonObject], path: str) -> str:
    choice = _expect(choice, dict, path)
    name: str = _function({"function": choice} | choice if "name" in choice else choice, path)["name"]
    if name not in tools:
        raise InvalidRequestError(f"names {name!r}, which is not among the tools", path=path)
    return name
