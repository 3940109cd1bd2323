"""Writes the grammars for a schema, so that an optional key that was skipped can still be written.

llguidance's own compiler fixes the order of all keys, and a model that passes one has to put its value elsewhere. So
the objects and arrays that lead to optional keys are written here in Lark, and the rest is left to that compiler.

Each value is a grammar of its own, because llguidance follows the rules within one on the native stack. Punctuation
is cut into the same lexemes as that compiler's: the lexer is greedy, and would drop an option with shorter ones.
"""

import json
from collections import defaultdict
from collections.abc import Iterator

from callboard.protocols.requests import JsonObject

from ..chat.formats import JSON, Notation
from .lark import quoted
from .members import Member, Punctuation, unordered_rules
from .relaxing import takes
from .schemas import OPTIONS, Schema
from .values import Array, Leaf, Object, Option, Value, values_of

# Grammars that refer to each other by name. The first is the start.
Grammars = list[JsonObject]

_PLAIN_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
# Each key has one spelling, or an escape could write a listed key again.
_ANY_KEY = rf'/"(?:{_PLAIN_CHARACTER}|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))*"/'
_QUOTE = quoted('"')
_MAX_CHARACTERS = 8 * 2**20


def json_grammars(schema: Schema, name: str) -> list[Grammars]:
    """Variants that the output has to fit together. There is only one, unless an object has very many keys."""
    in_order = [[{"name": name, "json_schema": schema.for_grammar}]]
    try:
        # A schema that llguidance refuses goes to it unchanged, so that the error is about what the caller wrote.
        if not schema.has_optional_keys or not takes(schema.for_grammar):
            return in_order
        writer = GrammarWriter(values_of(schema.for_grammar), name, JSON)
        variants = writer.variants()
        return variants if writer.frees_a_key else in_order
    except (TypeError, ValueError) as error:
        raise schema.subject.refusal(error) from None


def joined(pieces: list[list[Grammars]]) -> list[Grammars]:
    """The variants of a whole, from those of its pieces."""
    return [
        [grammar for piece in pieces for grammar in piece[index % len(piece)]]
        for index in range(max(map(len, pieces)))
    ]


def _needs(option: Option) -> list[list[Value]]:
    """An option can be written if, in each of these lists, some value can."""
    if isinstance(option, Value):
        return [[option]]
    if isinstance(option, Array):
        if option.most is not None and option.most < option.least:
            return [[]]
        return [[value] for value in [*option.prefix, option.items][: option.least]]
    if isinstance(option, Object):
        unlisted = [[*option.patterned.values(), option.additional]] if option.least else []
        return [*([option.listed[key]] for key in option.required), *unlisted]
    return []


def _drop_impossible_options(values: list[Value]) -> None:
    """Drops the options that no finite text fits, by a least fixed point. A model that began one could never end."""
    possible: set[Value] = set()
    missing: dict[tuple[Value, int], set[int]] = {}
    waiting = defaultdict[Value, list[tuple[Value, int, int]]](list)
    for value in values:
        for index, option in enumerate(value.options):
            missing[value, index] = set(range(len(needs := _needs(option))))
            for number, need in enumerate(needs):
                for other in need:
                    waiting[other].append((value, index, number))
    ready = [value for (value, _), needed in missing.items() if not needed]
    while ready:
        if (found := ready.pop()) not in possible:
            possible.add(found)
            for value, index, number in waiting[found]:
                missing[value, index].discard(number)
                ready += [] if missing[value, index] else [value]
    for value in values:
        value.options = [option for index, option in enumerate(value.options) if not missing[value, index]]


def _repeated(rule: str, comma: str, least: int, most: int | None) -> str:
    """The Lark for repeats of `rule`, each after a comma."""
    return "" if most == 0 else f"({comma} {rule}){{{least},{'' if most is None else most}}}"


def _separated(rule: str, comma: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    some = f"{rule} {_repeated(rule, comma, max(least - 1, 0), most and most - 1)}"
    return some if least else f"({some})?"


class GrammarWriter:
    """Writes JSON. A subclass adds what other notations do differently."""

    def __init__(self, values: list[Value], name: str, notation: Notation) -> None:
        _drop_impossible_options(values)
        self._name = name
        self._root = values[0]
        self._names = {(id(self._root), notation): name}
        self._pending: list[tuple[Option, Notation]] = [(self._root, notation)] if self._root.options else []
        self.frees_a_key = False
        """Whether the order of some key is freer than llguidance's own compiler would have it."""

    def variants(self) -> list[Grammars]:
        """The variants of the grammar. There is none if nothing fits."""
        pieces: list[list[Grammars]] = []
        characters = count = 0
        while self._pending:
            option, notation = self._pending.pop()
            named = {"name": self._names[id(option), notation]}
            pieces.append([[named | body] for body in self._bodies(option, notation)])
            characters, count = characters + len(str(pieces[-1][0])), max(count, len(pieces[-1]))
            if characters * count > _MAX_CHARACTERS:
                raise ValueError("it is too complex: its objects have too many optional properties in all")
        return joined(pieces) if pieces else []

    def _reference(self, option: Option, notation: Notation) -> str:
        if (key := (id(option), notation)) not in self._names:
            self._names[key] = f"{self._name}_{len(self._names)}"
            self._pending.append((option, notation))
        return f"@{self._names[key]}"

    def _value(self, value: Option, notation: Notation) -> str:
        """The Lark for a member's value or an item."""
        if isinstance(value, Value) and len(value.options) == 1 and not isinstance(value.options[0], Value):
            value = value.options[0]
        return self._reference(value, notation)

    def _literal(self, text: str) -> str:
        return quoted(text)

    def _key(self, key: str, notation: Notation) -> str:
        return quoted(json.dumps(key, ensure_ascii=False))

    def _bodies(self, option: Option, notation: Notation) -> list[JsonObject]:
        if isinstance(option, Leaf):
            return [{"json_schema": option.schema | {"x-guidance": OPTIONS}}]
        if isinstance(option, Value):
            larks = ["start: " + " | ".join(self._value(each, notation) for each in option.options)]
        elif isinstance(option, Array):
            larks = [self._array(option, notation)]
        else:
            larks = self._object(option, notation)
        return [{"lark_grammar": lark} for lark in larks]

    def _array(self, array: Array, notation: Notation) -> str:
        prefix, least, most, comma = (
            array.prefix[: array.most],
            array.least,
            array.most,
            quoted(notation.comma),
        )
        for index, value in enumerate([*prefix, array.items]):
            if not value.options:
                prefix, most = prefix[:index], index
                break
        if not prefix:
            body = _separated(self._value(array.items, notation), comma, least, most) if most != 0 else ""
            return f'start: "[" {body} "]"'
        items = [self._value(value, notation) for value in prefix]
        heads = [items[0], *(f"{comma} {item}" for item in items[1:])]
        if most != len(prefix):
            rest = max(least - len(prefix), 0), most and most - len(prefix)
            heads[-1] += " " + _repeated(self._value(array.items, notation), comma, *rest)
        # A counter, since a chain of rules would be as deep as the prefix is long.
        steps = [f"{head} item::incr(_) %if eq(_, {index})" for index, head in enumerate(heads)]
        ending = f'"]" %if ge(_, {min(least, len(prefix))})'
        return 'start: "[" item::0x0\nitem::_: ' + "\n | ".join([*steps, ending])

    def _object(self, shape: Object, notation: Notation) -> list[str]:
        marks = Punctuation(*map(quoted, (notation.braces[0], notation.comma, notation.braces[1])))
        keys = sorted(shape.listed, key=str.lower) if notation.sorts_keys else list(shape.listed)
        members = [
            Member(
                key,
                self._member(self._key(key, notation), shape.listed[key], notation),
                key in shape.required,
            )
            for key in keys
            if shape.listed[key].options
        ]
        other_rules = "".join(f"\n{rule}" for rule in self._unlisted(shape, notation))
        other = "other" if other_rules else ""
        if not all(member.required for member in members):
            self.frees_a_key |= bool(other) or len(members) > 1
            return [lark + other_rules for lark in unordered_rules(members, other, marks)]
        body = f" {marks.comma} ".join(member.rule for member in members)
        if other:
            body += " " + (_repeated if members else _separated)(other, marks.comma, shape.least, shape.most)
        return [f"start: {marks.opening} {body} {marks.closing}{other_rules}"]

    def _member(self, key: str, value: Value, notation: Notation) -> str:
        before, after = (self._literal(each) if each else "" for each in notation.around_key)
        return f"{before} {key} {after} {self._value(value, notation)}"

    def _unlisted(self, shape: Object, notation: Notation) -> Iterator[str]:
        """The rule `other`, for a member whose key is not listed, and its terminals. Nothing if there is none."""
        kinds: list[tuple[str | None, Value]] = [*shape.patterned.items(), (None, shape.additional)]
        options = []
        for index, (pattern, value) in enumerate(kinds):
            if not value.options:
                continue
            if pattern in shape.strings:
                key = self._reference(shape.strings[pattern], JSON)
            else:
                key = f"KEY_{index}"
                yield f"{key}: {self._unlisted_key(shape, pattern, notation)}"
            options.append(self._member(key, value, notation))
        if options:
            yield "other: " + " | ".join(options)

    def _unlisted_key(self, shape: Object, pattern: str | None, notation: Notation) -> str:
        """The terminal for a key that is not listed, and matches no pattern but this one."""
        tests = "".join(f" & {'~' * (each != pattern)}/{each}/" for each in shape.patterned)
        if notation.bare_key:
            key = f"/{notation.bare_key}/"
        else:
            key = f"{_QUOTE} (/{_PLAIN_CHARACTER}*/{tests}) {_QUOTE}" if tests else _ANY_KEY
        # With the quotes inside each operand, llguidance can allow most of the vocabulary at once.
        listed = " | ".join(self._key(each, notation) for each in shape.listed)
        return f"({key}) & ~({listed})" if listed else key
