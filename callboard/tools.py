"""Plain functions as tools: their schemas, and running the calls that a model makes."""

import functools
import inspect
import json
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Annotated, Any, NotRequired, get_args, get_origin, get_type_hints

import anyio.to_thread
import docstring_parser
import msgspec
from typing_extensions import TypedDict

from callboard.protocols.errors import InvalidRequestError, ToolError
from callboard.protocols.events import ToolCall
from callboard.protocols.image_formats import READABLE, format_of
from callboard.protocols.requests import JsonObject

from . import images, typed_output

# Not the engine's logger, which a client does without.
log = logging.getLogger(__name__)

Tool = Mapping[str, Any] | Callable[..., Any]


class Function:
    """A function with the definition that the model sees."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        described = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(described, "__name__", type(described).__name__)
        # What the application has bound, such as a user's id, is not the model's to choose.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        self._parameters = [
            _resolved(parameter, described)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in bound
        ]
        fields = {parameter.name: _field(parameter) for parameter in self._parameters}
        # Pydantic accepts only this TypedDict on Python 3.11.
        shape = typed_output.shape_of(TypedDict("Arguments", fields))  # type: ignore[operator]
        self._parse = shape.parse
        docstring = docstring_parser.parse(inspect.getdoc(described) or "")
        self.definition = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": (docstring.description or "").strip(),
                "parameters": self._described(shape.schema, docstring),
            },
        }

    def call(self, arguments: str) -> Any:
        try:
            values = self._read(arguments)
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from None
        by_position = [
            values.pop(parameter.name, parameter.default)
            for parameter in self._parameters
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return self._function(*by_position, **values)

    def _read(self, arguments: str) -> Any:
        given = msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
        names = [parameter.name for parameter in self._parameters]
        if unknown := [name for name in given if name not in names]:
            raise TypeError(f"{self.name} has no argument {unknown[0]!r}: it takes {names}")
        return self._parse(json.dumps(given))

    def _described(self, schema: JsonObject, docstring: docstring_parser.Docstring) -> JsonObject:
        """The schema with descriptions, and with `properties` at the top, where templates look for them."""
        definitions = schema.pop("$defs", {})
        if "$ref" in schema:
            schema = definitions.pop(schema["$ref"].rpartition("/")[2])
        notes = {each.arg_name: each.description for each in docstring.params}
        properties = {}
        for parameter in self._parameters:
            about = properties[parameter.name] = schema["properties"][parameter.name]
            about.pop("title", None)
            if note := _note(parameter.annotation) or notes.get(parameter.name):
                about.setdefault("description", note)
            if isinstance(parameter.default, str | int):
                about["default"] = parameter.default
        required = [each.name for each in self._parameters if each.default is each.empty]
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | {"additionalProperties": False} | ({"$defs": definitions} if definitions else {})


class Toolbox:
    """One request's tools. A call that goes wrong gets a result that says so, for the model to read."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.definitions: list[Mapping[str, Any]] = []
        self._functions: dict[str, Function] = {}
        for tool in tools:
            if not callable(tool):
                self.definitions.append(tool)
                continue
            try:
                function = Function(tool)
            except Exception as error:
                raise InvalidRequestError(f"{tool!r} cannot be a tool: {error}") from None
            self._functions[function.name] = function
            self.definitions.append(function.definition)

    async def run(self, calls: Sequence[ToolCall]) -> list[JsonObject]:
        def boxed(call: ToolCall) -> tuple[Any]:
            """Trio refuses a bare coroutine from a thread."""
            return (self._call(call),)

        messages = []
        for call in self._checked(calls):
            with _answering(call) as message:
                # The engine shares the loop, so a function that blocks must not run on it.
                (result,) = await anyio.to_thread.run_sync(boxed, call, abandon_on_cancel=True)
                message["content"] = _content(await result if inspect.isawaitable(result) else result)
            messages.append(message)
        return messages

    def run_blocking(
        self, calls: Sequence[ToolCall], wait: Callable[[Awaitable[Any]], Any]
    ) -> list[JsonObject]:
        messages = []
        for call in self._checked(calls):
            with _answering(call) as message:
                result = self._call(call)
                message["content"] = _content(wait(result) if inspect.isawaitable(result) else result)
            messages.append(message)
        return messages

    def _checked(self, calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
        """Raises for a call to a tool without a function, which is the application's mistake and not the model's."""
        offered = {definition["function"]["name"] for definition in self.definitions}
        for call in calls:
            if call.name in offered and call.name not in self._functions:
                raise TypeError(f"the tool {call.name!r} was given as a dict, so it has no function to call")
        return calls

    def _call(self, call: ToolCall) -> Any:
        if call.name not in self._functions:
            raise ToolError(f"there is no tool {call.name!r}: the tools are {list(self._functions)}")
        return self._functions[call.name].call(call.arguments)


@contextmanager
def _answering(call: ToolCall) -> Iterator[JsonObject]:
    message: JsonObject = {"role": "tool", "tool_call_id": call.id, "name": call.name}
    try:
        yield message
    except ToolError as error:
        message["content"] = str(error)
    except Exception as error:
        # The error's text may hold secrets, such as a database's password, and the model repeats what it reads.
        log.exception("tool failed", extra={"tool": call.name})
        message["content"] = f"The tool failed with {type(error).__name__}."


def _resolved(parameter: inspect.Parameter, function: Callable[..., Any]) -> inspect.Parameter:
    """Evaluates one parameter's annotation. The function's others may be imported only for type checkers."""
    kind, default = parameter.annotation, parameter.default
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"kind": Any if kind is parameter.empty else kind})
    kind = get_type_hints(holder, names, include_extras=True)["kind"]
    field_info: type[Any] | tuple[()] = getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ())
    if isinstance(default, field_info):
        # `= Field(...)` describes the argument, and pydantic fills in its real default.
        kind, default = Annotated[kind, default], parameter.empty if default.is_required() else None
    return parameter.replace(annotation=kind, default=default)


def _field(parameter: inspect.Parameter) -> Any:
    kind = parameter.annotation
    return kind if parameter.default is parameter.empty else NotRequired[kind]


def _note(annotation: Any) -> str | None:
    """The text in `Annotated[str, "A city"]`."""
    extras = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((extra for extra in extras if isinstance(extra, str)), None)


def _content(result: Any) -> str | list[Any]:
    if images.is_pillow_image(result) or (isinstance(result, bytes) and format_of(result) in READABLE):
        return [result]
    value = msgspec.to_builtins(result, builtin_types=(bytes, bytearray), str_keys=True, enc_hook=_as_builtin)
    if isinstance(value, bytes | bytearray):
        return value.decode()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_text(data: bytes) -> str:
    return data.decode()
