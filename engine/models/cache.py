"""The model cache: conversions, and notes on which file of the Hugging Face cache each name led to.

An entry is a folder. One process builds it in a staging folder under a file lock, and publishes it by an atomic
rename. So an entry appears whole or not at all, and readers need no lock.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ..progress import Progress
from .gguf_files import family_of, models_among, shards_of
from .quants import canonical

# Raise this when the converter's output changes, so that older conversions are made again.
CONVERSION_FORMAT = 1
_CONVERTER_INPUTS = (".json", ".safetensors", ".jinja", ".model")
_NOTHING = "none"
_ORIGIN = "origin.json"
_NAMED_PROJECTOR = "NAMED-PROJECTOR-"


class Origin(msgspec.Struct):
    """What a repository's conversion was made from."""

    revision: str
    etags: dict[str, str | None]
    """For each file that the converter looked for. None if there was no such file."""


def cache_root() -> Path:
    """Our cache's folder. platformdirs would move it: it follows XDG_CACHE_HOME on macOS, and ignores LOCALAPPDATA."""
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


def adapters() -> Path:
    return conversions() / "adapters"


def downloads() -> Path:
    """Notes on what each name led to, and the GGUF files that version 0.1.0 downloaded."""
    return cache_root() / "downloads"


def holds(path: Path) -> bool:
    return path.is_relative_to(conversions()) or path.is_relative_to(downloads())


def converted_entry(repo: str, quant: str | None = None) -> Path:
    return conversions() / "quantised" / repo / canonical(quant) if quant else conversions() / "hub" / repo


def folder_entry(folder: Path, quant: str | None) -> Path:
    return conversions() / "folders" / digest((str(folder), canonical(quant)) if quant else str(folder))


def repository_model(repo: str, quant: str | None) -> Path | None:
    """The model that `repo:quant` led to before, found without asking the hub."""
    usual = model_in(converted_entry(repo))
    if usual and (quant is None or usual.stem.endswith(f"-{canonical(quant)}")):
        return usual
    if quant and (model := model_in(converted_entry(repo, quant))):
        return model
    return _downloaded(repo, quant)


def remember(repo: str, key: str | None, path: Path | None) -> None:
    """Writes a note if the cache can be written. The note only saves a request."""
    with suppress(OSError):
        write_note(repo, key, path)


def write_note(repo: str, key: str | None, path: Path | None) -> None:
    """Notes which file of the Hugging Face cache `key` stands for, or that the repository has none."""
    note, content = _note(repo, key, ".path"), os.fspath(path or _NOTHING)
    if _read(note) != content:
        write_atomically(note, content)
    # Version 0.1.0's kind of note would win over this one.
    if (earlier := _note(repo, key, ".ref")).exists():
        earlier.unlink()


def write_atomically(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{os.urandom(8).hex()}.partial")
    temporary.write_bytes(os.fsencode(content))
    temporary.replace(path)


def notes(repo: str) -> dict[str | None, Path]:
    """Each key that leads to a file."""
    folder = downloads() / repo
    keys = {None if note.stem == "default" else note.stem for note in folder.glob("*") if note.is_file()}
    return {key: path for key in keys if (path := _downloaded(repo, key))}


def _downloaded(repo: str, key: str | None) -> Path | None:
    stem = _read(_note(repo, key, ".ref"))
    return (model_in(downloads() / repo / stem) if stem else None) or recall(repo, key)


def recall(repo: str, key: str | None) -> Path | None:
    noted = _read(_note(repo, key, ".path"))
    if not noted or noted == _NOTHING:
        return None
    path = Path(noted)
    return path if all(path.with_name(shard).is_file() for shard in shards_of(path.name)) else None


def recall_projector(repo: str, model: Path) -> Path | None:
    return recall(repo, _noted_projector_key(repo, model))


def lacks_projector(repo: str, model: Path) -> bool:
    """Whether the repository is known to have no projector for this model."""
    return _read(_note(repo, _noted_projector_key(repo, model), ".path")) == _NOTHING


def note_fetching(repo: str, suffix: str) -> None:
    remember(repo, f"+fetched{suffix}", None)


def has_fetched(repo: str, suffix: str) -> bool:
    """Whether files of this kind in the Hugging Face cache are there because of us."""
    return _note(repo, f"+fetched{suffix}", ".path").exists()


def projector_key(model: Path) -> str:
    """A key for each model file, so that a model keeps its projector when another quantisation is updated."""
    return f"projector-{digest(str(model))}"


def _noted_projector_key(repo: str, model: Path) -> str:
    """The file's own key if it has a note, or else the key that earlier releases gave all its quantisations."""
    own = projector_key(model)
    return own if _note(repo, own, ".path").exists() else f"projector-{digest(family_of(model.name))}"


def named_projector_key(quant: str | None) -> str:
    return _NAMED_PROJECTOR + (quant or "default")


def is_named_projector_key(key: str | None) -> bool:
    return key is not None and key.startswith(_NAMED_PROJECTOR)


def _note(repo: str, key: str | None, suffix: str) -> Path:
    return downloads() / repo / f"{key.upper() if key else 'default'}{suffix}"


def _read(note: Path) -> str | None:
    return os.fsdecode(note.read_bytes()) if note.is_file() else None


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def model_in(entry: Path) -> Path | None:
    """The entry's GGUF, or its first shard."""
    names = [file.name for file in entry.glob("*.gguf")]
    # A folder's own name becomes its conversion's, and can look like a companion's.
    return entry / min(models_among(names) or names, key=len) if names else None


def get_or_build(entry: Path, build: Callable[[Path], None], progress: Progress) -> Path:
    """Return the entry's model. If there is none, one process has `build` fill an empty folder."""
    if model := model_in(entry):
        return model
    with locked(entry, progress):
        return model_in(entry) or _build(entry, build)


def refresh(
    entry: Path, is_current: Callable[[Path], bool], build: Callable[[Path], None], progress: Progress
) -> bool:
    """Like `get_or_build`, but replaces a model that is not current. Returns whether it built one."""
    if (seen := model_in(entry)) and is_current(seen):
        return False
    with locked(entry, progress):
        if (model := model_in(entry)) and is_current(model):
            return False
        _build(entry, build)
        return True


def discard(entry: Path, progress: Progress) -> None:
    with locked(entry, progress):
        shutil.rmtree(entry)


def record_origin(entry: Path, origin: Origin) -> None:
    (entry / _ORIGIN).write_bytes(msgspec.json.encode(origin))


def origin_of(entry: Path) -> Origin | None:
    try:
        return msgspec.json.decode((entry / _ORIGIN).read_bytes(), type=Origin)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


def latest_conversion(entry: Path, folder: Path, build: Callable[[Path], None], progress: Progress) -> Path:
    """Like `get_or_build`, for a local folder: it is converted again when its files change."""
    files = sorted([*folder.iterdir(), *folder.glob("*/config.json")])
    stats = {file.relative_to(folder): file.stat() for file in files if file.suffix in _CONVERTER_INPUTS}
    current = entry / digest([(str(name), stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    model = get_or_build(current, build, progress)
    for outdated in set(entry.iterdir()) - {current}:
        shutil.rmtree(outdated, ignore_errors=True)
    return model


def _build(entry: Path, build: Callable[[Path], None]) -> Path:
    staging = _work_path(entry, ".partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
    staging.mkdir()
    try:
        build(staging)
        for file in staging.iterdir():
            _flush(file)
        entry.parent.mkdir(parents=True, exist_ok=True)
        _replace(entry, staging)
        return model_in(entry) or entry
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace(entry: Path, staging: Path) -> None:
    """Renames `staging` to `entry`. A folder cannot be renamed over another, so the old one first moves aside."""
    old = _work_path(entry, ".old")
    shutil.rmtree(old, ignore_errors=True)
    try:
        if entry.exists():
            entry.rename(old)
        staging.rename(entry)
    finally:
        if old.exists() and not entry.exists():
            old.rename(entry)
    shutil.rmtree(old, ignore_errors=True)


def _flush(file: Path) -> None:
    """Syncs a file to disk. Otherwise a power cut could keep the rename and lose the contents."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _work_path(entry: Path, suffix: str) -> Path:
    root = cache_root()
    inside = entry.relative_to(root) if entry.is_relative_to(root) else entry
    return root / "work" / (digest(inside.parts) + suffix)


@contextmanager
def locked(entry: Path, progress: Progress) -> Iterator[None]:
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
