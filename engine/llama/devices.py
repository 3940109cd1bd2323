"""The devices that the library can compute on."""

from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from .library import bind
from .log import start_library

_CPU, _DEDICATED_GPU, _INTEGRATED_GPU = 0, 1, 2

_count = bind("ggml_backend_dev_count", c_size_t)
_get = bind("ggml_backend_dev_get", c_void_p, c_size_t)
_kind = bind("ggml_backend_dev_type", c_int, c_void_p)
_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = bind("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_backend_count = bind("ggml_backend_reg_count", c_size_t)
_backend = bind("ggml_backend_reg_get", c_void_p, c_size_t)
_backend_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)


class Device(NamedTuple):
    name: str
    free: int
    total: int
    """Bytes, or 0 if the device does not say."""


def backends() -> list[str]:
    start_library()
    return [_backend_name(_backend(index)).decode() for index in range(_backend_count())]


def cpus() -> list[Device]:
    return _devices(_CPU)


def gpus() -> list[Device]:
    """The GPUs that a model is loaded onto. llama.cpp uses an integrated GPU only where there is no other."""
    return _devices(_DEDICATED_GPU) or _devices(_INTEGRATED_GPU)


def free_gpu_memory() -> int | None:
    """The bytes that are free on `gpus`, or None if they do not say."""
    sizes = [gpu.free for gpu in gpus() if gpu.total]
    return sum(sizes) if sizes else None


def _devices(kind: int) -> list[Device]:
    start_library()
    return [_describe(device) for device in map(_get, range(_count())) if _kind(device) == kind]


def _describe(device: int) -> Device:
    free, total = c_size_t(), c_size_t()
    _memory(device, free, total)
    parts = [text.decode(errors="replace").strip() for text in (_name(device), _description(device))]
    return Device(": ".join(dict.fromkeys(filter(None, parts))), free.value, total.value)
