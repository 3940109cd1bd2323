"""Digests of a model's files. Each file is read once, and again when the file system says that it has changed."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from .folder import Folder

# Timestamps are coarse, so a file that has just changed can change again and keep them.
SETTLING_SECONDS = 2.0


class Files:
    """Files and their stamps. The stamps are taken before loading, so that a digest is of what was loaded."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.stamps = {path: _stamp(path) for path in paths}

    @property
    def path(self) -> Path:
        """The first file, by which a split model is loaded."""
        return next(iter(self.stamps))

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.stamps)

    def changed(self) -> list[Path]:
        return [path for path, stamp in self.stamps.items() if not path.exists() or _stamp(path) != stamp]

    def digest(self, folder: Folder) -> str:
        """Raises OSError if a file has changed since."""
        return " ".join(_digest(path, stamp, folder) for path, stamp in self.stamps.items())


def _stamp(path: Path) -> str:
    status = path.stat()
    # A program can set a file's modification time back, but not its change time.
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(path: Path, stamp: str, folder: Folder) -> str:
    key, known = os.fsencode(path.resolve()), None
    # Windows reports the time of creation in place of the change time.
    settled = sys.platform != "win32" and time.time() - path.stat().st_ctime > SETTLING_SECONDS
    # The index only saves time here. The store reports its failures.
    with suppress(Exception), folder.index() as index:
        known = index.execute(
            "SELECT digest FROM files WHERE path = ? AND stamp = ?", [key, stamp]
        ).fetchone()
    digest = str(known[0]) if known else _read_digest(path)
    if _stamp(path) != stamp:
        raise OSError(f"{path} changed while it was being loaded")
    if settled and not known:
        with suppress(Exception), folder.index(write=True) as index:
            index.execute("REPLACE INTO files VALUES (?, ?, ?)", [key, stamp, digest])
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
