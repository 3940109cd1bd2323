"""A bound on the memory of lexers. For a pattern such as `.*a.{300}`, one grows by hundreds of MiB."""

import mmap
import threading
from weakref import WeakKeyDictionary

MOST_BYTES = 256 * 2**20
# Smaller lexers are never refused. Thousands of tokens under a `maxLength` can make one larger.
_LARGE_BYTES = 8 * 2**20

try:
    from resource import RUSAGE_THREAD, getrusage

    def touched_bytes() -> int:
        """The fresh memory that this thread has used. llguidance does not tell a lexer's size, but this shows it."""
        return getrusage(RUSAGE_THREAD).ru_minflt * mmap.PAGESIZE

except ImportError:  # Only Linux counts for each thread.

    def touched_bytes() -> int:
        return 0


class LexerMemory:
    """The sizes of one engine's large lexers. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._large = WeakKeyDictionary[object, int]()

    def allows(self, lexer: object, size: int) -> bool:
        """Counts the lexer until it is dropped. Past the bound, lexers of the mean size or more have to stop."""
        if size <= _LARGE_BYTES:
            return True
        with self._lock:
            self._large[lexer] = size
            sizes = list(self._large.values())
        return sum(sizes) <= MOST_BYTES or size * len(sizes) < sum(sizes)
