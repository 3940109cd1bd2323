"""Remembers how trials came out, so that only the first start pays for one.

A verdict is a small file in the model cache, named for a digest of all that it depends on.
Losing one costs only a trial.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from ..cache.disk.identity import Files
from ..machine import processor
from ..models.cache import cache_root
from . import binding
from .files import ModelFiles

_MOST_VERDICTS = 1000
# These choose the library's devices and kernels.
_VARIABLES = ("GGML_", "LLAMA_", "MTMD_", "CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE", "HSA_")

# The verdicts that could not be written to the cache.
_in_this_process: dict[Path, "Verdict"] = {}


class Verdict(msgspec.Struct, frozen=True):
    """The record that a model has passed its trial."""

    crash: str = ""
    """How the child died with llama.cpp's extra kernels, if the model runs only without them."""


def verdict_folder() -> Path:
    return cache_root() / "trials-v1"


def verdict_path(files: ModelFiles, settings: dict[str, object]) -> Path:
    cpu = processor()
    # An application that is frozen into one file unpacks its library afresh for each run.
    library = [Path(sys.executable)] if getattr(sys, "frozen", False) else binding.files()
    key = (
        Files(library).stamps,
        cpu.name,
        sorted(cpu.flags),
        sorted((name, value) for name, value in os.environ.items() if name.startswith(_VARIABLES)),
        [each and each.stamps for each in (files.weights, files.draft, files.projector)],
        [each.stamps for each in files.adapters.values()],
        settings,
    )
    return verdict_folder() / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def recall(path: Path) -> Verdict | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Verdict)
    except (OSError, ValueError, msgspec.DecodeError):
        return _in_this_process.get(path)


def remember(path: Path, verdict: Verdict) -> None:
    """Stores a verdict. A file that was cut short is no JSON, so the write need not be atomic."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(verdict))
    except OSError:
        _in_this_process[path] = verdict
    with suppress(OSError):
        for oldest in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_VERDICTS]:
            oldest.unlink()


def forget(path: Path) -> None:
    _in_this_process.pop(path, None)
    with suppress(OSError):
        path.unlink()
