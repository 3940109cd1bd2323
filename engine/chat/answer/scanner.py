"""Reads text that arrives in pieces as if it were all there.

Each read is a generator that yields while the text so far cannot decide it. A parser built from these reads
never sees where the pieces were cut, so every way of cutting gives the same result.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_FARTHEST_LOOK = 300


def _any_of(markers: Iterable[str]) -> str:
    return "|".join(map(re.escape, markers)) or "(?!)"


@cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a whole marker as group 1, or else the start of one at the end of the text."""
    starts = {re.escape(marker[:length]) for marker in markers for length in range(len(marker))}
    return re.compile(rf"({_any_of(markers)})|(?:{'|'.join(starts)})\Z")


def discard(text: str) -> None:
    """The sink for text that nobody wants."""


class Scanner:
    """A cursor over the unread text. Within one read, no marker may be a prefix of another."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.closed = False
        self.cut_off = False
        """Whether the text was closed before its writer had finished."""
        self.recording: list[str] | None = None
        """While this is a list, all that is taken is added to it."""

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def drop_unfinished(self, markers: tuple[str, ...], shortest: int) -> None:
        """Forgets the start of a marker at the end of the unread text."""
        starts = {marker[:length] for marker in markers for length in range(shortest, len(marker) + 1)}
        longest = max(filter(self._text[self._position :].endswith, starts), key=len, default="")
        if longest not in markers:
            self._text = self._text.removesuffix(longest)

    def take(self, length: int) -> str:
        taken = self._text[self._position : self._position + length]
        self._position += len(taken)
        if self.recording is not None:
            self.recording.append(taken)
        return taken

    def give_back(self, text: str) -> None:
        """Undoes the latest taking. Not for use while recording."""
        self._text = text + self._text[self._position :]
        self._position = 0

    def ahead(
        self, pattern: re.Pattern[str], *, or_before: tuple[str, ...] = ()
    ) -> Reading[re.Match[str] | None]:
        """Matches what comes next, and takes nothing. More text must never undo a match of `pattern`.

        The pattern sees a NUL where the view ends: at the end of the output, far ahead, or at one of `or_before`.
        """
        while True:
            view = self._text[self._position : self._position + _FARTHEST_LOOK]
            ended = self.closed or len(view) == _FARTHEST_LOOK
            marker = _pattern(or_before).search(view)
            assert marker
            if marker[1] or not ended:
                view, ended = view[: marker.start()], bool(marker[1])
            match = pattern.match(view + "\0" if ended else view)
            if match or ended:
                return match
            yield

    def peek(self, length: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while len(self._text) - self._position < length and not self.closed:
            yield
        return self._text[self._position : self._position + length]

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or ""."""
        pattern = _pattern(markers)
        while match := pattern.match(self._text, self._position):
            if match[1] or self.closed:
                return match[1] or ""
            yield
        return ""

    def accept(self, *markers: str) -> Reading[str]:
        """Takes the marker that comes next, if one does."""
        return self.take(len((yield from self.sees(*markers))))

    def spaces(self, sink: Sink = discard) -> Reading[None]:
        while (yield from self.peek()).isspace():
            match = _SPACES.match(self._text, self._position)
            assert match
            sink(self.take(len(match[0])))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes on all before the first marker, and returns that marker untaken, or "" at the end."""
        pattern = _pattern(markers)
        while True:
            match = pattern.search(self._text, self._position)
            assert match
            end = len(self._text) if self.closed and not match[1] else match.start()
            if end > self._position:
                sink(self.take(end - self._position))
            if match[1] or self.closed:
                return match[1] or ""
            yield

    def through(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Like `until`, and takes the marker too."""
        return self.take(len((yield from self.until(markers, sink))))

    def word(self, markers: tuple[str, ...]) -> Reading[str]:
        """All before the first marker, without the spaces around it."""
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts).strip()
