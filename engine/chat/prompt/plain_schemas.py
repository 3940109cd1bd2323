"""Spells a tool's schema in the plainest way, for templates that walk it and trip over the rarer forms."""

from typing import Any

from callboard.protocols.requests import JsonObject

_ONE = ("items", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "$defs", "definitions")


def plain_tool(tool: JsonObject) -> JsonObject:
    parameters = {"type": "object", "properties": {}, "required": []} | _plain(tool["function"]["parameters"])
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _plain(given: Any) -> JsonObject:
    if not isinstance(given, dict):
        return {}
    schema = {word: value for word, value in given.items() if value is not None}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if isinstance(schema.get("additionalProperties"), bool):
        del schema["additionalProperties"]
    if "type" in schema:
        declared = schema.pop("type")
        kinds = [kind for kind in (declared if isinstance(declared, list) else [declared]) if kind != "null"]
        schema |= {"type": kinds[0]} if len(kinds) == 1 else {"anyOf": [{"type": kind} for kind in kinds]}
        schema |= {"nullable": True} if "null" in str(declared) else {}
    for word, value in schema.items():
        if word in _ONE:
            schema[word] = _plain(value)
        elif word in _LISTS and isinstance(value, list):
            schema[word] = [_plain(each) for each in value]
        elif word in _NAMED and isinstance(value, dict):
            schema[word] = {name: {"description": ""} | _plain(each) for name, each in value.items()}
    return {word: value for word, value in schema.items() if (word, value) != ("anyOf", [])}
