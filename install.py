"""Installs llama-cpp-python into the running Python's environment, unless it is already there as asked for.

`CMAKE_ARGS` holds options for compiling it. `WHEEL` names a prebuilt wheel to take instead: one of the binding's
maker's, such as `cpu`, `cu124`, `metal` or `vulkan`, or the URL of an index. With neither, the last choice stands.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from importlib import metadata
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"Callboard needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

_BINDING = runpy.run_path(str(Path(__file__).parent / "engine/llama/binding.py"))
_RECORD = Path(sys.prefix, "callboard-binding.json")
_VARIABLES = ("CMAKE_ARGS", "WHEEL")
_MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl/"
_WHEEL_NAME = re.compile(r"cpu|metal|vulkan|cu\d+|rocm\d+|hip-radeon")
# Ninja counts its steps, and make gives a percentage.
_BUILD_STEP = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ")
_LINES_TO_SHOW = 30


def main() -> None:
    record = json.loads(_RECORD.read_text()) if _RECORD.exists() else {}
    asked = os.environ if any(name in os.environ for name in _VARIABLES) else record
    cmake_args, wheel = (asked.get(name, "").strip() for name in _VARIABLES)
    wanted = {
        "CMAKE_ARGS": cmake_args,
        "WHEEL": wheel,
        "build": "" if wheel else _BINDING["BUILD_FILE"].read_text(),
    }
    if record == wanted and _installed_version() == _BINDING["VERSION"]:
        return
    if wheel and cmake_args:
        sys.exit("WHEEL takes a prebuilt wheel, and CMAKE_ARGS is for compiling. Give only one of them.")
    if wheel:
        _download(wheel)
    else:
        _compile(cmake_args)
    with suppress(OSError):  # Outside a virtual environment, only the next run's shortcut is lost.
        _RECORD.write_text(json.dumps(wanted))


def _installed_version() -> str | None:
    try:
        return metadata.version(_BINDING["NAME"]).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _download(wheel: str) -> None:
    if "://" not in wheel and not _WHEEL_NAME.fullmatch(wheel.lower()):
        sys.exit(
            f"WHEEL={wheel} is not known. Give cpu, metal, vulkan, your CUDA version as in cu124 for 12.4, "
            "or the URL of an index."
        )
    index = wheel if "://" in wheel else _MAKERS_INDEX + wheel.lower()
    print(f"Taking a prebuilt llama.cpp from {index}", flush=True)
    command = [sys.executable, *_BINDING["PIP_REINSTALL"], "--only-binary=:all:", f"--index-url={index}"]
    if subprocess.call([*command, "--disable-pip-version-check"]):
        sys.exit(
            f"No wheel of {_BINDING['REQUIREMENT']} for this machine came from there. To compile it, use WHEEL="
        )


def _compile(cmake_args: str) -> None:
    print(
        f"Compiling llama.cpp{cmake_args and f' with {cmake_args}'}. That takes several minutes.", flush=True
    )
    last_lines: deque[str] = deque(maxlen=_LINES_TO_SHOW)
    errors: list[str] = []
    began, shown = time.monotonic(), -1
    with subprocess.Popen(
        [sys.executable, *_BINDING["build_arguments"](), "--verbose"],
        env={**os.environ, "CMAKE_ARGS": cmake_args},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as pip:
        for line in pip.stdout or ():
            if not (step := _BUILD_STEP.match(line)):
                last_lines.append(line)
                errors += [line] if re.search(r"\berror\b|not found|Killed", line, re.IGNORECASE) else []
            elif (percent := 100 * int(step[1]) // int(step[2] or 100)) > shown:
                _show_progress(shown := percent, time.monotonic() - began)
    if sys.stdout.isatty():
        print()
    if pip.returncode:
        causes = [line for line in errors[:_LINES_TO_SHOW] if line not in last_lines]
        sys.exit(
            f"{''.join([*causes, *last_lines])}\nllama.cpp did not compile. It needs a C++ compiler, and the toolkit "
            "of any GPU backend. WHEEL=cpu takes a prebuilt one instead."
        )


def _show_progress(percent: int, seconds: float) -> None:
    line = f"{percent:3}% after {int(seconds) // 60}:{int(seconds) % 60:02}"
    print(line, end="\r" if sys.stdout.isatty() else "\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
