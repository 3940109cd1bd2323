"""The shapes of a request's free-form fields, for the JSON Schema.

Requests hold these as plain objects, and the engine reads them leniently, because a history may hold whatever a model
or a tool once wrote. These types describe what a frontend should write.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from .requests import JsonObject


class _Typed(Struct, kw_only=True, tag_field="type"):
    pass


class TextPart(_Typed, tag="text"):
    text: str


class RefusalPart(_Typed, tag="refusal"):
    refusal: str


class ImageUrl(Struct):
    """`url` is a data URL: the server never fetches a file."""

    url: str
    detail: Literal["low", "high", "auto"] | None = None


class ImagePart(_Typed, tag="image_url"):
    image_url: ImageUrl | str


class FunctionCall(Struct):
    """`arguments` is an object, or its JSON text."""

    name: str
    arguments: str | JsonObject | None = None


class MessageToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class _Turn(Struct, kw_only=True, tag_field="role"):
    name: str | None = None


class SystemMessage(_Turn, tag="system"):
    content: str | list[str | TextPart]


class DeveloperMessage(SystemMessage, tag="developer"):
    """The same as a system message."""


class UserMessage(_Turn, tag="user"):
    content: str | list[str | TextPart | ImagePart]


class AssistantMessage(_Turn, tag="assistant"):
    """An earlier answer. `reasoning` and `thinking` are other names for `reasoning_content`."""

    content: str | list[str | TextPart | RefusalPart] | None = None
    tool_calls: list[MessageToolCall] | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None


class ToolMessage(_Turn, tag="tool"):
    """A call's result. An object is shown to the model as JSON."""

    content: str | JsonObject | list[str | TextPart | ImagePart] | None
    tool_call_id: str | None = None


class FunctionMessage(ToolMessage, tag="function"):
    """The same as a tool message."""


class FunctionDefinition(Struct):
    """`parameters` is a JSON Schema, which `strict` enforces."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    """With `defer_loading`, the prompt does not list the tool, so a message has to describe it."""

    type: Literal["function"] = "function"
    function: FunctionDefinition
    defer_loading: bool = False


class FunctionName(Struct):
    name: str


class NamedToolChoice(_Typed, tag="function"):
    function: FunctionName


class AllowedTools(Struct):
    tools: list[NamedToolChoice]
    mode: Literal["auto", "required"] = "auto"


class AllowedToolsChoice(_Typed, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ExtraFile(Struct):
    text: str
    filename: str | UnsetType = UNSET


ChatMessage = (
    SystemMessage | DeveloperMessage | UserMessage | AssistantMessage | ToolMessage | FunctionMessage
)

FIELD_SHAPES: dict[tuple[str, str], Any] = {
    ("Chat", "tools"): list[Tool],
    ("Chat", "tool_choice"): Literal["auto", "none", "required"] | NamedToolChoice | AllowedToolsChoice,
    ("Infill", "extra"): list[ExtraFile],
}
