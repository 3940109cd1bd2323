"""llama.cpp's quantiser. It can run for minutes and has no way to be stopped, so it gets a process of its own."""

import os
import re
from pathlib import Path

from callboard.protocols.errors import ModelError

from ..machine import available_cores
from ..progress import Progress
from .child import call_in_child

# The library would read up to 8 GiB of a tensor at once.
_BUFFER_BYTES = 2**28
_TENSOR = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def quantise(source: Path, target: Path, file_type: int, progress: Progress) -> None:
    """Whatever `progress` raises stops the work."""
    stage, size, done = f"Quantising {target.stem}", source.stat().st_size, 0

    def follow(line: str) -> None:
        nonlocal done
        if match := _TENSOR.match(line):
            done = size * int(match[1]) // int(match[2])
        progress(stage, done, size)

    follow("")
    try:
        call_in_child("quantising:run_quantiser", [str(source), str(target), int(file_type)], follow)
    except ModelError as error:
        raise ModelError(f"Could not make {target.name}: {error}") from None


def run_quantiser(arguments: tuple[str, str, int]) -> None:
    """The child's part. A failure ends the child, because only the library's last lines say why it failed."""
    from .library import llama

    source, target, file_type = arguments
    llama.llama_log_set(llama.llama_log_callback(), None)
    llama.llama_backend_init()
    params = llama.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.max_buf_size = file_type, available_cores(), _BUFFER_BYTES
    if status := llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        os._exit(status)
