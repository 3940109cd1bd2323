"""Sequences saved in host memory, to be restored when that is cheaper than computing them again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from ..backend import Backend
from ..tasks import CacheKey, Prefix
from .prefix_tree import PrefixTree
from .tier import Claim, Piece, Read, Span, least_urgent

PinnedPrefixes = Callable[[], Iterable[Prefix]]

# Until a copy has been timed.
_ASSUMED_BYTES_PER_SECOND = 1e9


@dataclass(slots=True, eq=False)
class Snapshot(Piece):
    state: object
    claim: Claim


class HostCache:
    """Drops the least urgent, and among equals the least recently used. A hit leaves the snapshot in place."""

    def __init__(
        self, backend: Backend, limit: int, clock: Callable[[], float], pins: PinnedPrefixes
    ) -> None:
        self._pins = pins
        self._backend = backend
        self.limit = limit
        self._clock = clock
        self._index = PrefixTree()
        self._snapshots: dict[int, Snapshot] = {}
        self._keys = count()
        self._seconds_per_byte = 1 / _ASSUMED_BYTES_PER_SECOND
        self.size = 0

    def copy_seconds(self, size: int) -> float:
        return size * self._seconds_per_byte

    @property
    def spare_bytes(self) -> int:
        """What can be saved without dropping a snapshot that was used lately."""
        now = self._clock()
        return self.limit - sum(each.size for each in self._snapshots.values() if each.claim.is_recent(now))

    def find(self, cache_key: CacheKey, tokens: list[int], have: int, limit: int) -> list[Span[Snapshot]]:
        match = self._index.match(cache_key, tokens, limit, self._usable)
        if match.holder is None:
            return []
        snapshot = self._snapshots[match.holder] = self._snapshots.pop(match.holder)
        return [Span(snapshot, match.length)] if match.length > have else []

    def read(self, piece: Snapshot) -> Read:
        return Read(piece.state, done=True)

    def release(self, read: Read) -> None:
        """A read holds nothing of its own."""

    def discard(self, piece: Snapshot) -> None:
        for key in [key for key, snapshot in self._snapshots.items() if snapshot is piece]:
            self._drop(key)

    def save(
        self, seq: int, cache_key: CacheKey, tokens: list[int], recompute_seconds: float, claim: Claim
    ) -> None:
        """Saves `seq` if writing it and reading it back beats `recompute_seconds`."""
        if not self.limit or self._index.match(cache_key, tokens, len(tokens), self._usable).length == len(
            tokens
        ):
            return
        size = self._backend.state_size(seq)
        now, pinned = self._clock(), self._pinned()
        staying = sum(
            each.size
            for key, each in self._snapshots.items()
            if key in pinned or (each.claim.holds_against(claim.priority, now) and not claim.is_needed)
        )
        if size > self.limit - staying or 2 * self.copy_seconds(size) > recompute_seconds:
            return
        self._drop_superseded(cache_key, tokens)
        while self.size + size > self.limit:
            claims = {key: each.claim for key, each in self._snapshots.items() if key not in pinned}
            self._drop(least_urgent(claims, now)[0])
        started = self._clock()
        state = self._backend.save(seq)
        if state is None:
            return
        self._learn((self._clock() - started) / max(size, 1))
        key = next(self._keys)
        self._snapshots[key] = Snapshot(0, len(tokens), size, state, claim)
        self.size += size
        self._index.insert(key, cache_key, tokens)

    def clear(self) -> None:
        for key in list(self._snapshots):
            self._drop(key)

    def forget(self, cache_key: CacheKey) -> None:
        for key in [key for key, leaf in self._index.leaves.items() if leaf.cache_key == cache_key]:
            self._drop(key)

    def _pinned(self) -> set[int | None]:
        """A snapshot for each pinned prefix that one holds whole."""
        found = [(self._index.match(*pin, len(pin.tokens), self._usable), pin) for pin in self._pins()]
        return {match.holder for match, pin in found if match.length == len(pin.tokens)}

    def _learn(self, seconds_per_byte: float) -> None:
        # One slow copy must not rule out all later ones, since only copies correct the figure.
        self._seconds_per_byte += (
            min(seconds_per_byte, 2 * self._seconds_per_byte) - self._seconds_per_byte
        ) / 4

    def _usable(self, key: int, length: int) -> bool:
        return self._backend.traits.trims or self._index.ends_at(key, length)

    def _drop_superseded(self, cache_key: CacheKey, tokens: list[int]) -> None:
        if self._backend.traits.trims:
            shorter = self._index.match(cache_key, tokens, len(tokens), self._index.ends_at).holder
            if shorter is not None:
                self._drop(shorter)

    def _drop(self, key: int) -> None:
        self.size -= self._snapshots.pop(key).size
        self._index.truncate(key, 0)
