"""From a Python type to a JSON Schema, and from a model's JSON back to that type."""

from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
from msgspec import inspect as kinds
from msgspec.structs import replace

from callboard.protocols.dialects.fields import Body, RequestBuilder
from callboard.protocols.dialects.options import read_format
from callboard.protocols.errors import InvalidOutputError, InvalidRequestError
from callboard.protocols.replies import Reply
from callboard.protocols.requests import Complete, JsonObject

# msgspec takes no years, months or weeks.
_DURATION = r"^P(\d+D|(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))$"
_INTEGER_KEYS = {"propertyNames": {"pattern": "^(0|-?[1-9][0-9]*)$"}}


class Shape(NamedTuple):
    schema: JsonObject
    parse: Callable[[str], Any]


def shape_of_format(response_format: Any) -> Shape | None:
    """`response_format` is a type, or one of OpenAI's dicts. None stands for plain text."""
    if isinstance(response_format, Mapping):
        builder = RequestBuilder(Complete, "format")
        read_format(Body({"response_format": dict(response_format)}).child("response_format"), builder)
        schema = builder.values.get("json_schema")
        return None if schema is None else Shape(schema, msgspec.json.decode)
    try:
        return shape_of(response_format)
    except Exception as error:
        raise InvalidRequestError(
            f"`response_format` must be a type that has a JSON schema: {error}"
        ) from None


def shape_of(kind: Any) -> Shape:
    shape = _pydantic_shape(kind) if any(map(_is_pydantic, _parts(kind, set()))) else _msgspec_shape(kind)
    for definition in (shape.schema, *shape.schema.get("$defs", {}).values()):
        # Parsing would drop any other key, so the model should not spend tokens on one.
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return shape


def with_parsed(reply: Reply[Any], shape: Shape) -> Reply[Any]:
    choices, rejection = list(reply.choices), None
    for choice in reply.choices:
        if choice.finish_reason == "stop":
            try:
                choices[choice.index] = replace(choice, parsed=shape.parse(choice.text))
            except Exception as error:
                # A validator of the type's own can reject what its schema allows, with any exception.
                rejection = rejection or error
    reply = replace(reply, choices=choices)
    if rejection:
        message = f"the answer fits the schema, but `response_format` rejected it: {rejection}"
        raise InvalidOutputError(message, reply=reply) from rejection
    return reply


def _parts(kind: Any, seen: set[type]) -> Iterator[Any]:
    """The type, and every type and annotation inside it."""
    yield kind
    inner = get_args(kind)
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        inner = tuple(get_type_hints(kind, include_extras=True).values())
    for part in inner:
        yield from _parts(part, seen)


def _is_pydantic(part: Any) -> bool:
    module = getattr(part, "__module__", None) or ""
    return module.partition(".")[0] in ("pydantic", "annotated_types") or any(
        hasattr(part, name)
        for name in ("model_json_schema", "__get_pydantic_core_schema__", "__pydantic_fields__")
    )


def _pydantic_shape(kind: Any) -> Shape:
    # Not a dependency: whoever has such a type has installed it.
    pydantic, json_schema = import_module("pydantic"), import_module("pydantic.json_schema")

    class Generator(json_schema.GenerateJsonSchema):  # type: ignore[name-defined, misc]
        """Says what pydantic will parse, where its own schema allows more or less."""

        def dict_schema(self, schema: JsonObject) -> Any:
            has_integer_keys = schema.get("keys_schema", {}).get("type") == "int"
            return (_INTEGER_KEYS if has_integer_keys else {}) | super().dict_schema(schema)

        def decimal_schema(self, schema: JsonObject) -> Any:
            result = super().decimal_schema(schema)
            for option in result.get("anyOf", ()):
                option.update({"format": "decimal"} if option["type"] == "string" else {})
            return result

        def set_schema(self, schema: JsonObject) -> Any:
            return _allow_repeats(super().set_schema(schema))

        frozenset_schema = set_schema

    if hasattr(kind, "model_json_schema"):
        return Shape(kind.model_json_schema(schema_generator=Generator), kind.model_validate_json)
    adapter = pydantic.TypeAdapter(kind)
    return Shape(adapter.json_schema(schema_generator=Generator), adapter.validate_json)


def _msgspec_shape(kind: Any) -> Shape:
    schema = msgspec.json.schema(kind, schema_hook=_schema_of_path)
    _add_formats(kinds.type_info(kind), schema, dict(schema.get("$defs", {})))
    return Shape(schema, msgspec.json.Decoder(kind, dec_hook=lambda path, text: path(text)).decode)


def _allow_repeats(schema: JsonObject) -> JsonObject:
    """A set drops what is repeated, so that need not spoil an answer."""
    if schema.get("minItems", 0) <= 1:
        schema.pop("uniqueItems", None)
    return schema


def _schema_of_path(kind: type) -> JsonObject:
    if not issubclass(kind, PurePath):
        raise TypeError(f"{kind.__name__} has no JSON form")
    return {"type": "string"}


def _add_formats(kind: kinds.Type, schema: Any, unvisited: JsonObject) -> None:
    """msgspec's schema allows any string for some types that only certain strings parse into."""
    if not isinstance(schema, dict):
        return
    inner: list[tuple[kinds.Type, Any]] = [(kind, option) for option in schema.get("anyOf", ())]
    is_string = schema.get("type") == "string"
    match kind:
        case kinds.BytesType() | kinds.ByteArrayType() | kinds.MemoryViewType():
            raise TypeError("msgspec would read `bytes` as base64, which a model cannot write: use `str`")
        case kinds.DateTimeType(tz=None) if is_string:
            schema.setdefault("format", "date-time")
        case kinds.TimeType(tz=None) if is_string:
            schema.setdefault("format", "time")
        case kinds.TimeDeltaType() if is_string:
            schema.pop("format", None)
            schema.setdefault("pattern", _DURATION)
        case kinds.Metadata():
            inner = [(kind.type, schema)]
        case kinds.UnionType():
            inner = [(member, schema) for member in kind.types]
        case kinds.CollectionType():
            inner.append((kind.item_type, _allow_repeats(schema).get("items")))
        case kinds.DictType() if schema.get("type") == "object":
            schema.update(_INTEGER_KEYS if isinstance(kind.key_type, kinds.IntType) else {})
            inner.append((kind.value_type, schema.get("additionalProperties")))
        case kinds.TupleType():
            inner += zip(kind.item_types, schema.get("prefixItems", ()), strict=False)
        case kinds.StructType() | kinds.DataclassType() | kinds.TypedDictType():
            name = schema.get("$ref", "").rpartition("/")[2]
            if unvisited.get(name, {}).get("title", "").partition("[")[0] == kind.cls.__name__:
                properties = unvisited.pop(name).get("properties", {})
                inner += [(field.type, properties.get(field.encode_name)) for field in kind.fields]
    for part, part_schema in inner:
        _add_formats(part, part_schema, unvisited)
