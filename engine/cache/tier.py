"""What the pool asks of the places behind it: host memory, and the disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ..tasks import CacheKey

# Or what was urgent yesterday would keep today's less urgent work out of the cache.
PRIORITY_LAPSES_SECONDS = 300.0


class Claim(NamedTuple):
    """The most urgent priority that has lately left an entry in the cache, and when."""

    priority: int
    time: float
    is_needed: bool = False
    """The entry is pinned, or its request is only paused, so it ranks with the most urgent."""

    def holds_against(self, priority: int, now: float) -> bool:
        return self.priority < priority and self.is_recent(now)

    def is_recent(self, now: float) -> bool:
        return now < self.time + PRIORITY_LAPSES_SECONDS

    def joined(self, newer: "Claim") -> "Claim":
        return (
            self._replace(is_needed=newer.is_needed)
            if self.holds_against(newer.priority, newer.time)
            else newer
        )


def least_urgent(claims: Mapping[int, Claim], now: float) -> list[int]:
    """The entries that may be evicted first."""
    first = min(claim.priority for claim in claims.values())
    ranked = {
        entry: each._replace(priority=first) if each.is_needed else each for entry, each in claims.items()
    }
    last = max(claim.priority for claim in ranked.values())
    return [entry for entry, claim in ranked.items() if not claim.holds_against(last, now)]


@dataclass(slots=True, eq=False)
class Read:
    """A piece's state on its way. Another thread may fill it in, and sets `done` last."""

    state: Any = None
    """Still None when done, if the piece was lost."""
    done: bool = False


@dataclass(slots=True, eq=False)
class Piece:
    """Saved cells, from position `start` to `end`."""

    start: int
    end: int
    size: int


P = TypeVar("P", bound=Piece)


class Span(NamedTuple, Generic[P]):
    """A piece, and the position up to which a prompt agrees with it."""

    piece: P
    end: int


class Tier(Protocol[P]):
    """A store of saved cells. No call waits, because the decode thread makes them all."""

    def find(self, cache_key: CacheKey, tokens: list[int], have: int, limit: int) -> list[Span[P]]:
        """What takes a prefix of `have` tokens furthest towards `limit`, in order."""

    def copy_seconds(self, size: int) -> float: ...

    def read(self, piece: P) -> Read | None:
        """Starts to read the piece. Returns None while too much else is being read."""

    def release(self, read: Read) -> None:
        """The read has been used, or is no longer wanted."""

    def discard(self, piece: P) -> None:
        """The piece could not be read or restored."""
