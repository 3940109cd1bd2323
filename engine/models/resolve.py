"""From what the user calls a model to a GGUF file on this machine.

The hub client and the converter are imported only when needed: a cached model costs neither.
"""

import os
import re
import shutil
from pathlib import Path

from callboard.protocols.errors import ModelError

from ..progress import Interrupted, Progress, interruptible
from . import cache
from .gguf_files import first_shard, models_among

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.+-]*))?", re.ASCII)
_CONVERTER_INPUTS = (".json", ".safetensors", ".jinja", ".model")


def resolve_model(source: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """Return the GGUF for a path or for `org/repo[:quant]`, downloading and converting it if need be.

    This blocks. Whatever `progress` raises stops the work, leaves the cache as it was, and is raised here.
    """
    try:
        return _resolve(source, interruptible(progress))
    except Interrupted as interrupted:
        reason = interrupted.reason
    except OSError as error:
        raise ModelError(f"Could not get the model {os.fspath(source)}: {error}") from error
    raise reason


def _resolve(source: str | os.PathLike[str], progress: Progress) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ModelError(f"A model is a path or a name such as org/repo, not {source!r}.")
    # Links stay unresolved: the other shards lie beside the link, not beside its target.
    path = Path(os.path.expanduser(source)).absolute()
    if path.is_dir():
        return _from_folder(path, progress)
    if path.is_file():
        return first_shard(path)
    if path.exists():
        raise ModelError(f"{path} is neither a file nor a folder.")
    if not isinstance(source, str) or (source.lower().endswith(".gguf") and ":" not in source):
        raise ModelError(f"The model {path} does not exist.")
    if match := _REPOSITORY.fullmatch(source):
        return _from_repository(match[1], match[2], progress)
    raise ModelError(
        f"The model {source!r} does not exist as a path, and is not of the form org/repo[:quant]."
    )


def _from_repository(repo: str, quant: str | None, progress: Progress) -> Path:
    if model := cache.repository_model(repo, quant):
        return first_shard(model)
    from .fetch import fetch

    return first_shard(fetch(repo, quant, progress))


def _from_folder(folder: Path, progress: Progress) -> Path:
    models = models_among(file.name for file in folder.iterdir())
    if len(models) == 1:
        return first_shard(folder / models[0])
    if models:
        raise ModelError(f"{folder} holds several models. Give the path of one: {', '.join(models)}.")
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} holds neither a GGUF file nor a config.json with safetensors weights.")
    return _converted(folder.resolve(), progress)


def _converted(folder: Path, progress: Progress) -> Path:
    def build(staging: Path) -> None:
        from .convert import convert_folder

        convert_folder(folder, staging, progress)

    entry = cache.conversions() / "folders" / cache.digest(str(folder)) / _fingerprint(folder)
    model = cache.get_or_build(entry, build, progress)
    for outdated in set(entry.parent.iterdir()) - {entry}:
        shutil.rmtree(outdated, ignore_errors=True)
    return model


def _fingerprint(folder: Path) -> str:
    files = sorted([*folder.iterdir(), *folder.glob("*/config.json")])
    stats = {file.relative_to(folder): file.stat() for file in files if file.suffix in _CONVERTER_INPUTS}
    return cache.digest([(str(name), stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
