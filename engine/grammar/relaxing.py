"""Rewrites what llguidance cannot take in a schema: to the same where there is a way, and else to something looser."""

import math
from collections.abc import Callable
from itertools import permutations

from llguidance import LLMatcher

from callboard.protocols.requests import JsonObject

from .formats import BUILT_IN, KEY_PATTERNS, PATTERNS
from .patterns import Pattern

MAX_OPTIONAL = 400

_MAX_PERMUTED = 5
_ONLY_CHECKED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)


def takes(schema: JsonObject) -> bool:
    """Whether llguidance compiles the schema, which it does not if nothing can fit."""
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema, {"coerce_one_of": True}))


def _matching(patterns: list[str]) -> JsonObject:
    return {"type": "string", "allOf": [{"pattern": each} for each in patterns]}


class Relaxer:
    """Rewrites subschemas in place. `resolve` follows a subschema's `$ref`, and `define` gives a `$ref` to one."""

    def __init__(
        self, resolve: Callable[[object], JsonObject], define: Callable[[object], JsonObject]
    ) -> None:
        self._resolve = resolve
        self._define = define
        self.loosened = False
        """Whether the grammar may now allow something that the schema does not."""

    def relax(self, nodes: list[JsonObject]) -> None:
        # A rewrite that reads its neighbours has to see them as they were written.
        for rewrite in (
            self._alternatives,
            self._keys,
            self._small_set,
            self._text,
            self._multiple,
            self._rest,
        ):
            for node in nodes:
                rewrite(node)

    def _alternatives(self, node: JsonObject) -> None:
        options = node.get("anyOf")
        if isinstance(options, list):
            # zod writes "undefined" as an option that only says what it is not.
            kept = [each for each in options if not (isinstance(each, dict) and each.keys() == {"not"})]
            node["anyOf"] = kept or options
        if node.get("not") in ({}, True):
            del node["not"]
            node["allOf"] = [False]
        if isinstance(node.get("oneOf"), list):
            self.loosened = True
            # pydantic leaves a tag that has a default out of `required`, but cannot parse the object without it.
            tag = self._resolve(node.get("discriminator")).get("propertyName")
            for option in map(self._resolve, node["oneOf"] if isinstance(tag, str) else ()):
                required = option.get("required", [])
                if tag in self._resolve(option.get("properties")) and isinstance(required, list):
                    option["required"] = required if tag in required else [*required, tag]

    def _keys(self, node: JsonObject) -> None:
        if "propertyNames" not in node or node.keys() & {"properties", "patternProperties"}:
            return
        names, value = self._resolve(node["propertyNames"]), node.get("additionalProperties", True)
        listed = [names["const"]] if "const" in names else names.get("enum")
        known = KEY_PATTERNS.get(str(names.get("format", names.get("type"))))
        if isinstance(listed, list) and len(listed) <= MAX_OPTIONAL:
            node["properties"] = dict.fromkeys(map(str, listed), self._define(value))
        elif isinstance(names.get("pattern"), str):
            node["patternProperties"] = {names["pattern"]: value}
        elif known:
            node["patternProperties"] = {f"^{known}$": value}
        elif names.keys() & {"minLength", "maxLength"}:
            node["patternProperties"] = {
                f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": value
            }
        else:
            return
        node["additionalProperties"] = False

    def _small_set(self, node: JsonObject) -> None:
        """A model that has said all there is tends to say it again, which would spoil the whole answer."""
        values = self._resolve(node.get("items")).get("enum")
        if (
            not node.get("uniqueItems")
            or not isinstance(values, list)
            or node.keys() & {"prefixItems", "enum"}
        ):
            return
        if isinstance(most := node.get("maxItems", len(values)), int):
            node["maxItems"] = min(most, len(values))
        if len(values) <= _MAX_PERMUTED and len(str(values)) < 200:
            node["enum"] = [
                list(each) for count in range(len(values) + 1) for each in permutations(values, count)
            ]
            node.setdefault("type", "array")

    def _text(self, node: JsonObject) -> None:
        patterns = self._patterns(node.pop("pattern")) if isinstance(node.get("pattern"), str) else []
        name = str(node.get("format", node.get("contentEncoding")))
        if name not in BUILT_IN:
            # Any other format is an annotation, as JSON Schema has it.
            node.pop("format", None)
            # zod 4 has called a time with no zone a "time". Where the two disagree, the pattern holds.
            both = [*patterns, f"^{PATTERNS[name]}$"] if name in PATTERNS else patterns
            if both is not patterns and (not patterns or takes(_matching(both))):
                patterns = both
        if patterns:
            node["pattern"] = patterns.pop(0)
        if patterns:
            node["allOf"] = [{"allOf": node.get("allOf", [True])}, *({"pattern": each} for each in patterns)]
        if isinstance(keyed := node.get("patternProperties"), dict):
            node["patternProperties"] = {[*self._patterns(key), ""][0]: value for key, value in keyed.items()}

    def _patterns(self, source: str) -> list[str]:
        if takes({"type": "string", "pattern": source}):
            return [source]
        self.loosened = True
        try:
            regular = Pattern(source).regular()
        except ValueError:
            # Readying the check refuses it, with its cause.
            return []
        return [each for each in regular if takes({"type": "string", "pattern": each})]

    def _multiple(self, node: JsonObject) -> None:
        """llguidance multiplies by ten until it has a whole number, which 0.07 misses and its neighbour meets."""
        step = node.get("multipleOf")
        if not isinstance(step, float) or not 0 < step < math.inf or takes({"multipleOf": step}):
            return
        self.loosened = True
        del node["multipleOf"]
        for distance in (-1, 1, -2, 2, -3, 3):
            if takes({"multipleOf": (near := step + distance * math.ulp(step))}):
                node["multipleOf"] = near
                return

    def _rest(self, node: JsonObject) -> None:
        required = node.get("required")
        listed = self._resolve(node.get("properties"))
        optional = any(key not in required for key in listed) if isinstance(required, list) else bool(listed)
        for keyword in (*_ONLY_CHECKED, *(("minProperties", "maxProperties") if optional else ())):
            if keyword in node:
                del node[keyword]
                self.loosened = True
