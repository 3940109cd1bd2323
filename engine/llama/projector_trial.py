"""llama.cpp ends the process over many flaws in a projector, so another process loads it first."""

import subprocess
import sys
from pathlib import Path

from callboard.protocols.errors import ModelError

_BEGUN = b"trial begun"
# Loading builds the encoder's graph too, which checks the tensors' shapes.
_PROGRAM = f"""
import os, sys
path, *sys.path = sys.argv[1:]
os.environ["GGML_NO_BACKTRACE"] = "1"
from llama_cpp import mtmd_cpp as mtmd
params = mtmd.mtmd_context_params_default()
params.use_gpu = False
os.write(1, {_BEGUN!r})
mtmd.mtmd_init_from_file(os.fsencode(path), None, params)
os._exit(0)
"""


def try_projector(path: Path) -> None:
    """Where no interpreter can be started, as in a frozen application, nothing is checked."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return
    trial = subprocess.run(
        [sys.executable, "-c", _PROGRAM, str(path), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if trial.returncode and _BEGUN in trial.stdout:
        lines = trial.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1].rpartition("llama.cpp/")[2] if lines else f"exit status {trial.returncode}"
        raise ModelError(f"cannot load the projector {path}: it is damaged or not supported ({reason})")
