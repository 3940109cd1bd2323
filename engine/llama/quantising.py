"""llama.cpp's quantiser. It can run for minutes and has no way to be stopped, so it gets a process of its own."""

import re
import subprocess
import sys
from collections import deque
from pathlib import Path

from callboard.protocols.errors import ModelError

from ..machine import available_cores
from ..progress import Progress

# The library would read up to 8 GiB of a tensor at once.
_BUFFER_BYTES = 2**28
_PROGRAM = f"""
import os, sys
source, target, file_type, threads, *sys.path = sys.argv[1:]
import llama_cpp as llama
llama.llama_log_set(llama.llama_log_callback(), None)
llama.llama_backend_init()
params = llama.llama_model_quantize_default_params()
params.ftype, params.nthread, params.max_buf_size = int(file_type), int(threads), {_BUFFER_BYTES}
sys.exit(llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), params))
"""
_TENSOR = re.compile(rb"\[ *(\d+)/ *(\d+)\]")


def quantise(source: Path, target: Path, file_type: int, progress: Progress) -> None:
    """Whatever `progress` raises stops the work. It is called after each tensor."""
    if getattr(sys, "frozen", False):
        raise ModelError(
            f"Making {target.name} needs a Python interpreter, which a frozen application lacks."
        )
    stage, size = f"Quantising {target.stem}", source.stat().st_size
    progress(stage, 0, size)
    arguments = [source, target, int(file_type), available_cores(), *sys.path]
    last_lines: deque[bytes] = deque(maxlen=2)
    with subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            for line in process.stdout or ():
                last_lines.append(line)
                if match := _TENSOR.match(line):
                    progress(stage, size * int(match[1]) // int(match[2]), size)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        reason = b"".join(last_lines).decode(errors="replace").strip()
        raise ModelError(f"Could not make {target.name} (exit status {process.returncode}): {reason}")
