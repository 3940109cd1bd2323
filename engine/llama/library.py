"""Handles on the library that the binding does not offer."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from callboard.protocols.errors import ModelError

from . import binding

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError, AttributeError) as error:
    raise ModelError(
        f"{binding.NAME} cannot be loaded: {error}. To build it, run: {binding.rebuild_command()}"
    ) from None
if llama_cpp.__version__ != binding.VERSION:
    raise ModelError(
        f"{binding.NAME} {llama_cpp.__version__} is installed, and Callboard works only with {binding.VERSION}. "
        f"To install that, run: {binding.rebuild_command()}"
    )

# The binding's annotations describe ctypes arguments too loosely to check against.
llama: Any = llama_cpp.llama_cpp


@cache
def _libraries() -> list[ctypes.CDLL]:
    # On POSIX, a look-up also searches the library's dependencies, and opening those by path can load a copy.
    names = ["ggml.dll", "ggml-base.dll", "ggml-cpu.dll"] if sys.platform == "win32" else []
    # A build that loads its backends as plug-ins has no ggml-cpu.dll.
    others = [path for name in names if (path := Path(llama._base_path) / name).exists()]
    return [llama._lib, *(ctypes.CDLL(str(path)) for path in others)]


def has(name: str) -> bool:
    return any(hasattr(library, name) for library in _libraries())


def address_of(name: str) -> int:
    library = next(library for library in _libraries() if hasattr(library, name))
    return ctypes.cast(getattr(library, name), c_void_p).value or 0


def _quick(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Binds a call that keeps the GIL. Getting it back from a busy host would take 5 ms each time."""
    return ctypes.PYFUNCTYPE(result, *arguments)(address_of(name))


def bind(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Binds a call that gives up the GIL."""
    return ctypes.CFUNCTYPE(result, *arguments)(address_of(name))


class GgmlInitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ThreadpoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", ctypes.c_int64), ("sorted", c_bool))


# The abort callback runs hundreds of times a step, so it must not need the GIL. This function returns a boolean
# field of a ggml context and does nothing else: an empty context is our flag.
ABORT_CALLBACK = address_of("ggml_get_no_alloc")

set_abort_callback = _quick("llama_set_abort_callback", None, c_void_p, c_void_p, c_void_p)
ggml_init = _quick("ggml_init", c_void_p, GgmlInitParams)
ggml_free = _quick("ggml_free", None, c_void_p)
ggml_set_no_alloc = _quick("ggml_set_no_alloc", None, c_void_p, c_bool)
threadpool_params_init = _quick("ggml_threadpool_params_init", None, POINTER(ThreadpoolParams), c_int)
attach_threadpool = _quick("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)

get_logits = _quick("llama_get_logits_ith", c_void_p, c_void_p, c_int32)
get_pooled = _quick("llama_get_embeddings_seq", c_void_p, c_void_p, c_int32)
seq_copy = _quick("llama_memory_seq_cp", None, c_void_p, c_int32, c_int32, c_int32, c_int32)
seq_remove = _quick("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
seq_first_position = _quick("llama_memory_seq_pos_min", c_int32, c_void_p, c_int32)
seq_last_position = _quick("llama_memory_seq_pos_max", c_int32, c_void_p, c_int32)

token_to_piece = _quick(
    "llama_token_to_piece", c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool
)
token_attributes = _quick("llama_vocab_get_attr", c_int, c_void_p, c_int32)
token_ends_generation = _quick("llama_vocab_is_eog", c_bool, c_void_p, c_int32)

sampler_sample = _quick("llama_sampler_sample", c_int32, c_void_p, c_void_p, c_int32)
sampler_apply = _quick("llama_sampler_apply", None, c_void_p, POINTER(Candidates))
sampler_accept = _quick("llama_sampler_accept", None, c_void_p, c_int32)
sampler_free = _quick("llama_sampler_free", None, c_void_p)
chain_init = _quick("llama_sampler_chain_init", c_void_p, llama.llama_sampler_chain_params)
chain_add = _quick("llama_sampler_chain_add", None, c_void_p, c_void_p)


@cache
def sampler_constructor(name: str) -> Callable[..., int]:
    full_name = f"llama_sampler_init_{name}"
    return _quick(full_name, c_void_p, *getattr(llama._lib, full_name).argtypes)


def new_threadpool(threads: int) -> tuple[int, Callable[[], None]] | None:
    """A pool and the way to free it. A build that loads its backends as plug-ins has none to offer."""
    if not has("ggml_threadpool_new"):
        return None
    params = ThreadpoolParams()
    threadpool_params_init(params, threads)
    pool = bind("ggml_threadpool_new", c_void_p, POINTER(ThreadpoolParams))(params)
    return pool, lambda: bind("ggml_threadpool_free", None, c_void_p)(pool)
