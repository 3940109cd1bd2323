"""Opens a model's part of the cache folder, under a key of all that the library does not check."""

import json
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp

from callboard.protocols.errors import ModelError

from ..cache.disk.folder import Folder, folder_in
from ..cache.disk.identity import Files
from ..cache.disk.store import DiskStore
from ..log import get_logger
from ..settings import Settings
from ..step.generating import GeneratingRunner
from .context import LlamaContext
from .files import ModelFiles
from .library import llama

log = get_logger(__name__)

DEFAULT_CACHE_DISK = 8192
# Together they stay below what the process's exit waits for the decode thread.
_FLUSH_SECONDS = 7.0
_CLOSE_SECONDS = 1.0
_FLUSH_POLL_SECONDS = 0.002


@contextmanager
def open_store(
    settings: Settings, name: str, context: LlamaContext, files: ModelFiles
) -> Iterator[DiskStore | None]:
    store = _new_store(settings, name, context, files)
    try:
        yield store
    finally:
        if store:
            store.close(time.monotonic() + _CLOSE_SECONDS)


def flush(runner: GeneratingRunner) -> None:
    """After the last step, stores what has been computed."""
    if disk := runner.memory.disk:
        deadline = time.monotonic() + _FLUSH_SECONDS
        runner.residency.offer_all()
        runner.memory.exchange_with_disk()
        while disk.unsaved and time.monotonic() < deadline:
            time.sleep(_FLUSH_POLL_SECONDS)
            runner.memory.exchange_with_disk()


def _new_store(settings: Settings, name: str, context: LlamaContext, files: ModelFiles) -> DiskStore | None:
    if not settings.cache_dir:
        return None
    path = folder_in(settings.cache_dir)
    if os.path.isfile(path.parent):
        raise ModelError(f"cache_dir must be a folder, and {path.parent} is a file")
    folder = Folder(path)
    try:
        key = {
            "library": [llama_cpp.__version__, Files([Path(llama._lib._name)]).digest(folder)],
            "processor": [platform.machine(), context.model.on_gpu],
            "weights": files.weights.digest(folder),
            "projector": files.projector.digest(folder) if files.projector else None,
            "cache_type": settings.cache_type,
            "flash_attention": settings.flash_attention,
            "long_rope": _beyond_original_length(context),
        }
        adapters = {adapter: each.digest(folder) for adapter, each in files.adapters.items()}
    except OSError as error:
        folder.close()
        log.warning("the disk cache is off, because the model cannot be identified", reason=str(error))
        return None
    limit = (settings.cache_disk or DEFAULT_CACHE_DISK) * 2**20
    return DiskStore(folder, json.dumps(key), adapters, name.encode(errors="replace").decode(), limit)


def _beyond_original_length(context: LlamaContext) -> bool:
    """The one way in which a context's size shapes a state: Phi-3 and its like then rotate keys by other factors."""
    model = context.model
    original = model.metadata(
        f"{model.metadata('general.architecture')}.rope.scaling.original_context_length"
    )
    return original is not None and bool(llama.llama_n_ctx(context.pointer) > int(original))
