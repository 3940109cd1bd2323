"""Turns a call's arguments, as models write them, into JSON while they stream.

A slip with one plain meaning is repaired. Where the output ends midway, or could mean two things, the JSON is left
unfinished, so that nobody runs half a command, or another one, by mistake.
"""

import json
import re
from collections.abc import Sequence
from string import ascii_letters

from ..formats import RAW_QUOTE
from .scanner import Reading, Scanner, Sink

_QUOTES = ('"', "'", RAW_QUOTE)
_CLOSING = ("}", "]", ")")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_HEX_ESCAPE = re.compile(r"u[0-9a-fA-F]{4}")
_PYTHON_ESCAPE = re.compile(r"x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-3][0-7]{2}|[0av\n]")
_MAX_DEPTH = 128

# Models forget to escape quotes, so a quote ends its string only before what can follow one. See `Scanner.ahead`.
_QUOTED_KEY = r"""(?P<q>["'])(\\.|(?!(?P=q))[^\\])*?(\\?\0|(?P=q)\s*[:\0])"""
_AFTER_MEMBER = re.compile(rf"[\s,]*([}}\0]|<\||{_QUOTED_KEY})|\s*,\s*[^\s:,\"']+\s*[:\0]", re.DOTALL)
_AFTER_ITEM = re.compile(r"""\s*[]}),\0]|\s+["']""")
_AFTER_KEYWORD = re.compile(r"[\s,]*(\0|\)\s*([]<\0]|,\s*[\w.:/-]*[(\]\0]))|\s*,\s*[\w-]+\s*[=\0]")
_AFTER_KEY = re.compile("")
_KEYWORD_OR_NOT = re.compile(r"\s*([\w-]*)\s*([^\w\s-]|(?<=\s)\w)")
_NEXT_CALL = re.compile(r"\)[ \t;]*\n\s*[\w.:/-]+\(")
_JOINED = re.compile(r"""\s*(\+\s*["']|["']\w)""")
_DRIVES = tuple(f"{letter}:\\" for letter in ascii_letters)
_LOOSE_NUMBER = re.compile(r"[-+]?([0-9]{1,18}\.|\.[0-9]+|[0-9]{1,3}(_[0-9]{3}){1,5})")
# A comment, or numbers with no commas between them.
_NO_WORD = re.compile(r"\s(//|/\*|#)|\A-?[0-9.]+(\s+-?[0-9.]+)+\Z")
_NEXT_CHARACTER = re.compile(r"\s*(\S)")


class AmbiguousError(Exception):
    """What the model wrote has no one meaning."""


def quoted(text: str) -> str:
    """Half a surrogate pair goes back to being an escape, because no encoder would take it."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def escaping(out: Sink) -> Sink:
    return lambda text: out(quoted(text)[1:-1])


def _literal(word: str) -> str | None:
    word = _PYTHON_LITERALS.get(word, word)
    return word if _LITERAL.fullmatch(word) else None


class JsonReader:
    """Reads JSON, and Gemma's and Python's spellings. One of `stops` closes all that is open."""

    def __init__(
        self, scanner: Scanner, stops: tuple[str, ...] = (), *, python: bool = False, bare_words: bool = True
    ) -> None:
        self._scanner = scanner
        self._stops = stops
        self._python = python
        self._bare_words = bare_words

    def value(self, out: Sink, depth: int = 0, after: re.Pattern[str] = _AFTER_MEMBER) -> Reading[None]:
        yield from self._scanner.spaces()
        start = yield from self._scanner.accept("{", "[", "(", *_QUOTES)
        if start in _QUOTES:
            yield from self._string(start, out, after)
        elif start == "(":
            yield from self._parenthesised(out, depth)
        elif start:
            yield from self._container(start, out, depth)
        else:
            yield from self._word(out)

    def text(self, after: re.Pattern[str] = _AFTER_MEMBER) -> Reading[str]:
        """The next value if it is a string, else ""."""
        parts: list[str] = []
        yield from self.value(parts.append, after=after)
        return string_in("".join(parts))

    def more(self) -> Reading[bool | None]:
        """Whether the open object or list has another member. None if the output ends first."""
        yield from self._scanner.spaces()
        while (yield from self._scanner.accept(",")):
            yield from self._scanner.spaces()
        if (yield from self._scanner.sees(*self._stops)) or (yield from self._scanner.accept(*_CLOSING)):
            return False
        return True if (yield from self._scanner.peek()) else None

    def key(self) -> Reading[str]:
        """A member's name, with the colon after it."""
        if (yield from self._scanner.sees(*_QUOTES)):
            key = yield from self.text(_AFTER_KEY)
            yield from self._scanner.spaces()
        else:
            key = yield from self._scanner.word((":", ",", "\n", '"', *_CLOSING, *self._stops))
            # A closing quote with no opening one.
            yield from self._scanner.accept('"')
        if not (yield from self._scanner.accept(":")):
            raise AmbiguousError
        return key

    def python_arguments(self, names: Sequence[str], out: Sink) -> Reading[None]:
        """Reads what follows `f(`. Arguments without a keyword take `names` in order."""
        scanner = self._scanner
        if (yield from scanner.accept("**")):
            yield from self.value(out)
            if (yield from self.more()):
                out(", ")
                raise AmbiguousError
            return
        out("{")
        unnamed, given = list(names), set[str]()
        while more := (yield from self.more()):
            found = yield from scanner.ahead(_KEYWORD_OR_NOT)
            if found and found[1] and found[2] == "=":
                scanner.take(found.end())
                key, after, unnamed = found[1], _AFTER_KEYWORD, []
            elif unnamed:
                key, after = unnamed.pop(0), _AFTER_ITEM
            else:
                raise AmbiguousError
            if key in given:
                raise AmbiguousError
            out(f"{', ' if given else ''}{quoted(key)}: ")
            given.add(key)
            yield from self.value(out, 1, after)
            yield from self._refuse_joining()
        if more is not None:
            out("}")

    def _parenthesised(self, out: Sink, depth: int) -> Reading[None]:
        """As in Python, only a comma makes a tuple, and strings side by side are one string."""
        if depth >= _MAX_DEPTH:
            raise AmbiguousError
        scanner, values = self._scanner, list[str]()
        yield from scanner.spaces()
        while not (yield from scanner.sees(",", ")")):
            if values and not (values[0].startswith('"') and (yield from scanner.sees(*_QUOTES))):
                raise AmbiguousError
            parts: list[str] = []
            yield from self.value(parts.append, depth + 1, _AFTER_ITEM)
            values.append("".join(parts))
            yield from scanner.spaces()
        if values and (yield from scanner.accept(")")):
            out(values[0] if len(values) == 1 else '"' + "".join(each[1:-1] for each in values) + '"')
        elif len(values) > 1:
            raise AmbiguousError
        else:
            yield from self._container("(", out, depth, first="".join(values))

    def _container(self, bracket: str, out: Sink, depth: int, first: str = "") -> Reading[None]:
        if depth >= _MAX_DEPTH:
            raise AmbiguousError
        is_object = bracket == "{"
        out("{" if is_object else "[" + first)
        separator = ", " if first else ""
        while more := (yield from self.more()):
            out(separator)
            separator = ", "
            if is_object:
                out(quoted((yield from self.key())) + ": ")
            yield from self.value(out, depth + 1, _AFTER_MEMBER if is_object else _AFTER_ITEM)
            if self._python and not is_object:
                yield from self._refuse_joining()
        if more is not None:
            out("}" if is_object else "]")

    def _refuse_joining(self) -> Reading[None]:
        """Python would join a string that follows with no comma, but the comma may have been forgotten."""
        yield from self._scanner.spaces()
        if (yield from self._scanner.sees(*_QUOTES)):
            raise AmbiguousError

    def _word(self, out: Sink) -> Reading[None]:
        word = yield from self._scanner.word((",", "\n", '"', "'", *_CLOSING, *self._stops))
        if literal := _literal(word):
            out(literal)
            return
        if _LOOSE_NUMBER.fullmatch(word):
            out(str(float(word) if "." in word else int(word)))
            return
        yield from self._scanner.spaces()
        ended = yield from self._scanner.sees(",", *_CLOSING, *self._stops)
        is_code = any(mark in word for mark in "([{=") or _NO_WORD.search(word)
        if is_code or not (self._bare_words and word and ended):
            raise AmbiguousError
        out(quoted(word))

    def _string(self, quote: str, out: Sink, after: re.Pattern[str]) -> Reading[None]:
        scanner, write = self._scanner, escaping(out)
        out('"')
        if quote != RAW_QUOTE:
            quote += yield from scanner.accept(quote * 2)
        markers: tuple[str, ...] = (quote,) if quote == RAW_QUOTE else (quote, "\\")
        inner_quotes, escapes = 0, set[str]()
        # Beside a backslash that escapes nothing, these may not have been meant as escapes either.
        doubtful = set("bfnrt" if (yield from scanner.sees(*_DRIVES)) else "bf")
        while end := (yield from scanner.through(markers, write)):
            if end == "\\":
                letter = yield from scanner.peek()
                out(escape := (yield from self._escape()))
                escapes.add("stray" if escape == "\\\\" and letter != "\\" else letter)
            elif end != quote:
                raise AmbiguousError
            elif len(quote) > 1 or (yield from self._ends_string(after, inner_quotes)):
                if (quote == '"' and inner_quotes % 2) or ("stray" in escapes and escapes & doubtful):
                    raise AmbiguousError
                out('"')
                return
            else:
                write(quote)
                inner_quotes += 1
                markers = (quote, "\\", *self._stops)

    def _ends_string(self, after: re.Pattern[str], inner_quotes: int) -> Reading[bool]:
        scanner = self._scanner
        if after is _AFTER_KEY or (yield from scanner.ahead(after, or_before=self._stops)):
            return True
        if not inner_quotes:
            if after is _AFTER_KEYWORD and (yield from scanner.ahead(_NEXT_CALL)):
                return True
            if (yield from scanner.ahead(_JOINED)):
                raise AmbiguousError
        following = yield from scanner.ahead(_NEXT_CHARACTER)
        may_be_key = after is _AFTER_MEMBER or (after is _AFTER_ITEM and not inner_quotes)
        if may_be_key and following and following[1] in ":=":
            # The quote closes a key, so this string may have run on into the next member.
            raise AmbiguousError
        return False

    def _escape(self) -> Reading[str]:
        scanner = self._scanner
        if letter := (yield from scanner.accept(*"\"\\bfnrt'", *([] if self._python else ["/"]))):
            return letter if letter == "'" else "\\" + letter
        if (yield from scanner.sees("u")) and _HEX_ESCAPE.match((yield from scanner.peek(5))):
            return "\\" + scanner.take(5)
        if self._python and (escape := _PYTHON_ESCAPE.match((yield from scanner.peek(9)))):
            return quoted(f"\\{scanner.take(escape.end())}".encode().decode("unicode_escape"))[1:-1]
        return "\\\\"


def string_in(source: str) -> str:
    """The string that this JSON spells, or "" if it spells none."""
    try:
        return str(json.loads(source)) if source.startswith('"') else ""
    except ValueError:
        return ""


def as_json(text: str, *, repair: bool = True) -> str:
    """Text that is all there, as the JSON value that it spells, or else as a string.

    With `repair`, words need no quotes, and brackets that are left open are closed.
    """
    if not text.lstrip().startswith(("{", "[")):
        return _literal(text.strip()) or quoted(text)
    stop = "\0" if repair else ""
    scanner = Scanner()
    scanner.add(text + stop)
    scanner.closed = True
    parts: list[str] = []
    try:
        next(JsonReader(scanner, (stop,) if repair else (), bare_words=repair).value(parts.append), None)
        json.loads("".join(parts), parse_int=str)
    except (AmbiguousError, ValueError):
        return quoted(text)
    return "".join(parts) if scanner.take(len(text) + 1).strip() == stop else quoted(text)
