"""Reads tool calls in any format of the table."""

import re
from collections.abc import Callable

from .arguments import JsonReader, as_json, read_tagged
from .formats import Layout
from .scanner import Reading, Scanner, Sink, discard

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """`begin` is told each call's name, and returns the sink for its arguments."""

    def __init__(self, scanner: Scanner, layout: Layout, begin: Callable[[str], Sink]) -> None:
        self._scanner = scanner
        self._tools = layout.tools
        self._format = layout.calls
        self._begin = begin
        self._json = JsonReader(scanner, layout.calls.closers)

    def after_opener(self) -> Reading[bool]:
        """Reads one call or a list of them. False if what came was no call."""
        yield from self._scanner.spaces()
        if (yield from self._scanner.accept("[")):
            found = False
            while (yield from self._json.more()) and (yield from self.envelope()):
                found = True
            return found
        if (yield from self._scanner.sees("{")):
            return (yield from self.envelope())
        return (yield from self._named())

    def envelope(self, *, bare: bool = False) -> Reading[bool]:
        """Reads an object with a name and arguments. A bare one may as well be an answer in JSON."""
        if not (yield from self._scanner.accept("{")):
            return False
        name, begun = "", False
        early: list[str] = []
        while more := (yield from self._json.more()):
            key = yield from self._json.key()
            if key == "name" and not begun:
                name = yield from self._json.text()
                if not (name in self._tools if bare else TOOL_NAME.fullmatch(name)):
                    return False
            elif key in _ARGUMENT_KEYS and not begun and not early:
                begun = bool(name)
                yield from self.arguments(self._begin(name) if begun else early.append)
            elif bare and not begun and key != "type":
                return False
            else:
                yield from self._json.value(discard)
        if not begun and name and more is not None and (early or not bare):
            self._begin(name)("".join(early) or "{}")
            return True
        return begun

    def arguments(self, out: Sink) -> Reading[None]:
        yield from self._scanner.spaces()
        if (yield from self._scanner.sees("{")):
            yield from self._json.value(out)
            return
        # Some models write the object inside a string, as the API does.
        value = as_json((yield from self._json.text()))
        if (yield from self._scanner.peek()):
            out(value if value.startswith("{") else "{}")

    def _named(self) -> Reading[bool]:
        form = self._format
        if form.name_start is None or (
            form.name_start and not (yield from self._scanner.accept(form.name_start))
        ):
            return False
        key_start = form.tags.key_start if form.tags else ""
        ends = filter(None, (*form.name_ends, form.arguments_start, key_start, *form.closers, "{", "\n"))
        name = yield from self._scanner.word(tuple(ends))
        if not TOOL_NAME.fullmatch(name) or not (yield from self._scanner.peek()):
            return False
        out = self._begin(name)
        if form.tags:
            yield from read_tagged(self._scanner, form.tags, form.closers, self._tools.get(name, {}), out)
            return True
        if form.arguments_start:
            yield from self._scanner.until((form.arguments_start, "{"), discard)
            yield from self._scanner.accept(form.arguments_start)
        yield from self.arguments(out)
        return True
