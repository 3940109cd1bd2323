"""Readies a JSON Schema for llguidance, and refuses what would crash or stall that library.

Two schemas come out. `whole` is the caller's, in the words of draft 2020-12 and with every `$ref` pointing into one
`$defs`. `for_grammar` is a copy whose objects are closed to unlisted keys, and whose keywords llguidance can take.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import JsonObject

from .duplicate_keys import allows_unlisted_keys
from .nesting import greatest_depth
from .relaxing import MAX_OPTIONAL, Relaxer
from .values import has_optional_keys

MAX_PATTERN_LENGTH = 4096

# One space after each separator is what models have seen most. Free spacing lets them run on for ever.
OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
_NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"),
    *("if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_KEEP_OPEN = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
_NO_OPS: dict[str, tuple[object, ...]] = {"uniqueItems": (False,), "propertyNames": ({}, {"type": "string"})}
_MAX_JSON_DEPTH = 64
_MAX_DEPTH = 128
_MAX_KEYS = 2000
_MAX_BOUND = 10**18


class Subject(NamedTuple):
    """The part of a request that a grammar comes from, as an error names it."""

    path: str
    qualifier: str = ""
    """Words to follow the path, with a space after them."""

    def refusal(self, problem: object) -> InvalidRequestError:
        return InvalidRequestError(f"{self.qualifier}cannot be enforced: {problem}", path=self.path)


@dataclass(frozen=True)
class Schema:
    subject: Subject
    for_grammar: JsonObject
    whole: JsonObject
    """What the caller wrote, in the latest draft's words."""
    loosened: bool
    """Whether `for_grammar` allows more than `whole`, so that an answer has to be checked."""
    has_optional_keys: bool
    has_unlisted_keys: bool
    """Whether the grammar may allow keys that it cannot keep from repeating."""

    @property
    def needs_check(self) -> bool:
        return self.loosened or self.has_unlisted_keys


def prepared_schema(schema: JsonObject, subject: Subject) -> Schema:
    try:
        whole: JsonObject = _copied(schema, 0)
        nodes = _reachable(whole)
        _check_sizes(nodes)
        whole = _with_own_definitions(whole, nodes)
        for node in nodes:
            _drop_no_op_keywords(node)
            _modernise(node)
        prepared = _for_grammar(whole, subject)
        if prepared.loosened:
            _check_patterns(_reachable(whole))
    except ValueError as error:
        raise subject.refusal(error) from None
    return prepared


def _with_own_definitions(root: JsonObject, nodes: list[JsonObject]) -> JsonObject:
    """Points every `$ref` into a new `$defs`. zod's point anywhere, also into keywords that are to be rewritten."""
    referring = [node for node in nodes if node.get("$ref", "#") != "#"]
    targets = {node["$ref"]: _resolved(root, node["$ref"]) for node in referring}
    names = {pointer: str(number) for number, pointer in enumerate(targets)}
    for node in referring:
        node["$ref"] = f"#/$defs/{names[node['$ref']]}"
    for node in nodes:
        for keyword in ("$defs", "definitions", "$schema", "$id", "id"):
            node.pop(keyword, None)
    root["$defs"] = {names[pointer]: target for pointer, target in targets.items()}
    return root


def _for_grammar(whole: JsonObject, subject: Subject) -> Schema:
    root = deepcopy(whole)
    nodes, definitions = _reachable(root), root["$defs"]
    if not any(map(_combines, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    for node in nodes:
        _narrow_bounds(node)
    unlisted = any(map(allows_unlisted_keys, nodes)) or any(each is True for each in definitions.values())

    def resolve(node: object) -> JsonObject:
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            node = _resolved(root, node["$ref"])
        return node if isinstance(node, dict) else {}

    def define(node: object) -> JsonObject:
        definitions[name := str(len(definitions))] = node
        return {"$ref": f"#/$defs/{name}"}

    relaxer = Relaxer(resolve, define)
    relaxer.relax(nodes)
    optional = any(map(has_optional_keys, nodes))
    if optional and (recursive := [node for node in nodes if node.get("$ref") == "#"]):
        # Parts of this schema will be compiled by themselves, where "#" would mean the part.
        for node in recursive:
            node["$ref"] = f"#/$defs/{len(definitions)}"
        define({keyword: value for keyword, value in root.items() if keyword != "$defs"})
    return Schema(subject, root | {"x-guidance": OPTIONS}, whole, relaxer.loosened, optional, unlisted)


def _copied(value: Any, depth: int) -> Any:
    if depth > _MAX_JSON_DEPTH:
        raise ValueError(f"it nests deeper than {_MAX_JSON_DEPTH} levels")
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
            elif key in _BY_NAME and isinstance(value, dict):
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
        raise ValueError(f"it is too complex: its $refs may nest deeper than {_MAX_DEPTH} levels")
    if references["#"]:
        for node in nodes.values():
            if node is not root:
                _check_base(node)
    return list(nodes.values())


def _resolved(root: JsonObject, pointer: str) -> object:
    if pointer != "#" and not pointer.startswith("#/"):
        raise ValueError(
            f"$ref {pointer[:100]!r} is not supported: it must be a local pointer, such as '#/$defs/Name'"
        )
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {pointer[:100]!r} points to nothing") from None
        _check_base(node)
    return node


def _check_base(node: object) -> None:
    """An inner id changes what the pointers below it mean, so they would lead past the checks here."""
    # A plain `id` is only zod's name for a definition, and is dropped.
    if isinstance(node, dict) and isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
        raise ValueError("an inner $id is not supported together with $ref")


def _keys(node: JsonObject, keyword: str) -> set[str]:
    return set(map(str, node[keyword])) if isinstance(node.get(keyword), dict | list) else set()


def _patterns(node: JsonObject) -> list[str]:
    return [
        each for each in (node.get("pattern"), *_keys(node, "patternProperties")) if isinstance(each, str)
    ]


def _check_sizes(nodes: list[JsonObject]) -> None:
    if (
        len({key for node in nodes for key in _keys(node, "properties") | _keys(node, "required")})
        > _MAX_KEYS
    ):
        raise ValueError(f"it names more than {_MAX_KEYS} properties")
    for node in nodes:
        if len(_keys(node, "properties") - _keys(node, "required")) > MAX_OPTIONAL:
            raise ValueError(f"an object has more than {MAX_OPTIONAL} optional properties")
        if any(len(pattern) > MAX_PATTERN_LENGTH for pattern in _patterns(node)):
            raise ValueError(f"a pattern is longer than {MAX_PATTERN_LENGTH} characters")
    # jsonschema would match these patterns by itself, with no deadline.
    if all(
        any(keyword in node for node in nodes) for keyword in ("patternProperties", "unevaluatedProperties")
    ):
        raise ValueError("unevaluatedProperties is not supported together with patternProperties")


def _check_patterns(nodes: list[JsonObject]) -> None:
    # Imported here, on a worker, because jsonschema is slow to import and most programs never need it.
    from .checking import compiled

    for pattern in {pattern for node in nodes for pattern in _patterns(node)}:
        try:
            compiled(pattern)
        except ValueError as error:
            raise ValueError(f"the pattern {pattern[:100]!r} cannot be used: {error}") from None


def _modernise(node: JsonObject) -> None:
    """Drafts 4 and 7, which zod writes, have other words for a few things."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(node.get("dependencies"), dict):
        node["dependentSchemas"] = {
            key: {"required": needs} if isinstance(needs, list) else needs
            for key, needs in node.pop("dependencies").items()
        }


def _narrow_bounds(node: JsonObject) -> None:
    """Generated schemas often spell out the range of an int64 or a double, which the library cannot take."""
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(node.get(key), int | float) and sign * node[key] > _MAX_BOUND:
            node[key] = sign * _MAX_BOUND


def _drop_no_op_keywords(node: JsonObject) -> None:
    """Generators write keywords that ask for nothing, such as `"required": null`, and the library refuses them."""
    for key, value in list(node.items()):
        if (value is None and key != "const") or value in _NO_OPS.get(key, ()):
            del node[key]


def _combines(node: JsonObject) -> bool:
    """Whether one object may be matched against several schemas. Closing any of them would then be wrong."""
    shaped = "properties" in node or "required" in node
    several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    exclusive = "oneOf" in node and "discriminator" not in node
    conditional = bool(node.keys() & {"if", "dependentSchemas"})
    return (
        several
        or exclusive
        or conditional
        or len(node.keys() & {"allOf", "anyOf", "oneOf", "$ref"}) + shaped > 1
    )


def _lists_its_keys(node: JsonObject) -> bool:
    """JSON Schema allows unlisted keys by default, but nobody wants a model to invent them."""
    if "patternProperties" in node and not node.keys() & {"properties", "additionalProperties", "required"}:
        return True
    if not isinstance(node.get("properties"), dict) or node.keys() & _KEEP_OPEN:
        return False
    return _keys(node, "required") <= _keys(node, "properties")
