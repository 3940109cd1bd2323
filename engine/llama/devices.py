"""The devices that the library can compute on."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from . import binding
from .library import bind
from .log import capture_log, flush_log, start_library

_CPU, _DEDICATED_GPU, _INTEGRATED_GPU = 0, 1, 2
# Metal calls its devices dedicated, although on Apple's processors their memory is the host's.
_METAL = b"MTL"


class _Properties(ctypes.Structure):
    """`ggml_backend_dev_props`."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("kind", c_int),
        ("bus_id", c_char_p),
        ("capabilities", c_char * 64),
    )


_count = bind("ggml_backend_dev_count", c_size_t)
_get = bind("ggml_backend_dev_get", c_void_p, c_size_t)
_kind = bind("ggml_backend_dev_type", c_int, c_void_p)
_properties = bind("ggml_backend_dev_get_props", None, c_void_p, POINTER(_Properties))
_backend_of = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_backend_count = bind("ggml_backend_reg_count", c_size_t)
_backend = bind("ggml_backend_reg_get", c_void_p, c_size_t)
_backend_named = bind("ggml_backend_reg_by_name", c_void_p, c_char_p)
_backend_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)
_backend_function = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
_backend_device_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_backend_device = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)


class Device(NamedTuple):
    pointer: int
    name: str
    free: int
    total: int
    """Bytes, or 0 if the device does not say."""
    shares_host_memory: bool = False
    bus_id: bytes | None = None

    def now(self) -> "Device":
        """The device with the memory that is free at present."""
        return _describe(self.pointer)


def backends() -> list[str]:
    start_library()
    return [_backend_name(_backend(index)).decode() for index in range(_backend_count())]


def cpus() -> list[Device]:
    return _devices(_CPU)


def gpus() -> list[Device]:
    """This machine's GPUs. An integrated one counts only where there is no other, and each card counts once."""
    found: dict[object, Device] = {}
    for device in _devices(_DEDICATED_GPU) or _devices(_INTEGRATED_GPU):
        # A build with two backends sees a card through both.
        found.setdefault(device.bus_id or device.pointer, device)
    return list(found.values())


def of_workers(addresses: Sequence[str]) -> list[Device]:
    """The devices of these RPC workers. They are not registered with the library, so no other model uses them."""
    start_library()
    return [device for address in addresses for device in _of_worker(address)]


def _of_worker(address: str) -> list[Device]:
    if not (backend := _backend_named(b"RPC")):
        raise ModelError(
            f"this llama.cpp has no RPC backend. To build it again, run: {binding.rebuild_command()}"
        )
    connect = ctypes.CFUNCTYPE(c_void_p, c_char_p)(_backend_function(backend, b"ggml_backend_rpc_add_server"))
    capture_log()
    worker = connect(address.encode())
    count = _backend_device_count(worker) if worker else 0
    devices = [_describe(_backend_device(worker, index)) for index in range(count)]
    reason = flush_log(expected=True)
    if reason or not devices:
        raise ModelError(f"the worker at {address} cannot be reached: {reason or 'it has no device'}")
    return devices


def _devices(kind: int) -> list[Device]:
    start_library()
    return [_describe(device) for device in map(_get, range(_count())) if _kind(device) == kind]


def _describe(device: int) -> Device:
    _properties(device, found := _Properties())
    parts = [(text or b"").decode(errors="replace").strip() for text in (found.name, found.description)]
    name = ": ".join(dict.fromkeys(filter(None, parts)))
    is_shared = found.kind == _INTEGRATED_GPU or _backend_name(_backend_of(device)) == _METAL
    return Device(device, name, found.free, found.total, is_shared, found.bus_id)
