"""A cache folder: an SQLite index, and a file for each piece. `contributing/formats.md` describes the format.

The index's write lock is the only lock. Files are made and removed under it, so a file with no row is left over
from a crash, and a row with no file from a cleaner. Readers take no lock: a file that is gone, cut or changed fails
its checksum.
"""

import os
import sqlite3
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .index import StoredPiece

FORMAT_VERSION = 1
INDEX_NAME = "index.sqlite"
_LOCK_WAIT_SECONDS = 2.0
_CHECKSUM_BYTES = 16
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pieces (
    name BLOB PRIMARY KEY, model BLOB, label TEXT, parent BLOB, start INTEGER, size INTEGER, footprint INTEGER,
    uses INTEGER, worth INTEGER, used REAL, keys BLOB
);
CREATE INDEX IF NOT EXISTS by_model ON pieces (model, name, footprint);
CREATE INDEX IF NOT EXISTS by_parent ON pieces (parent);
CREATE INDEX IF NOT EXISTS by_worth ON pieces (worth, used);
CREATE TABLE IF NOT EXISTS evictions AS SELECT 0 AS floor;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, digest TEXT);
PRAGMA user_version = 1;
COMMIT;
"""
# What says that the disk or another process is in the way, and not that the index is damaged.
_TRANSIENT_ERRORS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}


def folder_in(cache_dir: str | os.PathLike[str]) -> Path:
    return Path(cache_dir).expanduser().absolute() / f"prompts-v{FORMAT_VERSION}"


class IndexRemovedError(OSError):
    """The index was deleted during a transaction. The next transaction makes a new one."""


class Folder:
    """The index and the pieces' files. One thread at a time uses the index, and any thread may read a piece."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._opened: os.stat_result | None = None

    @contextmanager
    def index(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction. After an error the next one opens the index anew, and an empty one if it was damaged."""
        if self._is_removed():
            self.close()
        try:
            connection = self._connection or self._connect()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection
            connection.execute("COMMIT")
        except Exception as error:
            is_removed = self._is_removed()
            self.close()
            if is_removed:
                raise IndexRemovedError(f"{self._path / INDEX_NAME} was deleted") from error
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if not (isinstance(error, OSError | MemoryError) or code in _TRANSIENT_ERRORS):
                (self._path / INDEX_NAME).unlink(missing_ok=True)
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._opened = None

    def read(self, piece: StoredPiece) -> Any:
        """Raises OSError unless the file is exactly what was written."""
        state = np.empty(piece.size, np.uint8)
        with self._file(piece.name).open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            whole = file.readinto(state.data) == piece.size and not file.read(1)
        if not whole or checksum != _checksum(piece, state):
            raise OSError(f"{self._file(piece.name)} is damaged")
        return state

    def write(self, piece: StoredPiece, state: Any) -> None:
        try:
            with open(self._file(piece.name), "wb", opener=_open_private) as file:
                file.write(_checksum(piece, state))
                file.write(state)
        except OSError:
            self.delete(piece.name)
            raise

    def delete(self, name: bytes) -> None:
        self._file(name).unlink(missing_ok=True)

    def has(self, name: bytes) -> bool:
        return self._file(name).exists()

    def keep_only(self, names: list[bytes]) -> list[bytes]:
        """Deletes the files of all other pieces, and returns the names that have no file."""
        present = set(self._path.glob("*.state"))
        for path in present - set(map(self._file, names)):
            path.unlink(missing_ok=True)
        return [name for name in names if self._file(name) not in present]

    def _is_removed(self) -> bool:
        """Whether the open index has lost its name. SQLite would go on reading it."""
        try:
            return bool(self._opened and not os.path.samestat(self._opened, (self._path / INDEX_NAME).stat()))
        except OSError:
            return True

    def _file(self, name: bytes) -> Path:
        return self._path / f"{name.hex()}.state"

    def _connect(self) -> sqlite3.Connection:
        self._make_private()
        index = self._path / INDEX_NAME
        if not index.exists():
            index.touch(0o600)
        self._opened = index.stat()
        connection = self._connection = sqlite3.connect(
            index, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        # A power cut may then damage the index, which costs the cache and nothing else.
        connection.execute("PRAGMA synchronous = OFF")
        if connection.execute("PRAGMA user_version").fetchone() == (0,):
            connection.executescript(_SCHEMA)
        return connection

    def _make_private(self) -> None:
        for path in (self._path.parent, self._path):
            path.mkdir(0o700, parents=True, exist_ok=True)
        status = self._path.stat()
        if sys.platform != "win32":
            # Whoever can write here can choose what the model answers.
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{self._path} belongs to another user")
            if stat.S_IMODE(status.st_mode) & 0o077:
                self._path.chmod(stat.S_IMODE(status.st_mode) & 0o700)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _checksum(piece: StoredPiece, state: Any) -> bytes:
    """A checksum of the name and the state, so that one piece's file is not taken for another's."""
    checksum = xxhash.xxh3_128(piece.name)
    checksum.update(state)
    return checksum.digest()
