"""Writes the grammars for a call's arguments in a model's own notation: tags, Gemma's braces, or Python's keywords.

llguidance compiles a schema only to JSON. So here a schema is opened all the way down, to numbers, strings and
constants, and only the numbers are left to that library.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from llguidance import regex_to_lark

from callboard.protocols.requests import JsonObject

from ..chat.control import ControlTokens
from ..chat.formats import JSON, Notation
from .formats import BUILT_IN
from .json_grammars import Grammars, GrammarWriter, joined, json_grammars
from .lark import ANY, escaped, literal, quoted
from .patterns import Pattern
from .relaxing import takes
from .schemas import Schema
from .values import Array, Leaf, Object, Option, Part, SchemaReader, Value, counts, lists_values

_CONSTANTS: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class _InexpressibleError(ValueError):
    """The notation has no way to write what the schema asks for."""


@dataclass(frozen=True)
class _Listed(Leaf):
    values: list[object]


@dataclass(frozen=True)
class _Text(Leaf):
    nodes: list[JsonObject]


@dataclass(frozen=True)
class _Number(Leaf):
    pass


def argument_grammars(
    schema: Schema, name: str, notation: Notation, control: ControlTokens
) -> list[Grammars]:
    """As `json_grammars`. Arguments that the notation cannot express are JSON, which the parser takes too."""
    if notation == JSON:
        return json_grammars(schema, name)
    forms: dict[str, list[Grammars]] = {}
    with suppress(TypeError, ValueError):
        values = _Reader(schema.for_grammar).read() if takes(schema.for_grammar) else [Value()]
        if variants := _Writer(values, f"{name}_own", notation, control).variants():
            forms[f"@{name}_own"] = variants
    # Only the model knows whether it can spell a key that the schema does not list.
    if not forms or schema.has_unlisted_keys:
        forms[f"{quoted(notation.before_json)} @{name}_json"] = json_grammars(schema, f"{name}_json")
    return joined([[[{"name": name, "lark_grammar": "start: " + " | ".join(forms)}]], *forms.values()])


class _Reader(SchemaReader):
    def _options(self, parts: list[Part]) -> list[Option]:
        if not any(map(lists_values, parts)) or any(isinstance(part, list) for part in parts):
            return self._opened_options(parts)
        nodes = [part for part in parts if isinstance(part, dict)]
        lists = [[node["const"]] if "const" in node else node["enum"] for node in nodes if lists_values(node)]
        values = [each for each in lists[0] if all(each in other for other in lists[1:])]
        self._spend(len(values) * sum(map(len, lists[1:])))
        # Other keywords seldom rule out a listed value, and are left to the final check.
        return _listed([each for each in values if all(_has_type(each, node) for node in nodes)])

    def _scalars(self, kinds: list[str], nodes: list[JsonObject]) -> list[Option]:
        options = _listed([value for kind in kinds for value in _CONSTANTS.get(kind, ())])
        if numbers := [kind for kind in kinds if kind in ("integer", "number")]:
            options += [
                _Number(each.schema) for each in super()._scalars(numbers, nodes) if isinstance(each, Leaf)
            ]
        if "string" in kinds:
            options += [
                _Text(each.schema, nodes)
                for each in super()._scalars(["string"], nodes)
                if isinstance(each, Leaf)
            ]
        return options


def _listed(values: list[object]) -> list[Option]:
    return [_Listed({"enum": values}, values)] if values else []


def _has_type(value: object, node: JsonObject) -> bool:
    kind = _KINDS.get(type(value), "null")
    declared = node.get("type", kind)
    kinds = declared if isinstance(declared, list) else [declared]
    return kind in kinds or (kind == "integer" and "number" in kinds)


class _Writer(GrammarWriter):
    def __init__(self, values: list[Value], name: str, notation: Notation, control: ControlTokens) -> None:
        # The arguments' own value may recur inside them, where it is written as any other.
        super().__init__([Value([values[0]]), *values], name, notation)
        self._control = control

    def _literal(self, text: str) -> str:
        return literal(text, self._control)

    def _key(self, key: str, notation: Notation) -> str:
        if not notation.bare_key:
            return super()._key(key, notation)
        if not re.fullmatch(notation.bare_key, key):
            raise _InexpressibleError
        return quoted(key)

    def _value(self, value: Option, notation: Notation) -> str:
        return super()._value(value, notation) if notation == JSON else self._reference(value, notation)

    def _bodies(self, option: Option, notation: Notation) -> list[JsonObject]:
        if notation == JSON or not isinstance(option, Value):
            return super()._bodies(option, notation)
        options = _flattened(option)
        if option is self._root:
            # The call's own object is no member's value, so nothing encloses it.
            if not all(isinstance(each, Object) for each in options):
                raise _InexpressibleError
            return [
                {"lark_grammar": "start: " + " | ".join(self._reference(each, notation) for each in options)}
            ]
        terminals: list[str] = []
        brackets = "".join(
            {"[" if isinstance(each, Array) else "{" for each in options if isinstance(each, Array | Object)}
        )
        choices = [
            choice for each in options for choice in self._choices(each, notation, terminals, brackets)
        ]
        rules = [f"TEXT_{number}: {terminal}" for number, terminal in enumerate(terminals)]
        return [{"lark_grammar": "\n".join(["start: " + "\n | ".join(choices), *rules])}]

    def _object(self, shape: Object, notation: Notation) -> list[str]:
        if notation.bare_key and shape.patterned:
            raise _InexpressibleError
        return super()._object(shape, notation)

    def _choices(self, option: Option, notation: Notation, terminals: list[str], brackets: str) -> list[str]:
        """The Lark for each way to write this option. It adds to `terminals`. Other options begin with `brackets`."""
        before, after = map(self._literal, notation.around_other)
        if isinstance(option, _Listed):
            texts = [each for each in option.values if isinstance(each, str) and notation.around_text]
            others = [each for each in option.values if not (isinstance(each, str) and notation.around_text)]
            spelt = " | ".join(self._spelt(each, notation) for each in others)
            listed = " | ".join(quoted(_checked(each, notation)) for each in texts)
            return [f"{before} ({spelt}) {after}"] * bool(others) + (
                [self._text(listed, notation, terminals)] if texts else []
            )
        if isinstance(option, _Text) and notation.around_text:
            text = _text_terminal(option.nodes, notation)
            # With no mark before it, such a string would be read as a list or an object, which may not fit.
            if brackets and option.nodes and not notation.around_text[0]:
                text += rf" & ~/\s*[{escaped(''.join(sorted(brackets)))}]{ANY}/"
            return [self._text(text, notation, terminals)]
        inner = notation.inner or notation
        if isinstance(option, _Text | _Number):
            inner = JSON
        elif isinstance(option, Leaf) and inner != JSON:
            raise _InexpressibleError
        return [f"{before} {self._reference(option, inner)} {after}"]

    def _text(self, body: str, notation: Notation, terminals: list[str]) -> str:
        """A lexeme takes all that it can, so it holds the closer as far as that is text."""
        assert notation.around_text
        start, *rest = self._control.split(notation.around_text[1])
        terminals.append(f"({body}) {quoted(start)}")
        return f"{self._literal(notation.around_text[0])} TEXT_{len(terminals) - 1} {self._literal(''.join(rest))}"

    def _spelt(self, value: object, notation: Notation) -> str:
        """The Lark for one fixed value."""
        inner = notation.inner or notation
        if value is None or isinstance(value, bool):
            place = 2 if value is None else int(not value)
            return f"({' | '.join(dict.fromkeys(quoted(each[place]) for each in notation.constants))})"
        if isinstance(value, str) and notation.around_text:
            before, after = map(self._literal, notation.around_text)
            return f"{before} {quoted(_checked(value, notation))} {after}"
        if isinstance(value, list):
            items = f" {quoted(inner.comma)} ".join(self._spelt(each, inner) for each in value)
            return f'"[" {items} "]"'
        if isinstance(value, dict):
            colon = quoted(inner.around_key[1])
            members = (
                f"{self._key(key, inner)} {colon} {self._spelt(each, inner)}" for key, each in value.items()
            )
            return '"{" ' + f" {quoted(inner.comma)} ".join(members) + ' "}"'
        return quoted(json.dumps(value, ensure_ascii=False, allow_nan=False))


def _flattened(value: Value) -> list[Option]:
    """The options of a value and of the unions inside it."""
    options, pending, seen = [], [value], {value}
    while pending:
        for option in pending.pop().options:
            if not isinstance(option, Value):
                options.append(option)
            elif option not in seen:
                seen.add(option)
                pending.append(option)
    return list(options)


def _checked(text: str, notation: Notation) -> str:
    if "\0" in text or any(marker in text for marker in notation.not_in_text):
        raise _InexpressibleError
    return text


def _text_terminal(nodes: list[JsonObject], notation: Notation) -> str:
    least, most = counts(nodes, "minLength", "maxLength")
    patterns = [Pattern(node["pattern"]).whole() for node in nodes if "pattern" in node]
    patterns += [BUILT_IN[node["format"]] for node in nodes if "format" in node]
    return " & ".join(
        [
            rf"/[^\x00]{{{least},{'' if most is None else most}}}/",
            *(f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns),
            f"~/{ANY}(?:{'|'.join(map(escaped, notation.not_in_text))}){ANY}/",
        ]
    )
