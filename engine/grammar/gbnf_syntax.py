"""Parses GBNF, llama.cpp's notation for grammars."""

import re
import sys
from dataclasses import dataclass
from typing import NoReturn

from callboard.protocols.errors import InvalidRequestError

_MAX_NESTING = 24

_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_DEFINITION = re.compile(r"([\w-]+)\s*::=")
_REPEAT = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{1,9})?\s*)?\}")
_CHARACTER = re.compile(r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\([]["\\nrt/'^-])|([^\\])""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Characters:
    """One character, in or outside these ranges of code points."""

    ranges: tuple[tuple[int, int], ...]
    negated: bool


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Alternatives:
    options: tuple[tuple["Node", ...], ...]


Node = str | Characters | Reference | Repeat | Alternatives
Rules = dict[str, Alternatives]


class GbnfParser:
    def __init__(self, text: str) -> None:
        self._text = text.removeprefix("\ufeff")
        self._position = 0

    def rules(self) -> Rules:
        rules = {}
        while self._next():
            definition = self._match(_DEFINITION) or self._fail("expected a rule, such as root ::= ...")
            rules[definition[1]] = self._alternatives(0)
        return rules

    def _fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        near = self._text[self._position : self._position + 20]
        place = f"at {near!r}" if near else "at the end"
        raise InvalidRequestError(f"is not valid GBNF: line {line}, {place}: {problem}", path="grammar")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _next(self) -> str:
        self._match(_SPACE)
        return self._text[self._position : self._position + 1]

    def _accept(self, symbol: str) -> bool:
        found = self._text.startswith(symbol, self._position)
        self._position += found
        return found

    def _alternatives(self, depth: int) -> Alternatives:
        options = [self._sequence(depth)]
        while self._accept("|"):
            options.append(self._sequence(depth))
        return Alternatives(tuple(options))

    def _sequence(self, depth: int) -> tuple[Node, ...]:
        items = []
        while self._next() not in ("", "|", ")") and not _DEFINITION.match(self._text, self._position):
            items.append(self._repeated(self._item(depth)))
        return tuple(items)

    def _repeated(self, item: Node) -> Node:
        if not (self._next() and (match := self._match(_REPEAT))):
            return item
        if match[0] in _BOUNDS:
            return Repeat(item, *_BOUNDS[match[0]])
        least = int(match[1])
        most = int(match[3]) if match[3] else None if match[2] else least
        if most is not None and most < least:
            self._fail(f"{match[0]} counts backwards")
        return Repeat(item, least, most)

    def _item(self, depth: int) -> Node:
        if self._accept('"'):
            characters = []
            while not self._accept('"'):
                characters.append(self._character())
            return "".join(characters)
        if self._accept("["):
            return self._characters()
        if self._accept("."):
            return Characters(((0, sys.maxunicode),), False)
        if self._accept("("):
            if depth >= _MAX_NESTING:
                self._fail(f"brackets nest deeper than {_MAX_NESTING} levels")
            group = self._alternatives(depth + 1)
            return group if self._accept(")") else self._fail("expected )")
        if name := self._match(_NAME):
            return Reference(name[0])
        self._fail(
            "tokens cannot be named here" if self._next() in "<!" else "expected text, a class or a name"
        )

    def _characters(self) -> Characters:
        negated = self._accept("^")
        ranges = []
        while not self._accept("]"):
            first = last = self._character()
            if not self._text.startswith("-]", self._position) and self._accept("-"):
                last = self._character()
            if last < first:
                self._fail("the range runs backwards")
            ranges.append((ord(first), ord(last)))
        return Characters(tuple(ranges), negated) if ranges else self._fail("the class is empty")

    def _character(self) -> str:
        match = self._match(_CHARACTER) or self._fail("unknown escape, or a quote or class left open")
        code = int(match[1][1:], 16) if match[1] else ord(match[3] or _ESCAPES.get(match[2], match[2]))
        if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
            self._fail("not a Unicode character")
        return chr(code)
