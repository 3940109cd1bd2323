"""The model cache. An entry is a folder that appears whole, by one rename, or not at all."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..progress import Progress

# Raise this when the converter's output changes, so that older conversions are made again.
CONVERSION_FORMAT = 1


def cache_root() -> Path:
    if chosen := os.environ.get("CALLBOARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser().absolute() / "callboard"


def conversions() -> Path:
    return cache_root() / f"converted-v{CONVERSION_FORMAT}"


def converted_entry(repo: str) -> Path:
    return conversions() / "hub" / repo


def downloaded_entry(repo: str, stem: str) -> Path:
    return cache_root() / "downloads" / repo / stem


def repository_model(repo: str, quant: str | None) -> Path | None:
    """The model that `repo:quant` led to before, found without asking the hub."""
    if quant is None and (model := model_in(converted_entry(repo))):
        return model
    try:
        stem = _reference(repo, quant).read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    return model_in(downloaded_entry(repo, stem))


def remember(repo: str, quant: str | None, stem: str) -> None:
    reference = _reference(repo, quant)
    draft = reference.with_name(f"{os.urandom(8).hex()}.partial")
    draft.write_text(stem, encoding="utf-8")
    draft.replace(reference)


def _reference(repo: str, quant: str | None) -> Path:
    return downloaded_entry(repo, f"{quant.upper() if quant else 'default'}.ref")


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def model_in(entry: Path) -> Path | None:
    """The entry's GGUF, or its first shard."""
    return min(entry.glob("*.gguf"), default=None)


def get_or_build(entry: Path, build: Callable[[Path], None], progress: Progress) -> Path:
    """Return the entry's model. If there is none, one process has `build` fill an empty folder."""
    if model := model_in(entry):
        return model
    with _locked(entry, progress):
        if model_in(entry) is None:
            _build(entry, build)
        return min(entry.glob("*.gguf"))


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    staging = _work_path(entry, ".partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
    staging.mkdir()
    try:
        build(staging)
        for file in staging.iterdir():
            _flush(file)
        entry.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(entry, ignore_errors=True)  # someone deleted the model and left its folder
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(file: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _work_path(entry: Path, suffix: str) -> Path:
    root = cache_root()
    return root / "work" / (digest(entry.relative_to(root).parts) + suffix)


@contextmanager
def _locked(entry: Path, progress: Progress) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = _work_path(entry, ".lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            progress("Waiting for another process to fetch the model", 0, 0)
    try:
        yield
    finally:
        lock.release()
