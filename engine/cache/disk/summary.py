"""What a cache folder holds, as `callboard list` shows it."""

import os
import sqlite3
from contextlib import closing
from typing import NamedTuple

from .folder import INDEX_NAME, folder_in
from .index import KEY_BYTES

_BY_MODEL = f"""
SELECT label, sum(length(keys)) / {KEY_BYTES}, sum(footprint) AS total, max(used)
FROM pieces GROUP BY model ORDER BY total DESC
"""


class StoredPrompts(NamedTuple):
    """All that one model has stored with one set of settings."""

    model: str
    tokens: int
    size: int
    used: float
    """When it was last used, in Unix time."""


def summarize(cache_dir: str | os.PathLike[str]) -> list[StoredPrompts]:
    """The largest first. Raises OSError if the index cannot be read."""
    path = folder_in(cache_dir) / INDEX_NAME
    if not path.exists() or not path.stat().st_size:
        return []
    try:
        # After a writer was killed, SQLite has to undo its change before anything can be read.
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as index:
            return [StoredPrompts(*row) for row in index.execute(_BY_MODEL)]
    except sqlite3.Error as error:
        raise OSError(f"cannot read {path}: {error}") from error
