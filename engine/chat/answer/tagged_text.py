"""Parts a tagged value from the layout and the slips around it, while it streams."""

import re

from ..formats import Tags
from .arguments import AmbiguousError
from .scanner import Sink

# What may turn out to be no part of the value: the start of a line, and a closing tag. Any start of it matches too.
_ENDING = re.compile(r"(?P<line>\n[ \t]{0,64})?(<(/(?P<name>[^<>\s]{0,64})>?\s{0,64})?)?\Z")
_LONGEST_ENDING = 200
_LINE_START = re.compile(r"\n([ \t]*)\Z")


def indent_after(text: str) -> str | None:
    """The indentation of what follows this text, or None if that does not start a line."""
    found = _LINE_START.search(text)
    return found[1] if found else None


class TaggedText:
    """One value. `indent` is that of the opening tag, if the value is a string that starts on the line below."""

    def __init__(self, tags: Tags, key: str, indent: str, out: Sink) -> None:
        self._tags = tags
        self._name = tags.value_end.strip("</>")
        self._key = key
        self._indent = indent
        self._out = out
        self._parts: list[str] = []
        self.held = ""

    def write(self, text: str) -> None:
        text = self.held + text
        ending = _ENDING.search(text, max(len(text) - _LONGEST_ENDING, 0))
        assert ending
        self.held = ending[0]
        self._keep(text[: ending.start()])

    def finish(self, *, closed: bool) -> str:
        """Returns the whole value. `closed` says that it ended with the right tag."""
        ending = _ENDING.match(self.held)
        assert ending
        if not closed and ending["name"] and self._is_closer(ending["name"]):
            self._keep("" if self._tags.padding else ending["line"] or "")
        else:
            self._keep(self.held if closed and not self._tags.padding else _LINE_START.sub("", self.held))
        text = "".join(self._parts)
        if self._has_run_on(text, closed):
            raise AmbiguousError
        if self._indent:
            self._out(text := _dedented(text, self._indent))
        return text

    def _keep(self, text: str) -> None:
        self._parts.append(text)
        if text and not self._indent:
            self._out(text)

    def _is_closer(self, name: str) -> bool:
        """Whether the closing tag that ends an unclosed value stands for the right one, as `</path>` does."""
        text = "".join(self._parts)
        if len(re.findall(rf"<{re.escape(name)}[\s>]", text)) > text.count(f"</{name}>"):
            return False
        if name == self._key or self._name.startswith(name) or name.startswith(self._name):
            return True
        raise AmbiguousError

    def _has_run_on(self, text: str, closed: bool) -> bool:
        """Whether the value may have swallowed the next argument, because a tag between them was wrong."""
        name = re.escape(self._name)
        before, closer, after = text.partition(self._tags.value_end)
        closes_nothing = closer and f"<{self._name}" not in before
        if closes_nothing and (not closed or re.match(r"\s*(<[^/]|[\w=]+>)", after)):
            return True
        unclosed = text.rpartition(self._tags.value_end)[2]
        return bool(re.search(rf"<{name}(=| name=)[^<>\n]*>\n", unclosed))


def _dedented(text: str, indent: str) -> str:
    """A value stands at the margin or in line with its tag. Any other indentation may be its own, or layout."""
    if not text.startswith((" ", "\t")):
        return text
    lines = text.split("\n")
    text = "\n".join(line.removeprefix(indent) for line in lines)
    if text.startswith((" ", "\t")) or not all(line.startswith(indent) for line in lines if line.strip()):
        raise AmbiguousError
    return text
