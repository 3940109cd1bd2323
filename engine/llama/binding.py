"""The installed llama-cpp-python, as far as it can be known without loading its library, and how to build it.

`install.py` reads this file before anything is installed, so it imports only the standard library.
"""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

NAME = "llama-cpp-python"
VERSION = "0.3.38"
REQUIREMENT = f"{NAME}=={VERSION}"
BUILD_FILE = Path(__file__).absolute().with_name("build.cmake")

# pip keeps the wheels that it has built, and would reuse one whatever the options of this build are.
PIP_REINSTALL = ("-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir", REQUIREMENT)
_GPU_BACKENDS = ("cuda", "hip", "vulkan", "sycl", "opencl")


def files() -> list[Path]:
    """The binding's own module and the shared libraries that it would load. Empty if it is not installed."""
    spec = find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        return []
    module = Path(spec.origin)
    libraries = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or module.with_name("lib"))
    return [path for path in (module, *sorted(libraries.glob("*"))) if path.is_file()]


def build_arguments(*options: str) -> list[str]:
    """Python's arguments for compiling the binding, with CMake options such as `GGML_CUDA=ON`.

    The options are pip's settings and not `CMAKE_ARGS`, so a path may hold spaces, and the user's own still apply.
    """
    defined = (f"CMAKE_PROJECT_llama.cpp_INCLUDE={BUILD_FILE.as_posix()}", *options)
    settings = [f"--config-settings=cmake.define.{each}" for each in defined]
    return [*PIP_REINSTALL, f"--no-binary={NAME}", *settings]


def rebuild_command(*options: str) -> str:
    """The shell command that compiles the binding for this machine, with the GPU backends that it has now."""
    names = " ".join(path.name for path in files())
    backends = [f"GGML_{backend.upper()}=ON" for backend in _GPU_BACKENDS if f"ggml-{backend}." in names]
    python = sys.executable if Path(sys.executable or "").name.lower().startswith("python") else "python"
    command = [python, *build_arguments(*backends, *options)]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
