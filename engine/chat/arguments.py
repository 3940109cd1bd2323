"""Turns a call's arguments, as models write them, into JSON while they stream.

What comes out is valid whatever went in, unless the output ends midway. Then it is left unfinished, so that
nobody runs half a command by mistake.
"""

import json
import re

from callboard.protocols.requests import JsonObject

from .formats import RAW_QUOTE, Tags
from .scanner import Reading, Scanner, Sink, discard

_QUOTES = ('"', "'", RAW_QUOTE)
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_HEX_ESCAPE = re.compile(r"u[0-9a-fA-F]{4}")
_MAX_DEPTH = 128


def quoted(text: str) -> str:
    """Half a surrogate pair goes back to being an escape, because no encoder would take it."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _literal(word: str) -> str:
    word = _PYTHON_LITERALS.get(word, word)
    return word if _LITERAL.fullmatch(word) else quoted(word)


class JsonReader:
    """Reads JSON, and forgives Gemma's and Python's spellings and a missing bracket before one of `stops`."""

    def __init__(self, scanner: Scanner, stops: tuple[str, ...] = ()) -> None:
        self._scanner = scanner
        self._stops = stops

    def value(self, out: Sink, depth: int = 0) -> Reading[None]:
        yield from self._scanner.spaces()
        brackets = ("{", "[") if depth < _MAX_DEPTH else ()
        start = yield from self._scanner.accept(*brackets, *_QUOTES)
        if start in brackets:
            yield from self._container(start, out, depth)
        elif start:
            yield from self._string(start, out)
        elif word := (yield from self._scanner.word((",", "}", "]", *self._stops))):
            out(_literal(word))
        elif (yield from self._scanner.peek()):
            out("null")

    def text(self) -> Reading[str]:
        """The next value if it is a string, else ""."""
        parts: list[str] = []
        yield from self.value(parts.append)
        return _string_in("".join(parts))

    def more(self) -> Reading[bool | None]:
        """Whether the open object or list has another member. None if the output ends first."""
        yield from self._scanner.spaces()
        while (yield from self._scanner.accept(",")):
            yield from self._scanner.spaces()
        if (yield from self._scanner.sees(*self._stops)) or (yield from self._scanner.accept("}", "]")):
            return False
        return True if (yield from self._scanner.peek()) else None

    def key(self) -> Reading[str]:
        """A member's name, with the colon after it."""
        if (yield from self._scanner.sees(*_QUOTES)):
            key = yield from self.text()
            yield from self._scanner.spaces()
        else:
            key = yield from self._scanner.word((":", ",", "}", "]", *self._stops))
        yield from self._scanner.accept(":")
        return key

    def _container(self, bracket: str, out: Sink, depth: int) -> Reading[None]:
        out(bracket)
        separator = ""
        while more := (yield from self.more()):
            out(separator)
            separator = ", "
            if bracket == "{":
                out(quoted((yield from self.key())) + ": ")
            yield from self.value(out, depth + 1)
        if more is not None:
            out("}" if bracket == "{" else "]")

    def _string(self, quote: str, out: Sink) -> Reading[None]:
        out('"')
        markers = (quote,) if quote == RAW_QUOTE else (quote, "\\")
        while (end := (yield from self._scanner.through(markers, _escaping(out)))) == "\\":
            out((yield from self._escape()))
        if end:
            out('"')

    def _escape(self) -> Reading[str]:
        if letter := (yield from self._scanner.accept(*"\"\\/bfnrt'")):
            return letter if letter == "'" else "\\" + letter
        if (yield from self._scanner.sees("u")) and _HEX_ESCAPE.match((yield from self._scanner.peek(5))):
            return "\\" + self._scanner.take(5)
        return "\\\\"


def _escaping(out: Sink) -> Sink:
    return lambda text: out(quoted(text)[1:-1])


def _string_in(source: str) -> str:
    try:
        return str(json.loads(source)) if source.startswith('"') else ""
    except ValueError:
        return ""


def as_json(text: str) -> str:
    """Text that is all there, as the JSON value that it spells, or else as a string."""
    if not text.lstrip().startswith(("{", "[")):
        return _literal(text.strip()) if _LITERAL.fullmatch(_literal(text.strip())) else quoted(text)
    scanner = Scanner()
    # The stop closes whatever the text leaves open, except a string.
    scanner.add(text + "\0")
    scanner.closed = True
    parts: list[str] = []
    next(JsonReader(scanner, ("\0",)).value(parts.append), None)
    return "".join(parts) if scanner.take(len(text) + 1).strip() == "\0" else quoted(text)


def _types(schema: object) -> set[str]:
    """The JSON types that a parameter declares. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return {name for option in options for name in _types(option) or {"any"}}
    declared = schema.get("type", [])
    return set(map(str, declared)) if isinstance(declared, list) else {str(declared)}


def read_tagged(
    scanner: Scanner, tags: Tags, stops: tuple[str, ...], parameters: JsonObject, out: Sink
) -> Reading[None]:
    """Tagged values are bare text, so the tool's schema says whether 42 is a number or a string."""
    properties = parameters.get("properties")
    out("{")
    separator = ""
    while (marker := (yield from scanner.until((tags.key_start, *stops), discard))) == tags.key_start:
        scanner.take(len(marker))
        key = yield from scanner.word((tags.key_end,))
        yield from scanner.accept(tags.key_end)
        if tags.value_start:
            yield from scanner.through((tags.value_start,), discard)
        out(f"{separator}{quoted(key)}: ")
        separator = ", "
        types = _types(properties.get(key)) if isinstance(properties, dict) else set()
        yield from _tagged_value(scanner, tags, types, out)
    if marker:
        out("}")


def _tagged_value(scanner: Scanner, tags: Tags, types: set[str], out: Sink) -> Reading[None]:
    ends = (tags.padding + tags.value_end, tags.value_end)
    if tags.padding:
        yield from scanner.accept(tags.padding)
    if types == {"string"}:
        out('"')
        if (yield from scanner.through(ends, _escaping(out))):
            out('"')
        return
    parts: list[str] = []
    if (yield from scanner.through(ends, parts.append)):
        text = "".join(parts)
        value = as_json(text)
        out(quoted(text) if types == {"string", "null"} and value != "null" else value)
