"""Calls one of our functions in a child process, for work in llama.cpp that may end a process or cannot be stopped.

The child reads the call from its standard input, as JSON, and ends if the host does. Its standard output and error
share a pipe, in which one marked line holds the answer. A child that ends without that line has died.
"""

import json
import math
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NoReturn

import psutil

from callboard.protocols.errors import CallboardError, ModelError

_ANSWER = "callboard answers: "
_POLL_SECONDS = 0.1
_LINES_TO_KEEP = 3
_ILLEGAL_INSTRUCTION_ON_WINDOWS = 0xC000001D
# The child has the host's import path. It skips `callboard/__init__.py`, whose server and clients it does not need.
_PROGRAM = f"""
import importlib.util, sys
sys.path[:] = sys.argv[1:]
sys.modules["callboard"] = importlib.util.module_from_spec(importlib.util.find_spec("callboard"))
importlib.import_module({__name__!r}).answer_call()
"""


class NoInterpreterError(ModelError):
    """This application has no Python to start."""


class ChildDiedError(ModelError):
    """The child ended without an answer. The message says how, and quotes the child's last lines."""

    def __init__(self, status: int, last_lines: list[str]) -> None:
        status = -signal.SIGILL if status == _ILLEGAL_INSTRUCTION_ON_WINDOWS else status
        killer = next((each for each in signal.Signals if each == -status), None)
        how = f"died of {killer.name}" if killer else f"ended with status {status}"
        # An assertion's message begins with the folder that llama.cpp was built in.
        words = "; ".join(line.rpartition("llama.cpp/")[2] for line in last_lines)
        super().__init__(f"llama.cpp {how}{words and f' ({words})'}")
        self.signal = killer.name if killer else None


def call_in_child(
    function: str, argument: object, on_output: Callable[[str], object], seconds: float = math.inf
) -> Any:
    """Calls `function`, which is "module:name" in this folder. Its argument and result are JSON values.

    `on_output` gets each line that the child prints, and an empty line after each silent tenth of a second. A truthy
    result keeps that line out of the last lines, which `ChildDiedError` quotes. Whatever `on_output` raises stops the
    child. Whatever `function` raises comes out as a `ModelError`.
    """
    deadline, lines = time.monotonic() + seconds, SimpleQueue[str | None]()
    last_lines: deque[str] = deque(maxlen=_LINES_TO_KEEP)
    child = _start(lines)
    assert child.stdin
    try:
        with suppress(OSError), child.stdin:  # If the child has died already, its output says why.
            child.stdin.write(json.dumps([function, argument, os.getpid()]).encode() + b"\n")
        while (line := _next_line(lines)) is not None:
            if line.startswith(_ANSWER):
                result, error = json.loads(line.removeprefix(_ANSWER))
                if error:
                    raise ModelError(error)
                return result
            if not on_output(line) and line:
                last_lines.append(line)
            if time.monotonic() > deadline:
                raise ModelError(f"llama.cpp had not finished after {seconds:.0f} s")
        raise ChildDiedError(child.wait(), list(last_lines))
    finally:
        child.kill()
        child.wait()


def answer_call() -> NoReturn:
    """The child's main function: reads the call, makes it, prints the answer and exits."""
    with open(0, "rb", closefd=False) as call:
        function, argument, host = json.loads(call.readline())
    _become_expendable()
    try:
        threading.Thread(target=_end_with_the_host, args=(host,), daemon=True).start()
        answer = [pkgutil.resolve_name(f"{__package__}.{function}")(argument), None]
    except Exception as error:
        answer = [None, str(error) if isinstance(error, CallboardError) else repr(error)]
    tell(f"\n{_ANSWER}{json.dumps(answer)}")
    os._exit(0)


def tell(line: str) -> None:
    """Prints a line in the child. A frozen application without a console has no `sys.stdout`."""
    with open(1, "wb", closefd=False) as output:
        output.write(line.encode(errors="replace") + b"\n")


def _start(lines: "SimpleQueue[str | None]") -> "subprocess.Popen[bytes]":
    try:
        child = subprocess.Popen(
            _command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # ggml would start a debugger before it aborts. NumPy would start a thread for each core.
            env={**os.environ, "GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the host, and would look like a crash here.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (FileNotFoundError, PermissionError) as error:
        raise NoInterpreterError(f"no Python interpreter can be started: {error}") from None
    except OSError as error:
        raise ModelError(f"no process can be started for llama.cpp: {error}") from None
    try:
        threading.Thread(
            target=_read, args=(child.stdout, lines), name="callboard-child", daemon=True
        ).start()
    except RuntimeError:
        with child:
            child.kill()
        raise
    return child


def _command() -> list[str]:
    if getattr(sys, "frozen", False):
        # A frozen application is its own interpreter, if it has our hook in `callboard/pyinstaller/rthooks`.
        if not hasattr(sys, "_callboard_has_hook"):
            raise NoInterpreterError("a frozen application has no Python interpreter to start")
        return [sys.executable, "--callboard-child"]
    python = sys.executable or ""
    if not Path(python).name.lower().startswith("python"):
        # Python is embedded, as in uWSGI, and `sys.executable` is the program around it.
        python = os.path.join(sys.exec_prefix, "python.exe" if sys.platform == "win32" else "bin/python3")
    return [python, "-P", "-c", _PROGRAM, *map(str, sys.path)]


def _read(output: IO[bytes], lines: "SimpleQueue[str | None]") -> None:
    with output:
        for line in output:
            lines.put(line.decode(errors="replace").strip())
    lines.put(None)


def _next_line(lines: "SimpleQueue[str | None]") -> str | None:
    try:
        return lines.get(timeout=_POLL_SECONDS)
    except Empty:
        return ""


def _become_expendable() -> None:
    """On Linux the child leaves no core dump, and if memory runs out, the system kills the child and not the host."""
    if sys.platform == "linux":
        with suppress(OSError, psutil.Error):
            psutil.Process().rlimit(psutil.RLIMIT_CORE, (0, 0))
            Path("/proc/self/oom_score_adj").write_text("1000")


def _end_with_the_host(host: int) -> None:
    """Exits once the host has. This polls, because on Windows NumPy cannot be imported while a thread reads a pipe."""
    while psutil.pid_exists(host):
        time.sleep(_POLL_SECONDS)
    os._exit(1)
