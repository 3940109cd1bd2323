"""Sends llama.cpp's log to ours, and keeps its errors: they are the only place where it says why."""

import atexit
import ctypes
import logging
import re
import threading
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ..log import get_logger
from .library import address_of, llama

log = get_logger("callboard.llama")

_WARN, _ERROR, _CONTINUED = 3, 4, 5
# The library's "info" is hundreds of lines for each load.
_LEVELS = {_WARN: logging.WARNING, _ERROR: logging.ERROR}
_MAX_HELD_LINES = 8
_BUFFER = re.compile(r"(\S+) +(\w+) buffer size = +([\d.]+) MiB")
_STATE = re.compile(r"(?:llama_kv_cache|llama_memory_recurrent): size = +([\d.]+) MiB")
_GATHERS_CELLS = "Flash Attention over K/V rows enabled"


class Reservations(NamedTuple):
    """What a model, a context or a projector took when it was made. Only the log says."""

    host_compute: int
    device_compute: int
    """The bytes for computing a full batch: in host memory, and on the device that needs the most."""
    state: int
    """The bytes for all sequences, wherever they are."""
    has_repacked: bool
    attends_to_idle_cells: bool


class _ThreadLog(threading.local):
    def __init__(self) -> None:
        self.level = logging.DEBUG
        self.line = b""
        self.held: list[tuple[int, str]] | None = None
        self.notes: list[str] = []
        """The lines that `reservations` reads."""


_thread = _ThreadLog()


def capture_log() -> None:
    """Keeps this thread's warnings and errors back until the call's outcome shows whether they matter."""
    _thread.held, _thread.notes = [], []


def reservations() -> Reservations:
    """What this thread has reserved since `capture_log`."""
    text = "\n".join(_thread.notes)
    buffers = [(kind, use, int(float(size) * 2**20)) for kind, use, size in _BUFFER.findall(text)]
    compute = [(kind.endswith(("CPU", "_Host")), size) for kind, use, size in buffers if use == "compute"]
    return Reservations(
        host_compute=sum(size for on_host, size in compute if on_host),
        device_compute=max((size for on_host, size in compute if not on_host), default=0),
        state=int(sum(map(float, _STATE.findall(text))) * 2**20),
        has_repacked=any(kind == "CPU_REPACK" for kind, _, _ in buffers),
        attends_to_idle_cells="llama_kv_cache" in text and _GATHERS_CELLS not in text,
    )


def flush_log(expected: bool = False) -> str:
    """Logs what was held, as mere detail if it was `expected`, and returns the errors."""
    held, _thread.held = _thread.held, None
    if not held:
        return ""
    for level, line in held:
        log.log(logging.DEBUG if expected else level, line)
    return "; ".join(line for level, line in held if level == logging.ERROR)


def _receive(level: int, text: bytes, _: object) -> None:
    # An exception here would be printed by ctypes.
    with suppress(Exception):
        if level != _CONTINUED:
            _thread.level = _LEVELS.get(level, logging.DEBUG)
        _thread.line += text
        if not text.endswith(b"\n"):
            return
        line, _thread.line = _thread.line.decode(errors="replace").strip(), b""
        held = _thread.held
        if held is not None and ("size = " in line or _GATHERS_CELLS in line):
            _thread.notes.append(line)
        if held is not None and _thread.level > logging.DEBUG:
            held.append((_thread.level, line))
            if len(held) > _MAX_HELD_LINES:
                # The oldest of the mildest, since an error decides what becomes of a step.
                held.remove(min(held, key=lambda each: each[0]))
        elif line:
            log.log(_thread.level, line)


LOG_CALLBACK = llama.llama_log_callback(_receive)


@cache
def start_library() -> None:
    llama.llama_log_set(LOG_CALLBACK, None)
    # Destructors log after the interpreter is gone. No callback would mean stderr, so give it a harmless one.
    atexit.register(
        llama.llama_log_set, ctypes.cast(address_of("llama_time_us"), llama.llama_log_callback), None
    )
    llama.llama_backend_init()
