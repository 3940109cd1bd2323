"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    """One choice's search. The first stop string to be complete wins, however the text is split."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the text that cannot be part of a stop string, and the stop string if one was found."""
        text = self._held + piece
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            _, start, stop = min(found)
            self._held = ""
            return text[:start], stop
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
