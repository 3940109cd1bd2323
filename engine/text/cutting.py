"""Where to cut a long text so that the library's tokenizer stays quick and does not crash."""

import re
from collections.abc import Iterator

_WINDOW = 1024
_LONGEST_MARKER = 64
_SEGMENT = 8 * _WINDOW
_MARKER = re.compile(rf"<[^<>\s]{{1,{_LONGEST_MARKER}}}>|\[[^\[\]\s]{{1,{_LONGEST_MARKER}}}\]")


def cuts_before_markers(text: str, markers: frozenset[str]) -> Iterator[int]:
    """Splitting at special tokens takes the library quadratic time. A cut before one changes no token."""
    for start in range(_SEGMENT, len(text) if markers else 0, _SEGMENT):
        found = (match for match in _MARKER.finditer(text, start, start + _SEGMENT) if match[0] in markers)
        if match := next(found, None):
            yield match.start()


def cuts_in_runs(text: str) -> Iterator[int]:
    """Many pre-tokenizers use std::regex, which recurses for each character of a match until the stack ends.

    Thousands of characters without a space, or with nothing else, are cut: after a line if possible, and never
    inside a special token.
    """
    in_run = False
    for end in range(_WINDOW, len(text), _WINDOW):
        window = text[end - _WINDOW : end]
        was_in_run, in_run = in_run, " " not in window or window.isspace()
        if was_in_run and in_run:
            bracket = max(window.rfind(mark, -_LONGEST_MARKER) for mark in "<[")
            yield end - _WINDOW + (window.rfind("\n") + 1 or (bracket if bracket > 0 else _WINDOW))
