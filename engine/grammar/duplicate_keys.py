"""Finds a key that an object holds twice. No grammar can prevent that for keys that a schema does not list.

A JSON parser keeps one of the two values, so the other would be lost unnoticed.
"""

import json
from contextlib import suppress

from callboard.protocols.requests import JsonObject

_GROUPS = ("allOf", "anyOf", "oneOf", "prefixItems")
_DECIDED_ELSEWHERE = frozenset(("enum", "const", "$ref", "allOf", "anyOf", "oneOf"))


def allows_unlisted_keys(node: JsonObject) -> bool:
    """Whether a subschema may allow them, apart from what the subschemas within it do."""
    properties = node.get("properties")
    inner = [each for word in _GROUPS if isinstance(node.get(word), list) for each in node[word]]
    if any(each is True for each in (*inner, *(properties.values() if isinstance(properties, dict) else ()))):
        return True
    if not _DECIDED_ELSEWHERE.isdisjoint(node):
        return False
    declared = node.get("type", ["object", "array"])
    kinds = declared if isinstance(declared, list) else [declared]
    is_open = node.get("additionalProperties") is not False or "patternProperties" in node
    return ("object" in kinds and is_open) or ("array" in kinds and node.get("items", True) is True)


def has_duplicate_key(text: str) -> bool:
    repeats = False

    def look(members: list[tuple[str, object]]) -> None:
        nonlocal repeats
        repeats = repeats or len(dict(members)) < len(members)

    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=look, parse_int=str)
    return repeats
