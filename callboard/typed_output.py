"""From a Python type to a JSON Schema, and from a model's JSON back to that type.

pydantic writes the schema and parses if any part of the type is pydantic's, and msgspec does otherwise. Their schemas
allow some values that their parsers reject, so we add formats and patterns that keep the model from writing those.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
from msgspec import inspect as kinds
from msgspec.structs import replace

from callboard.protocols.dialects.constraints import read_format
from callboard.protocols.dialects.fields import Body, RequestBuilder
from callboard.protocols.errors import InvalidOutputError, InvalidRequestError
from callboard.protocols.replies import Reply
from callboard.protocols.requests import Complete, JsonObject

# msgspec takes no years, months or weeks.
_DURATION = r"^P(\d+D|(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))$"
# The keys that parse into each type. Both libraries have these names for the types.
_KEYS: dict[str, JsonObject] = {
    "int": {"pattern": "^(0|-?[1-9][0-9]*)$"},
    "float": {"format": "decimal"},
    "decimal": {"format": "decimal"},
    "date": {"format": "date"},
    "timedelta": {"pattern": _DURATION},
    "uuid": {"format": "uuid"},
}


class Shape(NamedTuple):
    schema: JsonObject
    parse: Callable[[str], Any]


def shape_of_format(response_format: Any) -> Shape | None:
    """`response_format` is a type, or one of OpenAI's dicts. None stands for plain text."""
    if isinstance(response_format, Mapping):
        builder = RequestBuilder(Complete, "format")
        read_format(builder, Body({"response_format": dict(response_format)}).child("response_format"))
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
            names = _KEYS.get(schema.get("keys_schema", {}).get("type"))
            return super().dict_schema(schema) | ({"propertyNames": dict(names)} if names else {})

        def datetime_schema(self, schema: JsonObject) -> Any:
            is_naive = schema.get("tz_constraint") == "naive"
            return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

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
    try:
        schema = msgspec.json.schema(kind, schema_hook=_schema_of_path)
    except TypeError:
        schema = _schema_with_path_defaults(kind)
    _add_formats(kinds.type_info(kind), schema, dict(schema.get("$defs", {})))
    return Shape(schema, msgspec.json.Decoder(kind, dec_hook=lambda path, text: path(text)).decode)


def _schema_with_path_defaults(kind: Any) -> JsonObject:
    """The schema of a type with a path as a default. msgspec has no hook for that, so this calls its private steps."""
    steps, info = import_module("msgspec._json_schema"), kinds.type_info(kind)
    named = steps._collect_component_types([info])
    for each in named.values():
        for field in getattr(each, "fields", ()):
            if field.default is not msgspec.NODEFAULT:
                field.default = msgspec.to_builtins(field.default, str_keys=True, enc_hook=os.fspath)
    names = steps._build_name_map(named)
    schema_of = steps._SchemaGenerator(names, _schema_of_path).to_schema
    return {**schema_of(info), "$defs": {names[cls]: schema_of(each, False) for cls, each in named.items()}}


def _allow_repeats(schema: JsonObject) -> JsonObject:
    """Drops `uniqueItems`: a set drops repeated items, so they need not spoil an answer."""
    if schema.get("minItems", 0) <= 1:
        schema.pop("uniqueItems", None)
    return schema


def _schema_of_path(kind: type) -> JsonObject:
    if not issubclass(kind, PurePath):
        raise TypeError(f"{kind.__name__} has no JSON form")
    return {"type": "string"}


def _add_formats(kind: kinds.Type, schema: Any, unvisited: JsonObject) -> None:
    """Adds formats where msgspec's schema allows any string, and only certain strings parse."""
    if not isinstance(schema, dict):
        return
    inner: list[tuple[kinds.Type, Any]] = [(kind, option) for option in schema.get("anyOf", ())]
    is_string = schema.get("type") == "string"
    match kind:
        case kinds.BytesType() | kinds.ByteArrayType() | kinds.MemoryViewType():
            raise TypeError("msgspec would read `bytes` as base64, which a model cannot write: use `str`")
        case kinds.DateTimeType() | kinds.TimeType() if is_string:
            schema.setdefault("format", _time_format(kind))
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
            if names := _keys_of(kind.key_type):
                schema.setdefault("propertyNames", names)
            inner.append((kind.value_type, schema.get("additionalProperties")))
        case kinds.TupleType():
            inner += zip(kind.item_types, schema.get("prefixItems", ()), strict=False)
        case kinds.StructType() | kinds.DataclassType() | kinds.TypedDictType() | kinds.NamedTupleType():
            name = schema.get("$ref", "").rpartition("/")[2]
            if unvisited.get(name, {}).get("title", "").partition("[")[0] == kind.cls.__name__:
                definition = unvisited.pop(name)
                properties, items = definition.get("properties", {}), definition.get("prefixItems", [])
                inner += [(field.type, properties.get(field.encode_name)) for field in kind.fields]
                # From the end, because a tag may come before the fields.
                inner += zip([field.type for field in kind.fields][::-1], items[::-1], strict=False)
    for part, part_schema in inner:
        _add_formats(part, part_schema, unvisited)


def _time_format(kind: kinds.DateTimeType | kinds.TimeType) -> str:
    if isinstance(kind, kinds.TimeType):
        return "partial-time" if kind.tz is False else "time"
    return "date-time-local" if kind.tz is False else "date-time"


def _keys_of(kind: kinds.Type) -> JsonObject:
    match kind:
        case kinds.Metadata():
            return _keys_of(kind.type)
        case kinds.DateTimeType() | kinds.TimeType():
            return {"format": _time_format(kind)}
        case kinds.EnumType():
            return {"enum": [str(member.value) for member in kind.cls]}
        case kinds.LiteralType():
            return {"enum": list(map(str, kind.values))}
    return dict(_KEYS.get(type(kind).__name__.removesuffix("Type").lower(), {}))
