"""Readies a JSON Schema for llguidance, and turns away what would crash or stall it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import JsonObject

from .nesting import greatest_depth

MAX_PATTERN_LENGTH = 4096

# One space after each separator is what models have seen most. Free spacing lets them run on for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_KEEP_OPEN = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
_IDLE: dict[str, tuple[object, ...]] = {"uniqueItems": (False,), "propertyNames": ({}, {"type": "string"})}
_MAX_JSON_DEPTH = 64
_MAX_DEPTH = 128
_MAX_KEYS = 2000
_MAX_OPTIONAL = 400
_MAX_BOUND = 10**18


class _Refusal(Exception):
    """Says what is wrong, to follow the schema's name."""


def prepared_schema(schema: JsonObject, subject: str) -> JsonObject:
    """A copy that allows nothing that `schema` does not."""
    try:
        root: JsonObject = _copied(schema, 0)
        nodes = _reachable(root)
        if (
            len({key for node in nodes for key in _keys(node, "properties") | _keys(node, "required")})
            > _MAX_KEYS
        ):
            raise _Refusal(f"it names more than {_MAX_KEYS} properties")
        for node in nodes:
            _check_size(node)
            _narrow_bounds(node)
            _drop_idle_keywords(node)
    except _Refusal as refusal:
        raise InvalidRequestError(f"Cannot enforce {subject}: {refusal}") from None
    if not any(map(_combines, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    return root | {"x-guidance": _OPTIONS}


def _copied(value: Any, depth: int) -> Any:
    if depth > _MAX_JSON_DEPTH:
        raise _Refusal(f"it nests deeper than {_MAX_JSON_DEPTH} levels")
    if isinstance(value, dict):
        return {str(key): _copied(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item, depth + 1) for item in value]
    return value


def _subschemas(node: object, depth: int = 1) -> Iterator[tuple[JsonObject, int]]:
    """The schemas that apply within this one, with their depths. Definitions apply only by reference."""
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item, depth)
    elif isinstance(node, dict):
        yield node, depth
        for key, value in node.items():
            if key in _NESTED:
                yield from _subschemas(value, depth + 1)
            elif key in ("properties", "patternProperties") and isinstance(value, dict):
                yield from _subschemas(list(value.values()), depth + 1)


def _reachable(root: JsonObject) -> list[JsonObject]:
    nodes: dict[int, JsonObject] = {}
    heights: dict[str, int] = {}
    references: dict[str, set[str]] = {}
    pending = ["#"]
    while pending:
        if (pointer := pending.pop()) not in heights:
            found = list(_subschemas(_resolved(root, pointer)))
            nodes.update((id(node), node) for node, _ in found)
            heights[pointer] = max((depth for _, depth in found), default=1)
            references[pointer] = {str(node["$ref"]) for node, _ in found if "$ref" in node}
            pending += references[pointer]
    if greatest_depth(heights, references) > _MAX_DEPTH:
        raise _Refusal(f"it is too complex: its $refs may nest deeper than {_MAX_DEPTH} levels")
    if references["#"]:
        for node in nodes.values():
            if node is not root:
                _check_base(node)
    return list(nodes.values())


def _resolved(root: JsonObject, pointer: str) -> object:
    if pointer != "#" and not pointer.startswith("#/"):
        raise _Refusal(
            f"$ref {pointer[:100]!r} is not supported: it must be a local pointer, such as '#/$defs/Name'"
        )
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise _Refusal(f"$ref {pointer[:100]!r} points to nothing") from None
        _check_base(node)
    return node


def _check_base(node: object) -> None:
    """An inner id changes what the pointers below it mean, so they would lead past the checks here."""
    for key in ("$id", "id"):
        if isinstance(node, dict) and isinstance(node.get(key), str) and not node[key].startswith("#"):
            raise _Refusal(f"an inner {key} is not supported together with $ref")


def _keys(node: JsonObject, keyword: str) -> set[str]:
    return set(map(str, node[keyword])) if isinstance(node.get(keyword), dict | list) else set()


def _check_size(node: JsonObject) -> None:
    if len(_keys(node, "properties") - _keys(node, "required")) > _MAX_OPTIONAL:
        raise _Refusal(f"an object has more than {_MAX_OPTIONAL} optional properties")
    for pattern in (node.get("pattern"), *_keys(node, "patternProperties")):
        if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH:
            raise _Refusal(f"a pattern is longer than {MAX_PATTERN_LENGTH} characters")


def _narrow_bounds(node: JsonObject) -> None:
    """Generated schemas often spell out the range of an int64 or a double, which the library cannot take."""
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(node.get(key), int | float) and sign * node[key] > _MAX_BOUND:
            node[key] = sign * _MAX_BOUND


def _drop_idle_keywords(node: JsonObject) -> None:
    """Generators write keywords that ask for nothing, such as `"required": null`, and the library refuses them."""
    for key, value in list(node.items()):
        if (value is None and key != "const") or value in _IDLE.get(key, ()):
            del node[key]


def _combines(node: JsonObject) -> bool:
    """Whether one object may be matched against several schemas. Closing any of them would then be wrong."""
    shaped = "properties" in node or "required" in node
    several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    exclusive = "oneOf" in node and "discriminator" not in node
    return several or exclusive or len(node.keys() & {"allOf", "anyOf", "oneOf", "$ref"}) + shaped > 1


def _lists_its_keys(node: JsonObject) -> bool:
    """JSON Schema allows unlisted keys by default, but nobody wants a model to invent them."""
    if not isinstance(node.get("properties"), dict) or node.keys() & _KEEP_OPEN:
        return False
    return _keys(node, "required") <= _keys(node, "properties")
