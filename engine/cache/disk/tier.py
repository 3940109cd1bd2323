"""The disk tier's decisions: what to store, and what to read. A `Store` does the I/O, and is never waited for.

Memory that can be cut is stored in short pieces, as it is computed. Any other is stored whole, at checkpoints.

A cleaner can delete files at any time, and the index in memory then claims too much. So once an offer has been
saved, the store checks its files, and the offer is made again if pieces were lost meanwhile.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ...backend import Backend
from ...tasks import CacheKey
from ..prefix_tree import PrefixTree
from ..tier import Read, Span
from .index import DiskIndex, StoredPiece, pack

PIECE_TOKENS = 256
# Fewer tokens than this are computed in about the time that a file takes.
MIN_TOKENS = 16
# For reads and for writes. It also bounds what one step copies. A larger piece travels alone.
MAX_BYTES_IN_FLIGHT = 128 * 2**20
MAX_OFFERS = 256
PAUSE_AFTER_FAILURE_SECONDS = 10.0
_ASSUMED_BYTES_PER_SECOND = 2e9
# A whole state repeats the one before it. So a large one has to be longer by this fraction, which keeps
# the cost of a growing conversation in proportion to its length.
_SMALL_STATE_BYTES = 16 * 2**20
_GROWTH = 1 / 8


class Added(NamedTuple):
    piece: StoredPiece


class Removed(NamedTuple):
    name: bytes


class Written(NamedTuple):
    """A write has ended. If its piece is not on the disk, that was said before."""

    size: int
    failed: bool


class Lost(NamedTuple):
    """The pieces that were just removed had been deleted or damaged, and not evicted."""


class Checked(NamedTuple):
    """A check has ended, and so have the writes before it."""


News = Added | Removed | Written | Lost | Checked


class _Offer(NamedTuple):
    cache_key: CacheKey
    tokens: list[int]
    losses: int
    """How many losses were known when the offer was made."""


class Store(Protocol):
    """One model's part of a cache folder. No call waits, and none raises."""

    limit: int
    on_news: Callable[[], None]
    """Called from any thread when there is news, or a read is done."""

    @property
    def size(self) -> int: ...

    def root(self, cache_key: CacheKey) -> bytes:
        """A digest of all that has to be equal, beside the tokens, for a stored state to be right."""

    def take_news(self) -> list[News]: ...

    def read(self, piece: StoredPiece, read: Read) -> None: ...

    def write(self, piece: StoredPiece, state: object) -> None: ...

    def use(self, names: list[bytes]) -> None:
        """These pieces have matched a prompt, so they are worth keeping for longer."""

    def check(self, names: list[bytes]) -> None:
        """Looks whether these pieces are still on the disk. `Checked` always follows."""

    def remove(self, name: bytes) -> None: ...


class DiskCache:
    def __init__(
        self, store: Store, backend: Backend, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self._store = store
        self._backend = backend
        self._trims = backend.traits.trims
        self._clock = clock
        self._wake = store.on_news = wake
        self._index = DiskIndex()
        self._offers: deque[_Offer] = deque(maxlen=MAX_OFFERS)
        self._unchecked: deque[_Offer] = deque(maxlen=MAX_OFFERS)
        self._being_checked: list[_Offer] = []
        self._losses = 0
        self._paused_until = -math.inf
        self._writing = 0
        self._reading: dict[Read, int] = {}
        self._released: list[Read] = []
        # The store's first news came before anyone listened.
        wake()

    @property
    def size(self) -> int:
        return self._store.size

    @property
    def unsaved(self) -> bool:
        return bool(self._offers or self._writing or self._unchecked or self._being_checked)

    def update(self) -> None:
        """Takes in what the store has done."""
        for news in self._store.take_news():
            match news:
                case Added(piece):
                    self._index.add(piece)
                case Removed(name):
                    self._index.remove(name)
                case Written(size, failed):
                    self._writing -= size
                    if failed:
                        self._paused_until = self._clock() + PAUSE_AFTER_FAILURE_SECONDS
                        self._offers.clear()
                case Lost():
                    self._losses += 1
                case Checked():
                    for offer in self._being_checked:
                        if offer.losses < self._losses:
                            self.offer(offer.cache_key, offer.tokens)
                    self._being_checked = []
        for read in [read for read in self._released if read.done]:
            self._released.remove(read)
            del self._reading[read]

    def find(self, cache_key: CacheKey, tokens: list[int], have: int, limit: int) -> list[Span[StoredPiece]]:
        spans = self._stored(cache_key, tokens[:limit])
        if not self._trims:
            # The checkpoint that the pool supplies is not taken again, so nothing else would offer it.
            self.offer(cache_key, tokens[:have])
        # Sharing a template's first tokens is no sign that the rest of a piece is in use.
        if used := [piece.name for piece, end in spans if end >= min(piece.end, piece.start + MIN_TOKENS)]:
            self._store.use(used)
        return [span for span in spans if span.end > have] if _end(spans) >= have + MIN_TOKENS else []

    def seen(self, cache_key: CacheKey, tokens: list[int]) -> int:
        """The longest prefix on the disk, usable or not."""
        return (
            0 if _private(cache_key) else _end(self._index.follow(self._store.root(cache_key), pack(tokens)))
        )

    def copy_seconds(self, size: int) -> float:
        return size / _ASSUMED_BYTES_PER_SECOND

    def read(self, piece: StoredPiece) -> Read | None:
        if self._reading and sum(self._reading.values()) + piece.size > MAX_BYTES_IN_FLIGHT:
            return None
        read = Read()
        self._reading[read] = piece.size
        self._store.read(piece, read)
        return read

    def release(self, read: Read) -> None:
        # A read counts until it is done, or a disk that hangs would collect reads without bound.
        self._released.append(read)
        self._wake()

    def discard(self, piece: StoredPiece) -> None:
        self._index.remove(piece.name)
        self._store.remove(piece.name)

    def offer(self, cache_key: CacheKey, tokens: list[int]) -> None:
        """Notes that the pool holds these tokens. They are copied in the next step, so no output waits for it."""
        if len(tokens) >= 2 * MIN_TOKENS and not _private(cache_key) and self._clock() >= self._paused_until:
            self._offers.append(_Offer(cache_key, tokens, self._losses))
            self._wake()

    def save(self, pool: PrefixTree, scratch: int) -> None:
        """Hands the store as much of what was offered as it has room for. Pieces need the empty sequence `scratch`."""
        while self._offers and self._writing < MAX_BYTES_IN_FLIGHT:
            offer = self._offers[0]
            if not self._save_piece(pool, scratch, offer.cache_key, offer.tokens):
                self._unchecked.append(self._offers.popleft())
        if self._unchecked and not self._being_checked:
            self._being_checked = list(self._unchecked)
            self._unchecked.clear()
            chains = (self._stored(offer.cache_key, offer.tokens) for offer in self._being_checked)
            self._store.check(list({span.piece.name for chain in chains for span in chain}))

    def _save_piece(self, pool: PrefixTree, scratch: int, cache_key: CacheKey, tokens: list[int]) -> bool:
        """Returns whether there is more to save of these tokens."""
        before = self._stored(cache_key, tokens)
        stored = _end(before)
        if stored == len(tokens):
            return False
        if self._trims:
            # With fixed ends, processes that compute the same prompt make the same pieces.
            start, end = stored, min(len(tokens), (stored // PIECE_TOKENS + 1) * PIECE_TOKENS)
        else:
            start, end, before = 0, len(tokens), []
        match = pool.match(cache_key, tokens, end, lambda seq, _: self._trims or pool.length(seq) == end)
        if match.holder is None or match.length < end:
            return False
        source = scratch if self._trims else match.holder
        if self._trims:
            self._backend.copy_range(match.holder, scratch, start, end)
        parent = before[-1].piece.name if before else self._store.root(cache_key)
        piece = StoredPiece.of(parent, start, pack(tokens[start:end]), self._backend.state_size(source))
        state = self._backend.save(source) if self._worth_storing(piece, before, end - stored) else None
        if self._trims:
            self._backend.truncate(scratch, 0)
        if state is None:
            return False
        self._index.add(piece)
        self._writing += piece.size
        self._store.write(piece, state)
        return end < len(tokens)

    def _worth_storing(self, piece: StoredPiece, before: list[Span[StoredPiece]], gain: int) -> bool:
        if piece.footprint + sum(span.piece.footprint for span in before) > self._store.limit:
            return False
        small = piece.size <= _SMALL_STATE_BYTES
        return self._trims or (gain >= MIN_TOKENS and (small or gain >= _GROWTH * piece.end))

    def _stored(self, cache_key: CacheKey, tokens: list[int]) -> list[Span[StoredPiece]]:
        if _private(cache_key):
            return []
        search = self._index.follow if self._trims else self._index.longest_whole
        return search(self._store.root(cache_key), pack(tokens))


def _end(spans: list[Span[StoredPiece]]) -> int:
    return spans[-1].end if spans else 0


def _private(cache_key: CacheKey) -> bool:
    """Whether the key's task opted out of the cache."""
    return not isinstance(cache_key.salt, str)
