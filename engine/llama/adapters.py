"""LoRA adapters. A context has one at a time, for all of its sequences."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from callboard.protocols.errors import ModelError

from ..backend import Row
from .context import LlamaContext
from .library import llama
from .log import capture_log, flush_log
from .model import Model

_TRIALS = 5


class LlamaAdapters:
    """Loads the adapters and switches between them. The model frees them, after the context has gone."""

    def __init__(self, paths: Mapping[str, Path], context: LlamaContext) -> None:
        self._context = context
        self._pointers: dict[str | None, object] = {
            name: _load(name, path, context.model) for name, path in paths.items()
        }
        # Each adapter is tried once, so that one that breaks the model is refused now.
        names = list(paths)
        times = [self._time_switch(names[trial % len(names)]) for trial in range(max(_TRIALS, len(names)))]
        # Other work on the machine only ever adds to a time.
        self.switch_seconds = max(0.0, min(first for first, _ in times) - min(second for _, second in times))
        self.use(None)

    def use(self, name: str | None) -> None:
        pointers = (llama.llama_adapter_lora_p_ctypes * 1)(self._pointers.get(name))
        llama.llama_set_adapters_lora(
            self._context.pointer, pointers, name is not None, (ctypes.c_float * 1)(1.0)
        )
        self._context.checks_chunks = name is not None

    def _time_switch(self, name: str) -> tuple[float, float]:
        """Times two decodes. The library makes its graphs again in the first one after a change."""
        self.use(None)
        self.use(name)
        return self._time_decode(name), self._time_decode(name)

    def _time_decode(self, name: str) -> float:
        seconds = self._context.try_decoding([Row(0, 0, [0], 1)], f"does not run with the adapter {name!r}")
        self._context.clear()
        return seconds


def _load(name: str, path: Path, model: Model) -> object:
    capture_log()
    pointer = llama.llama_adapter_lora_init(model.pointer, os.fsencode(path))
    reason = flush_log(expected=not pointer)
    if not pointer:
        raise ModelError(f"cannot load the adapter {name!r} from {path}: {reason}")
    return pointer
