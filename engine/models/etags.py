"""ETags, by which the hub names a file's content: the SHA-256 of a file in LFS, and git's id of any other."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

_CHUNK_BYTES = 2**22


def is_sha256(etag: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", etag) is not None


def linked_etag(path: Path) -> str | None:
    """The Hugging Face cache names each blob by its ETag, and links to it where the disk has links."""
    return path.readlink().name if path.is_symlink() else None


def has_content(path: Path, etag: str, report: Callable[[int, int], None]) -> bool:
    """Reads the file, and reports the bytes done and in all. A git repository uses either SHA-1 or SHA-256."""
    size = path.stat().st_size
    git_header = b"blob %d\0" % size
    ways = [("sha256", b""), ("sha256", git_header)] if is_sha256(etag) else [("sha1", git_header)]
    for algorithm, header in ways:
        checksum = hashlib.new(algorithm, header, usedforsecurity=False)
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                checksum.update(chunk)
                report(stream.tell(), size)
        if checksum.hexdigest() == etag:
            return True
    return False
