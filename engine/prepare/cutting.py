"""Where to cut a long text so that the library's tokenizer stays quick and does not crash."""

import re
from collections.abc import Iterator, Mapping
from string import whitespace

_WINDOW = 1024
_LONGEST_MARKER = 64
_SEGMENT = 8 * _WINDOW
_NAME = rf"[^<>\[\]\s]{{1,{_LONGEST_MARKER}}}"
_BRACKETED = re.compile(rf"<{_NAME}>|\[{_NAME}\]")
# Any ASCII character other than a letter or a space.
_PHRASE_END = re.compile(r"[\0-\x1f!-@\[-`{-\x7f]")
_LONGEST_PIECE = 64 * _WINDOW
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")


class Markers:
    """Special tokens. Splitting at them takes the library quadratic time, and a cut before one changes no token."""

    def __init__(self, swallows_space: Mapping[str, bool]) -> None:
        """Says for each whether it takes the white space before it."""
        self._swallows_space = swallows_space
        # There can be thousands in brackets, too many to try one by one.
        others = [marker for marker in swallows_space if marker and not _BRACKETED.fullmatch(marker)]
        others.sort(key=len, reverse=True)
        self._patterns = [_BRACKETED, *([re.compile("|".join(map(re.escape, others)))] if others else [])]

    def cuts(self, text: str) -> Iterator[int]:
        for start in range(_SEGMENT, len(text) if self._swallows_space else 0, _SEGMENT):
            if match := self._find(text, start):
                before = text[start : match.start()]
                yield start + len(before.rstrip(whitespace) if self._swallows_space[match[0]] else before)

    def _find(self, text: str, start: int) -> re.Match[str] | None:
        """One that touches the one before may be the tail of a longer one, so it is the last resort."""
        found = None
        for pattern in self._patterns:
            end = start + _LONGEST_MARKER
            for match in pattern.finditer(text, start, start + _SEGMENT):
                if match[0] in self._swallows_space:
                    if match.start() > end:
                        return match
                    found, end = match, max(end, match.end())
        return found


def cuts_between_words(text: str) -> Iterator[int]:
    """Places where work on a very long text can be given up."""
    for start in range(_LONGEST_PIECE, len(text), _LONGEST_PIECE):
        if space := _BETWEEN_WORDS.search(text, start, start + _LONGEST_PIECE):
            yield space.start()


def cuts_in_runs(text: str) -> Iterator[int]:
    """Many pre-tokenizers use std::regex, which recurses for each character of a match until the stack ends.

    A match can be thousands of characters without a space, or with nothing else, or (for EXAONE) a whole phrase.
    """
    in_run = False
    for end in range(_WINDOW, len(text), _WINDOW):
        window = text[end - _WINDOW : end]
        was_in_run, in_run = in_run, " " not in window or window.isspace() or not _PHRASE_END.search(window)
        if was_in_run and in_run:
            yield end - _WINDOW + _gentlest_cut(window)


def _gentlest_cut(window: str) -> int:
    """After a line or before a word if possible, and never inside a special token."""
    if line := window.rfind("\n") + 1:
        return line
    if (word := window.rstrip().rfind(" ")) > 0:
        return word
    bracket = max(window.rfind(mark, -_LONGEST_MARKER) for mark in "<[")
    return bracket if bracket > 0 else _WINDOW
