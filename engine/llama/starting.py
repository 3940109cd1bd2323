"""An engine's start: find its files, try them in a child process, and only then load the library and the model."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from callboard.protocols.errors import ModelError

from ..log import get_logger, warn
from ..machine import available_memory
from ..settings import ProgressCallback, Settings
from ..step.runtime import Runtime
from ..user_calls import call_on
from .files import ModelFiles, find_files
from .memory import model_overhead, require_memory
from .trial import try_model

log = get_logger(__name__)

DEADLOCK_SECONDS = 5.0
_POLL_SECONDS = 0.1
# About what the trial's interpreter and the smallest context take.
_OTHER_BYTES = 128 * 2**20

# Models load one at a time, or each would count on the memory that another is about to take.
_loading = threading.Lock()
_loading_thread = 0


@contextmanager
def start(settings: Settings, progress: ProgressCallback) -> Iterator[Runtime]:
    files = find_files(settings, progress)
    with ExitStack() as cleanup:
        with _load_lock(progress):
            tried = try_model(files, fitted_to_memory(files, settings), progress)
            if tried.warning:
                warn(tried.warning)
            from .loading import load

            runtime = load(tried.files, tried.settings, progress, cleanup)
        yield runtime


def fitted_to_memory(files: ModelFiles, settings: Settings) -> Settings:
    """Repacking copies the weights. Where memory is too short for that, they are used as the file has them."""
    overhead = sum(model_overhead(each) for each in (files.weights, files.draft) if each)
    require_memory(overhead, f"loading {files.weights.path}")
    needed = sum(each.size for each in files.all()) + overhead + _OTHER_BYTES
    if settings.repack is None and needed > available_memory():
        log.info("memory is short, so the weights are not repacked")
        return replace(settings, repack=False)
    return settings


@contextmanager
def _load_lock(progress: ProgressCallback) -> Iterator[None]:
    global _loading_thread
    lock = _loading
    while not lock.acquire(timeout=_POLL_SECONDS):
        progress("Waiting for another model to load", 0, 0)
        if (call := call_on(_loading_thread)) and call.seconds(time.monotonic()) > DEADLOCK_SECONDS:
            raise ModelError(
                f"models load one at a time, and another one's `{call.name}` may be waiting for this"
            )
    _loading_thread = threading.get_native_id()
    try:
        yield
    finally:
        lock.release()


def _start_afresh() -> None:
    """A forked child does not inherit the thread that holds the lock."""
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
