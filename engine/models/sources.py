"""What the user may call a model, a projector or an adapter."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..progress import Interrupted, Progress, interruptible

Source = str | os.PathLike[str]

_QUANT = r"\w[\w.+-]*"
_REPOSITORY = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?::({_QUANT}))?", re.ASCII)


class File(NamedTuple):
    path: Path


class Folder(NamedTuple):
    path: Path
    quant: str | None

    def names(self) -> list[str]:
        return [file.name for file in self.path.iterdir()]


class Remote(NamedTuple):
    repo: str
    quant: str | None


def parse(source: Source, what: str = "model") -> File | Folder | Remote:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ModelError(f"The {what} must be a path or a name such as org/repo, not {source!r}.")
    # Links stay unresolved: the other shards lie beside the link, not beside its target.
    path = Path(os.path.expanduser(source)).absolute()
    if os.path.isdir(path):
        return Folder(path, None)
    if os.path.isfile(path):
        return File(path)
    if os.path.exists(path):
        raise ModelError(f"{path} is neither a file nor a folder.")
    folder, _, quant = str(path).rpartition(":")
    # Before the colon of a Windows drive stands one letter, and after it a separator.
    if re.fullmatch(_QUANT, quant) and os.path.isdir(folder):
        return Folder(Path(folder), quant)
    if not isinstance(source, str) or (source.lower().endswith(".gguf") and ":" not in source):
        raise ModelError(f"The {what} {path} does not exist.")
    if match := _REPOSITORY.fullmatch(source):
        return Remote(match[1], match[2])
    raise ModelError(
        f"The {what} {source!r} does not exist as a path, and is not of the form org/repo[:quant]."
    )


def require_config(source: str, names: list[str]) -> None:
    """Raises unless the files of `source`, which holds no GGUF model, are those of a model to convert."""
    if "config.json" in names:
        return
    if "adapter_config.json" in names:
        raise ModelError(f"{source} is an adapter. Give it with `adapters` or --adapter, beside its model.")
    raise ModelError(f"{source} holds neither a GGUF file nor a config.json with safetensors weights.")


@contextmanager
def getting(what: str, source: Source, progress: Progress | None) -> Iterator[Progress]:
    """What `progress` raises comes out as itself, and a disk's error as a `ModelError`."""
    try:
        yield interruptible(progress)
    except Interrupted as interrupted:
        raise interrupted.reason from None
    except OSError as error:
        raise ModelError(f"Could not get the {what} {os.fspath(source)}: {error}") from error
