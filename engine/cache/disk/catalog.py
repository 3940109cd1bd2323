"""One model's pieces in a folder that other processes use too: adding, evicting, and seeing the others' changes.

Eviction is LFU with dynamic aging (LFU-DA), among the pieces that no other piece continues. A piece's worth is its
count of uses plus the floor at its last use, and the floor is the highest worth that has been evicted. So a batch of
one-off prompts does not displace a system prompt, and a piece that was once popular does not stay for ever.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sqlite3 import Connection

from .folder import Folder
from .index import StoredPiece
from .tier import Added, Lost, News, Removed

_MAX_COUNTED_USES = 8
_LEAST_USEFUL = """
SELECT name, worth FROM pieces AS piece
WHERE name != ? AND NOT EXISTS (SELECT 1 FROM pieces WHERE parent = piece.name)
ORDER BY worth, used LIMIT 1
"""
_WITH_DESCENDANTS = """
WITH RECURSIVE family(name) AS (
    SELECT name FROM pieces WHERE name = ?
    UNION SELECT pieces.name FROM pieces JOIN family ON pieces.parent = family.name
)
SELECT name FROM family
"""


class Catalog:
    """One model's view of the index. Every call does I/O, and raises if that fails."""

    def __init__(
        self, folder: Folder, model: bytes, label: str, limit: int, tell: Callable[[News], None]
    ) -> None:
        self._folder = folder
        self._model = model
        self._label = label
        self._limit = limit
        self._tell = tell
        self._version: tuple[Connection, int] | None = None
        self._swept: Connection | None = None
        self._footprints: dict[bytes, int] = {}
        self._folder_size = 0
        self.size = 0

    def __contains__(self, name: bytes) -> bool:
        return name in self._footprints

    def refresh(self) -> None:
        with self._folder.index() as index:
            self._catch_up(index)

    def tidy(self) -> None:
        """Removes what a crash or a cleaner left, and what a lower limit has no room for."""
        with self._change() as index:
            self._make_room(index, 0, b"")

    def add(self, piece: StoredPiece, state: object) -> None:
        """Stores a piece, unless the piece's parent has been evicted meanwhile."""
        with self._change() as index:
            if piece.name in self or (piece.start and piece.parent not in self):
                return
            if not self._make_room(index, piece.footprint, piece.parent):
                return
            self._folder.write(piece, state)
            place = (piece.name, self._model, self._label, piece.parent, piece.start)
            index.execute(
                "INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, 1, ?, ?, ?)",
                (*place, piece.size, piece.footprint, _floor(index) + 1, time.time(), piece.keys),
            )
        self._folder_size += piece.footprint
        self._note(piece)

    def use(self, uses: Counter[bytes]) -> None:
        with self._change() as index:
            floor = _floor(index)
            index.executemany(
                "UPDATE pieces SET uses = uses + ?1, worth = ?2 + min(uses + ?1, ?3), used = ?4 WHERE name = ?5",
                [(count, floor, _MAX_COUNTED_USES, time.time(), name) for name, count in uses.items()],
            )

    def check(self, names: list[bytes]) -> None:
        """If the file of one of these pieces is gone, drops every piece whose file is."""
        self.refresh()
        if any(name in self and not self._folder.has(name) for name in names):
            with self._change() as index:
                self._sweep(index)

    def remove(self, name: bytes) -> None:
        """Drops a piece that could not be read. If its file is damaged, those that continue it are suspect too."""
        with self._change() as index:
            if self._folder.has(name):
                self._lose(index, [each for (each,) in index.execute(_WITH_DESCENDANTS, [name])])
            elif name in self:
                self._sweep(index)

    @contextmanager
    def _change(self) -> Iterator[Connection]:
        with self._folder.index(write=True) as index:
            self._catch_up(index)
            # The index is opened anew after every failure, and any of those may have left files behind.
            if index is not self._swept:
                self._sweep(index)
            yield index

    def _sweep(self, index: Connection) -> None:
        """Makes the rows and the files agree."""
        self._lose(
            index, self._folder.keep_only([name for (name,) in index.execute("SELECT name FROM pieces")])
        )
        self._swept = index

    def _lose(self, index: Connection, names: list[bytes]) -> None:
        for name in names:
            self._delete(index, name)
        if names:
            self._tell(Lost())

    def _catch_up(self, index: Connection) -> None:
        version = index, index.execute("PRAGMA data_version").fetchone()[0]
        if version == self._version:
            return
        self._folder_size = index.execute("SELECT coalesce(sum(footprint), 0) FROM pieces").fetchone()[0]
        names = {name for (name,) in index.execute("SELECT name FROM pieces WHERE model = ?", [self._model])}
        for name in (gone := self._footprints.keys() - names):
            self._forget(name)
        if gone and self._version and self._version[0] is not index:
            self._tell(Lost())
        for name in names - self._footprints.keys():
            query = "SELECT parent, start, keys, size, footprint FROM pieces WHERE name = ?"
            *fields, footprint = index.execute(query, [name]).fetchone()
            piece = StoredPiece.of(*fields)
            if (piece.name, piece.footprint) != (name, footprint):
                raise ValueError("a row of the index does not match its name")
            self._note(piece)
        self._version = version

    def _make_room(self, index: Connection, size: int, keep: bytes) -> bool:
        while self._folder_size + size > self._limit:
            if (victim := index.execute(_LEAST_USEFUL, [keep]).fetchone()) is None:
                return False
            if not self._delete(index, victim[0]):
                raise ValueError("the index cannot find one of its own rows")
            index.execute("UPDATE evictions SET floor = max(floor, ?)", [victim[1]])
        return True

    def _delete(self, index: Connection, name: bytes) -> bool:
        if (row := index.execute("SELECT footprint FROM pieces WHERE name = ?", [name]).fetchone()) is None:
            return False
        index.execute("DELETE FROM pieces WHERE name = ?", [name])
        self._folder.delete(name)
        self._folder_size -= row[0]
        if name in self:
            self._forget(name)
        return True

    def _note(self, piece: StoredPiece) -> None:
        self._footprints[piece.name] = piece.footprint
        self.size += piece.footprint
        self._tell(Added(piece))

    def _forget(self, name: bytes) -> None:
        self.size -= self._footprints.pop(name)
        self._tell(Removed(name))


def _floor(index: Connection) -> int:
    return int(index.execute("SELECT floor FROM evictions").fetchone()[0])
