"""The disk tier's two threads: one keeps the index and writes, and one reads, so that no restore waits for a lock."""

import hashlib
import json
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from queue import Empty, SimpleQueue

from ...log import get_logger
from ...tasks import CacheKey
from ..tier import Read
from .catalog import Catalog
from .folder import Folder, IndexRemovedError
from .index import StoredPiece
from .tier import Checked, News, Removed, Written

log = get_logger(__name__)

# How soon what other processes have stored is known here.
REFRESH_SECONDS = 1.0
_EMPTY_INDEX_BYTES = 64 * 2**10


class DiskStore:
    """Queues the decode thread's reads and writes. That thread never waits, and bounds what it asks for."""

    def __init__(
        self, folder: Folder, model: str, adapters: Mapping[str, str], label: str, limit: int
    ) -> None:
        """`model` describes all that shapes a state, and `adapters` has each one's digest."""
        self.limit = limit - _EMPTY_INDEX_BYTES
        self.on_news: Callable[[], None] = lambda: None
        self._folder = folder
        self._model = hashlib.sha256(model.encode()).digest()
        self._adapters = adapters
        self._news: deque[News] = deque()
        self._catalog = Catalog(folder, self._model, label, self.limit, self._news.append)
        self._unwritten: dict[bytes, object] = {}
        self._uses: Counter[bytes] = Counter()
        self._uses_lock = threading.Lock()
        self._last_error = ""
        self._reads: SimpleQueue[tuple[StoredPiece, Read] | None] = SimpleQueue()
        self._changes: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._attempt(self._catalog.refresh)
        self._changes.put(partial(self._attempt, self._catalog.tidy))
        # Daemons that start now, because at exit no thread can be started, and an executor has already shut down.
        self._threads = [
            threading.Thread(target=self._serve_reads, name="callboard-disk-read", daemon=True),
            threading.Thread(target=self._serve_changes, name="callboard-disk-write", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def size(self) -> int:
        return self._catalog.size

    def root(self, cache_key: CacheKey) -> bytes:
        adapter = None if cache_key.adapter is None else self._adapters[cache_key.adapter]
        parts = [adapter, cache_key.salt, cache_key.owner] if cache_key.owner else [adapter, cache_key.salt]
        return hashlib.sha256(self._model + json.dumps(parts).encode()).digest()

    def take_news(self) -> list[News]:
        return [self._news.popleft() for _ in range(len(self._news))]

    def read(self, piece: StoredPiece, read: Read) -> None:
        self._reads.put((piece, read))

    def write(self, piece: StoredPiece, state: object) -> None:
        self._unwritten[piece.name] = state
        self._changes.put(partial(self._write, piece, state))

    def use(self, names: list[bytes]) -> None:
        with self._uses_lock:
            self._uses.update(names)

    def check(self, names: list[bytes]) -> None:
        self._changes.put(partial(self._check, names))

    def remove(self, name: bytes) -> None:
        self._changes.put(partial(self._attempt, partial(self._catalog.remove, name)))

    def close(self, deadline: float) -> None:
        """Waits for the threads to finish their work, until `deadline` on the monotonic clock."""
        self._reads.put(None)
        self._changes.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _serve_reads(self) -> None:
        while request := self._reads.get():
            self._read(*request)
            # Otherwise the piece's state would stay in memory until the next request.
            del request

    def _read(self, piece: StoredPiece, read: Read) -> None:
        try:
            state = self._unwritten.get(piece.name)
            read.state = self._folder.read(piece) if state is None else state
        except (OSError, MemoryError) as error:
            log.warning("a stored prompt was lost", reason=str(error))
        read.done = True
        self.on_news()

    def _serve_changes(self) -> None:
        while self._next_change():
            if self._news:
                self.on_news()
        self._record_uses()
        self._folder.close()

    def _next_change(self) -> bool:
        try:
            change = self._changes.get(timeout=REFRESH_SECONDS)
        except Empty:
            self._record_uses()
            self._attempt(self._catalog.refresh)
            return True
        if change:
            change()
        return change is not None

    def _write(self, piece: StoredPiece, state: object) -> None:
        # The uses come first, since they decide what this write evicts.
        self._record_uses()
        done = self._attempt(partial(self._catalog.add, piece, state))
        self._unwritten.pop(piece.name, None)
        if piece.name not in self._catalog:
            self._news.append(Removed(piece.name))
        self._news.append(Written(piece.size, failed=not done))

    def _check(self, names: list[bytes]) -> None:
        self._attempt(partial(self._catalog.check, names))
        self._news.append(Checked())

    def _record_uses(self) -> None:
        with self._uses_lock:
            uses, self._uses = self._uses, Counter()
        if uses:
            self._attempt(partial(self._catalog.use, uses))

    def _attempt(self, action: Callable[[], None]) -> bool:
        """Runs `action`, and returns whether it worked. A failure is only logged, because it costs only cache."""
        try:
            try:
                action()
            except IndexRemovedError:
                action()
        except Exception as error:
            if (reason := f"{type(error).__name__}: {error}") != self._last_error:
                self._last_error = reason
                log.warning("the disk cache failed", reason=reason)
            return False
        return True
