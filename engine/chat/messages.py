"""Checks OpenAI-shaped messages and tools, and puts them in the one shape that templates expect."""

import json
from typing import Any, NamedTuple, TypeVar

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import JsonObject

from .calls import TOOL_NAME
from .pictures import Pictures

T = TypeVar("T")

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


def _expect(value: object, kind: type[T], where: str) -> T:
    if not isinstance(value, kind):
        raise InvalidRequestError(
            f"{where} {'is required and ' if value is None else ''}must be {_KINDS[kind]}"
        )
    return value


def _optional(parent: JsonObject, key: str, kind: type[T], where: str) -> T:
    """The field, or an empty value if it is absent or null."""
    return kind() if parent.get(key) is None else _expect(parent[key], kind, f"{where}.{key}")


def read_messages(messages: list[JsonObject], pictures: Pictures) -> list[JsonObject]:
    """Every message gets text for content. Calls get an id and a dict of arguments, and results a name."""
    if not messages:
        raise InvalidRequestError("messages must not be empty")
    result = []
    names: dict[str, str] = {}
    for index, given in enumerate(messages):
        message = _message(given, index, pictures)
        names.update((call["id"], call["function"]["name"]) for call in message.get("tool_calls", ()))
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        result.append(message)
    return result


def _message(given: object, index: int, pictures: Pictures) -> JsonObject:
    where = f"messages[{index}]"
    given = _expect(given, dict, where)
    role = _ROLES.get(_expect(given.get("role"), str, f"{where}.role"))
    if role is None:
        raise InvalidRequestError(
            f"{where}.role must be one of {', '.join(_ROLES)}, not {given['role'][:40]!r}"
        )
    if given.get("content") is None and role in ("system", "user"):
        raise InvalidRequestError(f"{where}.content is required")
    content = _content(
        given.get("content"), f"{where}.content", pictures if role in ("user", "tool") else None
    )
    message: JsonObject = {"role": role, "content": content}
    extras: JsonObject = {"name": _optional(given, "name", str, where)}
    if role == "tool":
        message["tool_call_id"] = _optional(given, "tool_call_id", str, where)
    elif role == "assistant":
        extras["reasoning_content"] = _optional(given, "reasoning_content", str, where)
        extras["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{number}]", f"call_{index}_{number}")
            for number, call in enumerate(_optional(given, "tool_calls", list, where))
        ]
    return message | {key: value for key, value in extras.items() if value}


def _content(content: object, where: str, pictures: Pictures | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError(f"{where} must be a string or a list of parts")
    texts: list[str] = []
    ends_in_word = False
    for index, part in enumerate(content):
        if isinstance(part, dict) and part.get("type") == "image_url":
            if pictures is None:
                raise InvalidRequestError(
                    f"{where}[{index}] is a picture, which only a user's message or a tool's result may hold"
                )
            texts.append(pictures.add(part))
            ends_in_word = False
        elif text := _part(part, f"{where}[{index}]"):
            texts.append("\n" + text if ends_in_word and not text[0].isspace() else text)
            ends_in_word = not text[-1].isspace()
    return "".join(texts)


def _part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    part = _expect(part, dict, where)
    kind = _expect(part.get("type"), str, f"{where}.type")
    if kind not in _TEXT_FIELDS:
        raise InvalidRequestError(
            f"{where} has type {kind[:40]!r}: only 'text' and 'image_url' are supported",
            "unsupported",
        )
    return _expect(part.get(_TEXT_FIELDS[kind]), str, f"{where}.{_TEXT_FIELDS[kind]}")


def _function(holder: object, where: str) -> JsonObject:
    """The `function` of a tool, a call or a choice, with its name checked."""
    holder = _expect(holder, dict, where)
    if (kind := _optional(holder, "type", str, where)) not in ("", "function"):
        raise InvalidRequestError(
            f"{where} has type {kind[:40]!r}: only 'function' is supported", "unsupported"
        )
    function: JsonObject = _expect(holder.get("function"), dict, f"{where}.function")
    if not TOOL_NAME.fullmatch(_expect(function.get("name"), str, f"{where}.function.name")):
        raise InvalidRequestError(f"{where}.function.name must be 1 to 256 letters, digits or any of _-.:/")
    return function


def _call(call: Any, where: str, default_id: str) -> JsonObject:
    function = _function(call, where)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{where}.function.arguments is not valid JSON: {error}") from None
    arguments = _optional({"arguments": arguments}, "arguments", dict, f"{where}.function")
    return {
        "id": _optional(call, "id", str, where) or default_id,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def read_tools(tools: list[JsonObject]) -> dict[str, JsonObject]:
    """The tools by name, each with a description and parameters."""
    result: dict[str, JsonObject] = {}
    for index, tool in enumerate(tools):
        given, where = _function(tool, f"tools[{index}]"), f"tools[{index}].function"
        if (name := given["name"]) in result:
            raise InvalidRequestError(f"{where}.name: two tools are named {name!r}")
        parameters = _optional(given, "parameters", dict, where) or {"type": "object", "properties": {}}
        if parameters.get("type", "object") != "object":
            raise InvalidRequestError(f"{where}.parameters must be a schema of type 'object'")
        description = _optional(given, "description", str, where)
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
            raise InvalidRequestError(f"tool_choice's mode must be 'auto' or 'required', not {mode[:40]!r}")
        listed = enumerate(_expect(allowed.get("tools"), list, "tool_choice.tools"))
        names = [_chosen(each, tools, f"tool_choice.tools[{index}]") for index, each in listed]
    else:
        return ToolChoice([_chosen(choice, tools, "tool_choice")], must_call=True, only_one=True)
    if mode == "required" and not names:
        raise InvalidRequestError("tool_choice is 'required', but there are no tools")
    return ToolChoice(names, mode == "required")


def _chosen(choice: object, tools: dict[str, JsonObject], where: str) -> str:
    choice = _expect(choice, dict, where)
    name: str = _function({"function": choice} | choice if "name" in choice else choice, where)["name"]
    if name not in tools:
        raise InvalidRequestError(f"{where} names {name!r}, which is not among the tools")
    return name
