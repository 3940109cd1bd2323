"""What the disk holds, mirrored in memory so that a miss costs no I/O.

Pieces form a tree. Each continues its parent from some position in it, so a shared prefix is stored once. A
piece's name is a digest of its parent's name, its place, its size and its tokens, and so of all that comes before it.
"""

import hashlib
from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

from ..prefix_tree import common_length
from ..tier import Piece, Span

KEY_BYTES = 8
# A file's last block and a row of the index.
_OVERHEAD_BYTES = 8192
_by_keys = attrgetter("keys")


def pack(tokens: list[int]) -> bytes:
    """Wide and signed, because the keys of an image's rows are."""
    return array("q", tokens).tobytes()


@dataclass(slots=True, eq=False)
class StoredPiece(Piece):
    name: bytes
    parent: bytes
    """For a piece that starts at 0, the digest of its cache key."""
    keys: bytes

    @classmethod
    def of(cls, parent: bytes, start: int, keys: bytes, size: int) -> Self:
        name = hashlib.sha256(parent + pack([start, size]) + keys).digest()
        return cls(start, start + len(keys) // KEY_BYTES, size, name, parent, keys)

    @property
    def footprint(self) -> int:
        """The room that the piece takes on the disk."""
        return self.size + len(self.keys) + _OVERHEAD_BYTES


class DiskIndex:
    def __init__(self) -> None:
        self._pieces: dict[bytes, StoredPiece] = {}
        # Sorted by their keys, so that the closest to a prompt is a neighbour of its place.
        self._branches: dict[tuple[bytes, int], list[StoredPiece]] = {}

    def add(self, piece: StoredPiece) -> None:
        if piece.name not in self._pieces:
            self._pieces[piece.name] = piece
            insort(self._branches.setdefault((piece.parent, piece.start), []), piece, key=_by_keys)

    def remove(self, name: bytes) -> None:
        """Forgets a piece. Its children stay, out of reach until an equal piece is added."""
        if piece := self._pieces.pop(name, None):
            branches = self._branches[piece.parent, piece.start]
            branches.remove(piece)
            if not branches:
                del self._branches[piece.parent, piece.start]

    def follow(self, root: bytes, keys: bytes) -> list[Span[StoredPiece]]:
        """The chain of pieces that agrees with `keys` for longest."""
        spans: list[Span[StoredPiece]] = []
        parent, position = root, 0
        while span := self._closest(parent, position, keys[position * KEY_BYTES :]):
            spans.append(span)
            parent, position = span.piece.name, span.end
        return spans

    def longest_whole(self, root: bytes, keys: bytes) -> list[Span[StoredPiece]]:
        """The longest piece that `keys` begins with, for memory that cannot be cut."""
        prefixes = [piece for piece in self._branches.get((root, 0), ()) if keys.startswith(piece.keys)]
        return [Span(piece, piece.end) for piece in prefixes[-1:]]

    def _closest(self, parent: bytes, start: int, keys: bytes) -> Span[StoredPiece] | None:
        branches = self._branches.get((parent, start), [])
        place = bisect_left(branches, keys, key=_by_keys)
        spans = [
            Span(piece, start + common_length(piece.keys, keys) // KEY_BYTES)
            for piece in branches[max(0, place - 1) : place + 1]
        ]
        return max([span for span in spans if span.end > start], key=attrgetter("end"), default=None)
