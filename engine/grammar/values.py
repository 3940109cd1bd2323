"""Reads a prepared schema as a graph of values, in which `$ref`, `allOf` and `anyOf` have been worked out.

An object's keys may come from several subschemas, so a value stands for all those that apply in one place. Whatever
holds no optional key stays a schema, for llguidance to compile.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from llguidance import regex_to_lark

from callboard.protocols.requests import JsonObject

from .patterns import Pattern
from .relaxing import MAX_OPTIONAL, takes

_SCALAR_TYPES = ("null", "boolean", "integer", "number", "string")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength")
_SCALAR_WORDS = frozenset(("type", "pattern", "format", "multipleOf", *_BOUNDS))
_OWN_WORDS = _SCALAR_WORDS.union(
    ("enum", "const", "items", "prefixItems", "additionalItems", "minItems", "maxItems", "required"),
    ("properties", "patternProperties", "additionalProperties", "minProperties", "maxProperties"),
)
_REFERENCE = re.compile(r'"#/\$defs/(\d+)"')
# Merging unions multiplies them. A step is about a microsecond of work.
_MAX_STEPS = 4_000_000
_PART_STEPS = 4
_VALUE_STEPS = 200
# An answer cannot hold this many items, and a Lark repeat cannot count much further.
_MAX_COUNT = 2**30

# A subschema's own keywords, or the options of a union.
Part = JsonObject | list[Any]


@dataclass(eq=False)
class Value:
    """Any one of its options. With none, nothing fits it."""

    options: "list[Option]" = field(default_factory=list)


@dataclass(frozen=True)
class Leaf:
    schema: JsonObject


@dataclass(frozen=True)
class Array:
    prefix: list[Value]
    items: Value
    least: int
    most: int | None


@dataclass(frozen=True)
class Object:
    listed: dict[str, Value]
    required: frozenset[str]
    patterned: dict[str, Value]
    """By a Lark pattern for the whole key."""
    strings: dict[str, Leaf]
    """By the same, the keys of each pattern that matches no listed key. Unlike the pattern, a leaf takes escapes."""
    additional: Value
    least: int
    most: int | None
    """`least` and `most` count the keys that are not listed."""


Option = Value | Leaf | Array | Object


def has_optional_keys(node: JsonObject) -> bool:
    required = set(map(str, _list(node, "required")))
    return any(key not in required for key in _dict(node, "properties"))


def lists_values(part: Part) -> bool:
    return isinstance(part, dict) and ("enum" in part or "const" in part)


def values_of(root: JsonObject) -> list[Value]:
    """The root's value, and then all the others. Raises `ValueError` if there are too many."""
    return SchemaReader(root).read()


def _list(node: JsonObject, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []


def _dict(node: JsonObject, keyword: str) -> JsonObject:
    return value if isinstance(value := node.get(keyword), dict) else {}


def counts(nodes: list[JsonObject], least: str, most: str) -> tuple[int, int | None]:
    def given(keyword: str) -> list[int]:
        return [
            int(min(node[keyword], _MAX_COUNT)) for node in nodes if type(node.get(keyword)) in (int, float)
        ]

    upper = min(given(most), default=_MAX_COUNT)
    return max(given(least), default=0), upper if upper < _MAX_COUNT else None


def _allows(node: JsonObject, kind: str) -> bool:
    declared = node.get("type", kind)
    kinds = declared if isinstance(declared, list) else [declared]
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _only(node: JsonObject, words: frozenset[str]) -> JsonObject:
    return {word: value for word, value in node.items() if word in words}


def _children(part: Part) -> Iterator[object]:
    """The subschemas that are left inside a part."""
    if isinstance(part, list):
        yield from part
    else:
        yield from (part.get(word) for word in ("items", "additionalItems", "additionalProperties"))
        yield from _list(part, "prefixItems")
        yield from (*_dict(part, "properties").values(), *_dict(part, "patternProperties").values())


class SchemaReader:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._steps = 0
        self._values: dict[tuple[int, ...] | None, Value] = {None: Value()}
        self._pending: list[tuple[Value, list[Part]]] = []
        self._leaves: dict[str, list[Option]] = {}
        self._plain: dict[int, bool] = {}

    def read(self) -> list[Value]:
        root = self._value([self._root])
        while self._pending:
            value, parts = self._pending.pop()
            value.options = self._options(parts)
        return [root, *(value for value in self._values.values() if value is not root)]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("it is too complex: its objects and unions combine in too many ways")

    def _value(self, schemas: Iterable[object]) -> Value:
        return self._value_of_parts(self._parts(schemas))

    def _value_of_parts(self, parts: list[Part] | None) -> Value:
        if parts is None:
            return self._values[None]
        self._spend(_PART_STEPS * (len(parts) + 1))
        distinct = {id(part): part for part in parts}
        if (key := tuple(distinct)) not in self._values:
            self._spend(_VALUE_STEPS)
            self._values[key] = Value()
            self._pending.append((self._values[key], list(distinct.values())))
        return self._values[key]

    def _parts(self, schemas: Iterable[object]) -> list[Part] | None:
        """All that these schemas demand together, in the order written. None if one of them is `false`."""
        parts: list[Part] = []
        seen: set[int] = set()
        # The flag marks a part, as opposed to a schema that is still to be opened.
        stack: list[tuple[Any, bool]] = [(schema, False) for schema in schemas][::-1]
        while stack:
            self._spend(_PART_STEPS)
            node, is_part = stack.pop()
            if is_part:
                parts.append(node)
            elif node is False:
                return None
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                self._spend(len(node))
                stack += reversed(list(self._opened(node)))
        return parts

    def _opened(self, node: JsonObject) -> Iterator[tuple[Any, bool]]:
        own = (
            "properties" if "properties" in node else next((word for word in node if word in _OWN_WORDS), "")
        )
        for word, content in node.items():
            if own and word == own:
                yield node, True
            elif word == "$ref":
                yield self._root if content == "#" else self._root["$defs"][content.rpartition("/")[2]], False
            elif word == "allOf":
                yield from ((each, False) for each in _list(node, word))
            elif word in ("anyOf", "oneOf") and isinstance(content, list):
                yield content, True

    def _is_plain(self, part: Part) -> bool:
        """Whether there is no optional key inside the part, and no `$ref` that might lead to one."""
        if id(part) not in self._plain:
            children = [child for child in _children(part) if isinstance(child, dict)]
            groups = [_list(child, word) for child in children for word in ("allOf", "anyOf", "oneOf")]
            self._plain[id(part)] = (
                not (isinstance(part, dict) and has_optional_keys(part))
                and not any("$ref" in child for child in children)
                and all(map(self._is_plain, children))
                and all(self._is_plain(group) for group in groups if group)
            )
        return self._plain[id(part)]

    def _options(self, parts: list[Part]) -> list[Option]:
        if any(map(lists_values, parts)) or all(map(self._is_plain, parts)):
            return self._in_order(parts)
        return self._opened_options(parts)

    def _opened_options(self, parts: list[Part]) -> list[Option]:
        nodes = [part for part in parts if isinstance(part, dict)]
        for index, part in enumerate(parts):
            if isinstance(part, list):
                chosen = (self._parts([option]) for option in part)
                return [
                    self._value_of_parts([*parts[:index], *each, *parts[index + 1 :]])
                    for each in chosen
                    if each is not None
                ]
        options: list[Option] = []
        if scalars := [kind for kind in _SCALAR_TYPES if all(_allows(node, kind) for node in nodes)]:
            options += self._scalars(scalars, [_only(node, _SCALAR_WORDS) for node in nodes])
        if all(_allows(node, "array") for node in nodes):
            options.append(self._array(nodes))
        if all(_allows(node, "object") for node in nodes):
            options += self._object(nodes)
        return options

    def _scalars(self, kinds: list[str], nodes: list[JsonObject]) -> list[Option]:
        return self._leaf([{"type": kinds}, *nodes])

    def _in_order(self, parts: Iterable[Part]) -> list[Option]:
        return self._leaf(
            [_only(part, _OWN_WORDS) if isinstance(part, dict) else {"anyOf": part} for part in parts]
        )

    def _leaf(self, schemas: list[JsonObject]) -> list[Option]:
        """No option if nothing fits all the schemas."""
        schema: JsonObject = schemas[0] if len(schemas) == 1 else {"allOf": schemas or [True]}
        text = json.dumps(schema)
        self._spend(len(text) // 16)
        if text not in self._leaves:
            self._spend(_VALUE_STEPS + len(text))
            schema = schema | {"$defs": self._definitions_for(text)}
            self._leaves[text] = [Leaf(schema)] if takes(schema) else []
        return self._leaves[text]

    def _definitions_for(self, text: str) -> JsonObject:
        """The definitions that a schema's JSON leads to."""
        found: JsonObject = {}
        pending = _REFERENCE.findall(text)
        while pending:
            if (name := pending.pop()) not in found and name in self._root["$defs"]:
                found[name] = self._root["$defs"][name]
                self._spend(len(text := json.dumps(found[name])))
                pending += _REFERENCE.findall(text)
        return found

    def _array(self, nodes: list[JsonObject]) -> Array:
        def item(node: JsonObject, index: int) -> object:
            prefix = _list(node, "prefixItems")
            return prefix[index] if index < len(prefix) else node.get("items")

        length = max((len(_list(node, "prefixItems")) for node in nodes), default=0)
        *prefix, items = (self._value(item(node, index) for node in nodes) for index in range(length + 1))
        return Array(prefix, items, *counts(nodes, "minItems", "maxItems"))

    def _object(self, nodes: list[JsonObject]) -> list[Option]:
        required = [str(key) for node in nodes for key in _list(node, "required")]
        keys = dict.fromkeys([*(key for node in nodes for key in _dict(node, "properties")), *required])
        optional = len(keys.keys() - set(required))
        if optional > MAX_OPTIONAL:
            raise ValueError(f"an object has more than {MAX_OPTIONAL} optional properties")
        least, most = counts(nodes, "minProperties", "maxProperties")
        patterns = dict.fromkeys(pattern for node in nodes for pattern in _dict(node, "patternProperties"))
        self._spend(len(patterns) * sum(map(len, patterns)))
        # Only llguidance's own compiler takes the next two forms.
        if optional and (least or most is not None):
            return self._in_order([*nodes, {"type": "object"}])
        try:
            whole = {pattern: regex_to_lark(Pattern(pattern).whole(), "dw") for pattern in patterns}
        except ValueError:
            return self._in_order([*nodes, {"type": "object"}])
        if most is not None and most < max(least, len(keys)):
            return []
        self._spend(sum(map(len, keys)) + _PART_STEPS * len(keys) * len(nodes))
        members = [self._members(node, list(keys)) for node in nodes]
        listed = {key: self._value(schema for each in members for schema in each[key]) for key in keys}
        patterned = {
            whole[pattern]: self._value(
                _dict(node, "patternProperties").get(pattern, node.get("additionalProperties"))
                for node in nodes
            )
            for pattern in patterns
        }
        strings = {
            whole[pattern]: leaf
            for pattern in patterns
            if not self._any_matches(pattern, list(keys))
            for leaf in self._leaf([{"type": "string", "pattern": pattern}])
            if isinstance(leaf, Leaf)
        }
        additional = self._value(node.get("additionalProperties") for node in nodes)
        least, most = max(least - len(keys), 0), None if most is None else most - len(keys)
        return [Object(listed, frozenset(required), patterned, strings, additional, least, most)]

    def _any_matches(self, pattern: str, keys: list[str]) -> bool:
        """llguidance does the matching, since it cannot backtrack."""
        return bool(keys and self._leaf([{"enum": keys, "pattern": pattern}]))

    def _members(self, node: JsonObject, keys: list[str]) -> dict[str, list[object]]:
        """The subschemas of one node that apply to each key."""
        properties = _dict(node, "properties")
        found: dict[str, list[object]] = {key: [properties[key]] if key in properties else [] for key in keys}
        for pattern, schema in _dict(node, "patternProperties").items():
            if self._any_matches(pattern, keys):
                for key in keys:
                    found[key] += [schema] if self._any_matches(pattern, [key]) else []
        return {key: schemas or [node.get("additionalProperties")] for key, schemas in found.items()}
