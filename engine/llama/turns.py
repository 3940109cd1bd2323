"""Lets the engines of one process take turns on the cores.

Compute threads spin at a barrier after every operation, so two decodes that overlap on too few cores are both
many times slower than one after the other.
"""

import threading
from collections import deque

from ..machine import available_cores


class Cores:
    """First come, first served: with a plain lock, a busy engine would take it again at once."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._line: deque[int] = deque()

    def take(self, threads: int) -> None:
        needed, me = min(threads, self._count), threading.get_ident()
        with self._lock:
            self._line.append(me)
            while self._line[0] != me or self._free < needed:
                self._changed.wait()
            self._line.popleft()
            self._free -= needed
            if self._line:
                self._changed.notify_all()

    def give_back(self, threads: int) -> None:
        with self._lock:
            self._free += min(threads, self._count)
            if self._line:
                self._changed.notify_all()


cores = Cores(available_cores())
