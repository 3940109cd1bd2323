"""Reads tool calls in any of the formats in `families`."""

import re
from collections.abc import Callable

from ..formats import OutputLayout
from .arguments import AmbiguousError, JsonReader, as_json, quoted, string_in
from .scanner import Reading, Scanner, Sink, discard
from .shapes import Shape
from .tagged import TagReader, read_elements

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
FENCE = "```"

_NAME_AHEAD = re.compile(r"([\w.:/-]*)[^\w.:/-]")
_NUMBERED_NAME = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = ("type", "id", "tool_call_id")


class CallReader:
    """The rules for calls. `begin` is told each call's name, and returns the sink for its arguments.

    A reading that has no opener to go by may as well be an answer, so it takes only the names of known tools.
    """

    def __init__(self, scanner: Scanner, layout: OutputLayout, begin: Callable[[str], Sink]) -> None:
        self._scanner = scanner
        self._tools = layout.tools
        self._format = form = layout.calls
        self._on_begin = begin
        self._begun = 0
        self._json = JsonReader(scanner, form.closers, python=form.python)
        self._fenced = False

    def attempt(self, reading: Reading[None]) -> Reading[bool]:
        """Runs one of the readings below, and says whether it found a call."""
        before = self._begun
        try:
            yield from reading
        except AmbiguousError:
            if self._begun > before:
                yield from self._scanner.until((*self._format.closers, *self._format.openers), discard)
        return self._begun > before

    def opened(self) -> Reading[None]:
        """Reads an opener, and one call or a list of them."""
        scanner, form = self._scanner, self._format
        if not (yield from scanner.accept(*form.openers)):
            yield from self._named(known_only=True)
            return
        yield from scanner.spaces()
        if form.bare:
            yield from scanner.accept(*form.closers)
        yield from self._fence()
        if (yield from scanner.accept("[")):
            yield from self._list(known_only=False)
        elif (yield from scanner.sees("{")):
            yield from self._envelope(known_only=False)
        elif form.python:
            yield from self._python_call(known_only=False)
        else:
            yield from self._named(known_only=False)

    def bare(self) -> Reading[None]:
        if self._format.python and (yield from self._scanner.accept("[")):
            yield from self._list(known_only=True)
        else:
            yield from self._envelope(known_only=True)

    def closers(self) -> Reading[bool]:
        """Takes what stands after a call, and says whether that held a closer."""
        closed = False
        yield from self._scanner.spaces()
        marks = (*self._format.closers, ";", ",", "}", *([FENCE] if self._fenced else []))
        while mark := (yield from self._scanner.accept(*marks)):
            closed = closed or mark in self._format.closers
            yield from self._scanner.spaces()
        self._fenced = False
        return closed

    def following(self, *, closed: bool) -> Reading[None]:
        """Reads a call that comes straight after another, with no opener of its own."""
        form = self._format
        if form.fallback_openers and (yield from self._scanner.sees(*form.fallback_openers)):
            yield from self._named(known_only=False)
        elif form.bare:
            yield from self.bare()
        elif not closed:
            yield from self._envelope(known_only=False)

    def addressed(self, name: str) -> Reading[None]:
        """Reads the arguments of a call whose name is already known."""
        yield from self._arguments(self._begin(name))

    def _begin(self, name: str) -> Sink:
        self._begun += 1
        return self._on_begin(name)

    def _takes(self, name: str, known_only: bool) -> bool:
        return name in self._tools if known_only else bool(TOOL_NAME.fullmatch(name))

    def _shape(self, name: str) -> Shape:
        parameters = self._tools.get(name, {})
        return Shape(parameters, [parameters])

    def _fence(self) -> Reading[None]:
        if (yield from self._scanner.accept(FENCE)):
            self._fenced = True
            yield from self._scanner.accept("json", "python")
            yield from self._scanner.spaces()

    def _list(self, *, known_only: bool) -> Reading[None]:
        while (yield from self._json.more()):
            before = self._begun
            if self._format.python and not (yield from self._scanner.sees("{")):
                yield from self._python_call(known_only=known_only)
            else:
                yield from self._envelope(known_only=known_only)
            if self._begun == before:
                raise AmbiguousError
            known_only = False

    def _envelope(self, *, known_only: bool, nested: bool = False) -> Reading[None]:
        """Reads an object with a name and arguments."""
        if not (yield from self._scanner.accept("{")):
            return
        before = self._begun
        name, out = "", None
        early: list[str] = []
        loose: list[str] = []
        while more := (yield from self._json.more()):
            key = yield from self._json.key()
            yield from self._scanner.spaces()
            if self._begun > before:
                if out and key in self._shape(name).keys and key not in _OTHER_KEYS:
                    # An argument after the brace that closed them. Dropping it would pass unnoticed.
                    out(f", {quoted(key)}: ")
                    yield from self._json.value(out)
                else:
                    yield from self._json.value(discard)
            elif key == "function" and not (name or nested) and (yield from self._scanner.sees("{")):
                yield from self._envelope(known_only=known_only, nested=True)
            elif key in (*_NAME_KEYS, "function") and not name:
                name = yield from self._json.text()
                if not self._takes(name, known_only):
                    return
            elif (
                key in _ARGUMENT_KEYS and not early and not (key == "args" and key in self._shape(name).keys)
            ):
                out = self._begin(name) if name else None
                yield from self._arguments(out or early.append)
            elif key in _OTHER_KEYS and key not in self._shape(name).keys:
                yield from self._json.value(discard)
            elif known_only:
                return
            else:
                loose.append(f"{', ' if loose else ''}{quoted(key)}: ")
                yield from self._json.value(loose.append)
        if self._begun == before and name and more is not None and (early or not known_only):
            # Arguments that stand beside the name, with no object of their own.
            self._begin(name)("".join(early or ["{", *loose, "}"]))

    def _arguments(self, out: Sink) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.sees(*self._format.closers)):
            out("{}")
            return
        yield from self._fence()
        if (yield from scanner.sees("{")):
            yield from self._json.value(out)
            return
        parts: list[str] = []
        yield from self._json.value(parts.append)
        if not (yield from scanner.peek()):
            return
        # Some models write the object inside a string, as the API does.
        value = "".join(parts)
        value = as_json(string_in(value)) if value.startswith('"') else value
        out("{}" if value in ("null", '""', "[]") else value)

    def _name(self) -> Reading[str]:
        found = yield from self._scanner.ahead(_NAME_AHEAD)
        return self._scanner.take(len(found[1])) if found else ""

    def _python_call(self, *, known_only: bool) -> Reading[None]:
        name = yield from self._name()
        if self._takes(name, known_only) and (yield from self._scanner.accept("(")):
            yield from self._json.python_arguments(self._shape(name).keys, self._begin(name))

    def _named(self, *, known_only: bool) -> Reading[None]:
        scanner, form = self._scanner, self._format
        if form.name_start is None or (form.name_start and not (yield from scanner.accept(form.name_start))):
            return
        yield from scanner.spaces()
        yield from scanner.accept('"', "'")
        name = yield from self._name()
        while (yield from scanner.accept('"', "'", " ")):
            pass
        if form.numbered_ids and (numbered := _NUMBERED_NAME.fullmatch(name)):
            name = numbered[1]
        key_start = form.tags.key_start if form.tags else ""
        ends = filter(None, (*form.name_ends, form.arguments_start, key_start, *form.closers, "{", "\n"))
        if self._takes(name, known_only) and (yield from scanner.sees(*ends)):
            yield from self._body(name, self._begin(name))

    def _body(self, name: str, out: Sink) -> Reading[None]:
        scanner, form = self._scanner, self._format
        if form.name_ends:
            yield from scanner.accept(*form.name_ends)
        if form.arguments_start:
            yield from scanner.until((form.arguments_start, "{", *form.closers), discard)
            yield from scanner.accept(form.arguments_start)
        gap: list[str] = []
        yield from scanner.spaces(gap.append)
        if (yield from scanner.sees("{")) or not (form.tags or form.tag_prefix):
            yield from self._arguments(out)
        elif form.tags:
            yield from TagReader(scanner, form, form.tags, self._shape(name)).read("".join(gap), out)
        else:
            yield from read_elements(scanner, form.tag_prefix, self._shape(name), out)
