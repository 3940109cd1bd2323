"""What a tool's schema says about a value that the model wrote as bare text: is 42 a number or a string?"""

from collections.abc import Iterable
from urllib.parse import unquote

from callboard.protocols.requests import JsonObject

from .arguments import as_json, quoted

_ALL = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_KIND_OF_VALUE = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_KIND_BY_START = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}


class Shape:
    """The options that some schemas leave for one value, found through references and unions."""

    def __init__(self, root: JsonObject, schemas: Iterable[object]) -> None:
        self._root = root
        self._options = _options(root, list(schemas))
        kinds = frozenset[str]().union(*map(_kinds, self._options)) or _ALL
        self.kinds = kinds | {"integer"} if "number" in kinds else kinds

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for option in self._options for key in _properties(option)))

    def member(self, key: str) -> "Shape":
        listed = [_properties(option)[key] for option in self._options if key in _properties(option)]
        return Shape(self._root, listed or [option.get("additionalProperties") for option in self._options])

    def item(self, index: int) -> "Shape":
        schemas = []
        for option in self._options:
            fixed = option.get("prefixItems", option.get("items"))
            schemas.append(
                fixed[index] if isinstance(fixed, list) and index < len(fixed) else option.get("items")
            )
        return Shape(self._root, schemas)

    def typed(self, text: str, *, said_no_string: bool = False) -> str:
        """The text as JSON."""
        if "string" not in self.kinds:
            return as_json(text)
        if not said_no_string and any(text in _listed(option) for option in self._options):
            return quoted(text)
        value = as_json(text, repair=False)
        kind = _KIND_BY_START.get(value[0], "integer" if value.lstrip("-").isdigit() else "number")
        return value if kind in self.kinds else quoted(text)


def _options(root: JsonObject, pending: list[object]) -> list[JsonObject]:
    options, seen = [], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        groups = [schema[word] for word in ("anyOf", "oneOf") if isinstance(schema.get(word), list)]
        if isinstance(schema.get("allOf"), list):
            groups.append([each for each in schema["allOf"] if _says_kind(each)])
        if isinstance(schema.get("$ref"), str):
            groups.append([_pointed_at(root, schema["$ref"])])
        if not groups or _own_kinds(schema):
            options.append(schema)
        # Beside a type, the members of a union can only narrow it.
        members = [each for group in groups for each in group]
        pending += reversed([each for each in members if _says_kind(each) or not _own_kinds(schema)])
    return options


def _pointed_at(root: JsonObject, reference: str) -> object:
    place: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(place, list):
            place = {str(index): item for index, item in enumerate(place)}
        place = place.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(place, dict) else None
    return place


def _says_kind(schema: object) -> bool:
    leads_on = ("$ref", "anyOf", "oneOf", "allOf")
    return isinstance(schema, dict) and bool(_own_kinds(schema) or any(word in schema for word in leads_on))


def _own_kinds(schema: JsonObject) -> set[str]:
    if listed := _listed(schema):
        return {_KIND_OF_VALUE.get(type(value), "null") for value in listed}
    if declared := schema.get("type"):
        return {str(each).lower() for each in (declared if isinstance(declared, list) else [declared])}
    return {kind for word, kind in (("properties", "object"), ("items", "array")) if word in schema}


def _kinds(option: JsonObject) -> frozenset[str]:
    # zod writes an optional value as a union with this, which nothing fits.
    if option.get("not") == {}:
        return frozenset()
    kinds = _ALL.intersection(_own_kinds(option)) or _ALL
    return kinds | {"null"} if option.get("nullable") else kinds


def _listed(option: JsonObject) -> list[object]:
    values = [option["const"]] if "const" in option else option.get("enum")
    return values if isinstance(values, list) else []


def _properties(option: JsonObject) -> JsonObject:
    properties = option.get("properties")
    return properties if isinstance(properties, dict) else {}
