"""Tries a model in a child process, before llama.cpp runs in the user's.

llama.cpp ends its process over many flaws in a file, and a library that does not suit the processor dies of SIGILL, as
early as when it is imported. So nothing that this module imports loads the library. `trial_run` is the child's part.
"""

import dataclasses
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from callboard.protocols.errors import ModelError

from ..log import warn
from ..models.holes import check_for_holes
from ..settings import ProgressCallback, Settings
from . import binding, verdicts
from .child import ChildDiedError, NoInterpreterError, call_in_child
from .files import ModelFiles, do_without_projector
from .verdicts import Verdict
from .workers import check_workers

STAGE = "callboard is "
"""Begins the line with which the child says what it is about to do."""

_SETTINGS_THAT_MATTER = (
    "slots",
    "ctx_size",
    "gpu_layers",
    "cache_type",
    "flash_attention",
    "repack",
    "mmap",
    "rpc",
    "speculation",
    "pooling",
)
# A trial that takes longer than this has hung. A large model on a slow disk and few cores takes many minutes.
_SECONDS = 600
_SECONDS_PER_GIB = 300


class Tried(NamedTuple):
    """What is safe to load."""

    files: ModelFiles
    settings: Settings
    warning: str = ""


def try_model(
    files: ModelFiles, settings: Settings, progress: ProgressCallback, again: bool = False
) -> Tried:
    """Raises `ModelError` if the model does not run. With `again`, no remembered verdict counts."""
    if settings.rpc:
        with suppress(NoInterpreterError):
            check_workers(settings.rpc, progress)
    try:
        verdict = _verdict(files, settings, progress, again)
    except NoInterpreterError as error:
        warn(f"{files.weights.path} is loaded without a trial in a child process, because {error}")
        return Tried(files, settings)
    except ModelError as error:
        files.check_unchanged()
        if files.projector is None or settings.projector:
            raise
        tried = try_model(dataclasses.replace(files, projector=None), settings, progress, again)
        do_without_projector(error, settings)
        return tried
    if not verdict.crash:
        return Tried(files, settings)
    warning = (
        f"The model runs without llama.cpp's extra kernels, which can halve its speed. With them, {verdict.crash}. "
        f"To build the library again, run: {binding.rebuild_command()}"
    )
    return Tried(files, replace(settings, repack=False), warning)


def _verdict(files: ModelFiles, settings: Settings, progress: ProgressCallback, again: bool) -> Verdict:
    chosen = {name: getattr(settings, name) for name in _SETTINGS_THAT_MATTER}
    path = verdicts.verdict_path(files, chosen)
    if again:
        verdicts.forget(path)
    if verdict := verdicts.recall(path):
        return verdict
    for file in (file for each in files.all() for file in each.stamps):
        check_for_holes(file, progress)
    chosen |= {"threads": settings.threads, "memory_share": settings.memory_share}
    death = _run(files, chosen, progress)
    if death and (settings.repack is False or _run(files, chosen | {"repack": False}, progress)):
        raise ModelError(f"cannot run {files.weights.path}: {death.cause}. {_advice(death.signal)}")
    files.check_unchanged()
    verdict = Verdict(death.cause if death else "")
    # A child that was killed from outside, as for want of memory, says nothing of the next start.
    if not death or death.signal not in ("SIGKILL", "SIGTERM"):
        verdicts.remember(path, verdict)
    return verdict


class _Death(NamedTuple):
    cause: str
    signal: str | None


def _run(files: ModelFiles, settings: dict[str, object], progress: ProgressCallback) -> _Death | None:
    stage = "starting"

    def follow(line: str) -> bool:
        nonlocal stage
        progress("Trying the model", 0, 0)
        if is_stage := line.startswith(STAGE):
            stage = line.removeprefix(STAGE)
        return is_stage

    sources = {
        "model": str(files.weights.path),
        "draft_model": files.draft and str(files.draft.path),
        "projector": files.projector and str(files.projector.path),
        "adapters": {name: str(each.path) for name, each in files.adapters.items()},
    }
    seconds = _SECONDS + _SECONDS_PER_GIB * sum(each.size for each in files.all()) / 2**30
    try:
        call_in_child("trial_run:run", sources | settings, follow, seconds)
    except ChildDiedError as error:
        return _Death(f"{error} while {stage}, in a trial", error.signal)
    return None


def _advice(signal: str | None) -> str:
    if signal == "SIGILL":
        return (
            f"The library does not suit this processor. To build it again, run: {binding.rebuild_command()}"
        )
    if signal == "SIGKILL":
        return "Memory has probably run out."
    return "The file is damaged or not supported."
