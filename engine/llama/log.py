"""Sends llama.cpp's log to ours, and keeps its errors: they are the only place where it says why."""

import atexit
import ctypes
import logging
import re
import threading
from contextlib import suppress
from functools import cache

from ..log import get_logger
from .library import address_of, llama

log = get_logger("callboard.llama")

_WARN, _ERROR, _CONTINUED = 3, 4, 5
# The library's "info" is hundreds of lines for each load.
_LEVELS = {_WARN: logging.WARNING, _ERROR: logging.ERROR}
_MAX_HELD_LINES = 8
_BUFFER = re.compile(r"(\w+) +(\w+) buffer size = +([\d.]+) MiB")


class _ThreadLog(threading.local):
    def __init__(self) -> None:
        self.level = logging.DEBUG
        self.line = b""
        self.held: list[tuple[int, str]] | None = None
        self.buffers: list[tuple[str, str, int]] = []
        """The kind of memory, the use and the bytes of each."""


_thread = _ThreadLog()


def capture_log() -> None:
    """Keeps this thread's warnings and errors back until the call's outcome shows whether they matter."""
    _thread.held, _thread.buffers = [], []


def compute_bytes() -> int:
    """The compute buffers in host memory that this thread has reserved since `capture_log`. Only the log says."""
    return sum(
        size for kind, use, size in _thread.buffers if use == "compute" and kind.endswith(("CPU", "_Host"))
    )


def has_repacked() -> bool:
    """Whether this thread has repacked weights since `capture_log`."""
    return any(kind == "CPU_REPACK" for kind, _, _ in _thread.buffers)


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
        if _thread.held is not None and "buffer size" in line and (buffer := _BUFFER.search(line)):
            _thread.buffers.append((buffer[1], buffer[2], int(float(buffer[3]) * 2**20)))
        if _thread.held is not None and _thread.level > logging.DEBUG:
            _thread.held.append((_thread.level, line))
            del _thread.held[:-_MAX_HELD_LINES]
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
