"""Readies a JSON Schema for llguidance."""

from collections.abc import Iterator

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import JsonObject

# One space after each separator is what models have seen most. Free spacing lets them run on for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_OPENERS = {"additionalProperties", "patternProperties", "minProperties"}
_MAX_DEPTH = 64


def prepared_schema(schema: JsonObject, subject: str) -> JsonObject:
    copy = _copied(schema, subject, 0)
    assert isinstance(copy, dict)
    nodes = list(_subschemas(copy))
    if not any(map(_combines, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    return copy | {"x-guidance": _OPTIONS}


def _copied(value: object, subject: str, depth: int) -> object:
    if depth > _MAX_DEPTH:
        raise InvalidRequestError(f"{subject} nests deeper than {_MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {key: _copied(item, subject, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item, subject, depth + 1) for item in value]
    return value


def _subschemas(node: object) -> Iterator[JsonObject]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _NESTED:
                yield from _subschemas(value)
            elif key in _MAPS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))


def _combines(node: JsonObject) -> bool:
    """Whether one object may get its keys from several schemas. Closing any of them would then be wrong."""
    shaped = "properties" in node or "required" in node
    several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    exclusive = "oneOf" in node and "discriminator" not in node
    return several or exclusive or len(node.keys() & {"allOf", "anyOf", "oneOf", "$ref"}) + shaped > 1


def _lists_its_keys(node: JsonObject) -> bool:
    """JSON Schema allows unlisted keys by default, but nobody wants a model to invent them."""
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or node.keys() & _OPENERS:
        return False
    return not node.keys() & {"enum", "const"} and all(
        isinstance(key, str) and key in properties for key in required
    )
