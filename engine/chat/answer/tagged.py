"""Reads arguments that are written as tagged text.

Such text has no escapes. A value may hold its own closing tag, as a file about tool calls does, and a model may
forget that tag. So a tag is judged by what follows it.
"""

import re

from ..formats import CallFormat, Tags
from .arguments import AmbiguousError, escaping, quoted
from .scanner import Reading, Scanner, Sink, discard
from .shapes import Shape
from .tagged_text import TaggedText, indent_after

_MAX_DEPTH = 64
_HEADER = re.compile(r"""\s*["']?(.*?)["']?(?:\s+string="(true|false)")?\s*""", re.DOTALL)
_END = re.compile(r"\s*\0")
_AFTER_BLANKS = re.compile(r"[ \t]*([^ \t])")
_END_OF_VALUE = re.compile(r"[\s,;]*\0")


class TagReader:
    """Reads one call's arguments, as far as the call's closer."""

    def __init__(self, scanner: Scanner, form: CallFormat, tags: Tags, shape: Shape) -> None:
        self._scanner = scanner
        self._form = form
        self._tags = tags
        self._shape = shape
        self._seen: dict[str, str] = {}
        self._call_starts = tuple(dict.fromkeys([*form.openers, *form.fallback_openers]))
        self._key = re.compile(
            rf"{re.escape(tags.key_start)}(.*?)(?:{re.escape(tags.key_end)}|\0)", re.DOTALL
        )

    def read(self, gap: str, out: Sink) -> Reading[None]:
        """`gap` is the space that has been taken before the first tag."""
        scanner, tags = self._scanner, self._tags
        out("{")
        while True:
            junk: list[str] = []
            marker = yield from scanner.until((tags.key_start, *self._form.closers), junk.append)
            if not marker or "".join(junk).replace(tags.value_end, "").strip(" \t\r\n,;>"):
                raise AmbiguousError
            if marker != tags.key_start:
                break
            scanner.take(len(marker))
            key, is_string = _header((yield from scanner.word((tags.key_end,))))
            if not (yield from scanner.accept(tags.key_end)):
                return
            if key not in self._shape.keys and any(mark in key for mark in "<=\n"):
                # The tag has lost its end, and so holds the value too.
                raise AmbiguousError
            if tags.value_start:
                yield from scanner.spaces()
                yield from scanner.accept(tags.value_start)
            out(f"{', ' if self._seen else ''}{quoted(key)}: ")
            gap = yield from self._value(key, is_string, indent_after(gap + "".join(junk)) or "", out)
        out("}")

    def _value(self, key: str, is_string: bool | None, indent: str, out: Sink) -> Reading[str]:
        """Reads a value. Returns the last text taken, which may be the next tag's indentation."""
        shape = self._shape.member(key)
        inline = not (yield from self._padding())
        streams = shape.kinds == {"string"} or (is_string and "string" in shape.kinds)
        indent = indent if "string" in shape.kinds and not inline else ""
        value = TaggedText(self._tags, key, indent, escaping(out) if streams else discard)
        if streams:
            out('"')
        earlier = self._seen.get(key)
        self._seen[key] = ""
        text = self._seen[key] = value.finish(closed=(yield from self._text(value, inline)))
        if earlier not in (None, text):
            raise AmbiguousError
        out('"' if streams else shape.typed(text, said_no_string=is_string is False))
        return value.held

    def _padding(self) -> Reading[str]:
        found = yield from self._scanner.ahead(_AFTER_BLANKS)
        return self._scanner.take(found.end()) if found and found[1] == self._tags.padding else ""

    def _text(self, value: TaggedText, inline: bool) -> Reading[bool]:
        """Returns whether the value had its closing tag."""
        scanner, tags = self._scanner, self._tags
        markers = (tags.value_end, tags.key_start, *self._form.closers, *self._call_starts)
        quoting = False
        while marker := (yield from scanner.until(markers, value.write)):
            if marker == tags.key_start:
                may_be_key = not quoting and (inline or indent_after(value.held) is not None)
                is_key = may_be_key and (yield from self._new_key_follows())
                if is_key and not (yield from self._is_closed_later(quoting)):
                    return False
                scanner.take(len(marker))
            else:
                scanner.take(len(marker))
                if marker == tags.value_end and (yield from self._ends_value(quoting)):
                    return True
                if marker in self._form.closers and (yield from self._ends_call(quoting)):
                    scanner.give_back(marker)
                    return False
            quoting = quoting or marker in (tags.key_start, *self._call_starts)
            value.write(marker)
        raise AmbiguousError

    def _new_key_follows(self) -> Reading[bool]:
        found = yield from self._scanner.ahead(self._key)
        key, known = _header(found[1])[0] if found else None, self._shape.keys
        return key is not None and key not in self._seen and (key in known or not known)

    def _ends_value(self, quoting: bool) -> Reading[bool]:
        """`quoting` says that the value has held opening tags, so that closing ones may be theirs."""
        scanner, key_start = self._scanner, self._tags.key_start
        gap = yield from scanner.ahead(_END_OF_VALUE, or_before=(key_start, *self._form.closers))
        if not gap:
            return False
        taken = scanner.take(gap.end() - 1)
        at_key = yield from scanner.sees(key_start)
        before_key = at_key and (not quoting or (yield from self._new_key_follows()))
        scanner.give_back(taken)
        return before_key or not (yield from self._is_closed_later(quoting))

    def _ends_call(self, quoting: bool) -> Reading[bool]:
        if not (yield from self._scanner.ahead(_END, or_before=(*self._form.closers, *self._call_starts))):
            return False
        return not (yield from self._is_closed_later(quoting))

    def _is_closed_later(self, quoting: bool) -> Reading[bool]:
        """Whether a closing tag is still to come that no later value accounts for. Takes nothing."""
        tags, passed, open_values = self._tags, list[str](), 0
        markers = (tags.value_end, tags.key_start, *(() if quoting else self._call_starts))
        while open_values >= 0:
            marker = yield from self._scanner.through(markers, passed.append)
            passed.append(marker)
            if not marker and quoting and self._scanner.cut_off:
                raise AmbiguousError
            if marker not in (tags.value_end, tags.key_start):
                break
            open_values += 1 if marker == tags.key_start else -1
        self._scanner.give_back("".join(passed))
        return open_values < 0


def _header(text: str) -> tuple[str, bool | None]:
    """The key, and whether the model says that its value is a string, as DeepSeek does."""
    found = _HEADER.fullmatch(text)
    assert found
    return found[1], None if found[2] is None else found[2] == "true"


def read_elements(
    scanner: Scanner, prefix: str, shape: Shape, out: Sink, *, is_list: bool = False, depth: int = 0
) -> Reading[None]:
    """Reads MiniMax M3's nested elements, in which a token, `prefix`, comes before every tag."""
    out("[" if is_list else "{")
    count = 0
    while True:
        yield from scanner.spaces()
        if (yield from scanner.sees(prefix + "</")):
            break
        if depth > _MAX_DEPTH or not (yield from scanner.accept(prefix + "<")):
            raise AmbiguousError
        key = yield from scanner.word((">",))
        yield from scanner.accept(">")
        out((", " if count else "") + ("" if is_list else f"{quoted(key)}: "))
        yield from _element(scanner, prefix, shape.item(count) if is_list else shape.member(key), out, depth)
        if not (yield from scanner.accept(prefix + "</")) or (yield from scanner.word((">",))) != key:
            raise AmbiguousError
        yield from scanner.accept(">")
        count += 1
    out("]" if is_list else "}")


def _element(scanner: Scanner, prefix: str, shape: Shape, out: Sink, depth: int) -> Reading[None]:
    if shape.kinds == {"string"}:
        out('"')
        if (yield from scanner.until((prefix,), escaping(out))):
            out('"')
        return
    parts: list[str] = []
    if not (yield from scanner.until((prefix,), parts.append)):
        raise AmbiguousError
    text = "".join(parts)
    is_leaf = yield from scanner.sees(prefix + "</")
    if text.strip() or (is_leaf and ("string" in shape.kinds or not shape.kinds & {"array", "object"})):
        out(shape.typed(text))
        return
    has_items = is_leaf or (yield from scanner.sees(prefix + "<item>"))
    is_list = bool(has_items) and "array" in shape.kinds
    yield from read_elements(scanner, prefix, shape, out, is_list=is_list, depth=depth + 1)
