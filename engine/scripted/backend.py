"""A context that takes time and can be aborted, but computes next to nothing."""

import re
import threading
import time
import zlib
from collections.abc import Sequence

import numpy as np

from ..backend import Outcome, Row, Traits
from .vocabulary import END

EMBEDDING_SIZE = 256


class ScriptedBackend:
    """The scheduler does all accounting of memory, and a script needs none, so there is nothing to keep."""

    def __init__(self, traits: Traits, token_delay: float, *, ranks: bool) -> None:
        self.traits = traits
        self.last_error = ""
        self._token_delay = token_delay
        self._ranks = ranks
        self._abort = threading.Event()
        self._latest: dict[int, list[int]] = {}

    def decode(self, rows: Sequence[Row]) -> tuple[Outcome, float]:
        started = time.perf_counter()
        self._latest = {row.seq: row.tokens for row in rows}
        aborted = self._abort.wait(self._token_delay if any(row.outputs for row in rows) else 0)
        return "aborted" if aborted else "ok", time.perf_counter() - started

    def set_abort(self, raised: bool) -> None:
        if raised:
            self._abort.set()
        else:
            self._abort.clear()

    def pooled(self, seq: int, normalize: bool) -> list[float] | float:
        tokens = self._latest[seq]
        if not self._ranks:
            return _embedding(_words(tokens), normalize)
        cut = tokens.index(END)
        query, document = set(_words(tokens[:cut])), set(_words(tokens[cut:]))
        return len(query & document) / max(1, len(query))

    def can_resume(self, seq: int, length: int) -> bool:
        return True

    def copy(self, source: int, target: int, length: int) -> None:
        pass

    def copy_range(self, source: int, target: int, start: int, end: int) -> None:
        pass

    def truncate(self, seq: int, length: int) -> None:
        pass

    def clear(self) -> None:
        pass

    def state_size(self, seq: int) -> int:
        return 0

    def save(self, seq: int) -> object | None:
        return None

    def restore(self, seq: int, state: object) -> bool:
        return False


def _words(tokens: list[int]) -> list[str]:
    text = bytes(token for token in tokens if token < END).decode(errors="replace")
    return re.findall(r"\w+", text.casefold())


def _embedding(words: list[str], normalize: bool) -> list[float]:
    """Counts words by a stable hash, so texts that share words are close."""
    places = [zlib.crc32(word.encode()) % EMBEDDING_SIZE for word in words or [""]]
    counts = np.bincount(places, minlength=EMBEDDING_SIZE).astype(float)
    values: list[float] = (counts / np.linalg.norm(counts) if normalize else counts).tolist()
    return values
