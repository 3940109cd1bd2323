"""`make` installs the binding that was asked for. A stand-in for the binding comes from an index on loopback."""

import functools
import http.server
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import threading
import tomllib
import venv
import zipfile

import pytest

from callboard.engine.llama import binding
from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("make"), reason="needs make")]

STEM = f"llama_cpp_python-{binding.VERSION}"
WHEEL = f"{STEM}-py3-none-any.whl"
METADATA = {
    f"{STEM}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {binding.NAME}\nVersion: {binding.VERSION}\n",
    f"{STEM}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    f"{STEM}.dist-info/RECORD": "",
}
# It prints what the real build prints, and its wheel records how it was built.
BACKEND = f"""
import os, sys, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    options = os.environ["CMAKE_ARGS"]
    print("[1/4] c++ -c one.cpp", "[2/4] c++ -c two.cpp", sep="\\n", flush=True)
    if "BROKEN" in options:
        sys.exit("two.cpp:1: error: no such toolkit")
    assert os.path.isfile(config_settings["cmake.define.CMAKE_PROJECT_llama.cpp_INCLUDE"])
    with zipfile.ZipFile(os.path.join(folder, {WHEEL!r}), "w") as wheel:
        for name, text in {{**{METADATA!r}, "llama_cpp.py": f"print('compiled', {{options!r}})"}}.items():
            wheel.writestr(name, text)
    return {WHEEL!r}
"""
SOURCE = {
    "backend.py": BACKEND,
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("index")
    for name in ("source", "prebuilt"):
        (root / name / binding.NAME).mkdir(parents=True)
    with zipfile.ZipFile(root / "prebuilt" / binding.NAME / WHEEL, "w") as wheel:
        for name, text in {**METADATA, "llama_cpp.py": "print('prebuilt')"}.items():
            wheel.writestr(name, text)
    with tarfile.open(root / "source" / binding.NAME / f"{STEM}.tar.gz", "w:gz") as source:
        for name, text in SOURCE.items():
            entry = tarfile.TarInfo(f"{STEM}/{name}")
            entry.size = len(text)
            source.addfile(entry, io.BytesIO(text.encode()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a folder with spaces"
    (folder / "engine/llama").mkdir(parents=True)
    for name in (
        "Makefile",
        "install.py",
        "pyproject.toml",
        "engine/llama/binding.py",
        "engine/llama/build.cmake",
    ):
        shutil.copy(ROOT / name, folder / name)
    return folder


def make(clone, index, *arguments):
    inherited = ("PIP_", "MAKE", "MFLAGS", "CMAKE_ARGS", "WHEEL")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    environment |= {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{index}/source",
        "PIP_CACHE_DIR": str(clone / "pip"),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "no_proxy": "127.0.0.1",
    }
    command = ["make", f"PYTHON={shlex.quote(sys.executable)}", *arguments]
    result = subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout + result.stderr


def test_the_binding_is_installed_again_whenever_something_else_is_asked_for(clone, index):
    def installed(*variables):
        code, output = make(clone, index, "binding", *variables)
        command = [clone / ".venv/bin/python", "-B", "-c", "import llama_cpp"]
        return code, output, subprocess.check_output(command, text=True).strip()

    code, output, built = installed()
    assert (code, built) == (0, "compiled") and " 50% after" in output and "c++" not in output
    assert installed("CMAKE_ARGS=-DGGML_CUDA=on")[2] == "compiled -DGGML_CUDA=on"
    assert installed() == installed("CMAKE_ARGS=-DGGML_CUDA=on") == (0, "", "compiled -DGGML_CUDA=on")
    code, output, built = installed("CMAKE_ARGS=-DBROKEN")
    assert code and "no such toolkit" in output and built == "compiled -DGGML_CUDA=on"
    assert installed(f"WHEEL={index}/prebuilt")[2] == "prebuilt"
    assert installed() == (0, "", "prebuilt")
    for wheel, message in ((f"{index}/source", "No wheel of"), ("cuda", "cu124")):
        code, output, built = installed(f"WHEEL={wheel}")
        assert code and message in output and built == "prebuilt"
    assert installed("WHEEL=")[2] == "compiled"


def test_a_type_checker_finds_the_package_from_outside_the_checkout_and_nothing_else(clone, index):
    venv.create(clone / ".venv")
    assert make(clone, index, "--old-file=.venv/pyvenv.cfg", ".venv/checkout/callboard") == (0, "")
    (clone / "callboard").mkdir()
    for name in ("callboard/__init__.py", "callboard/py.typed", "engine/__init__.py"):
        (clone / name).touch()
    (clone / "callboard/engine").symlink_to("../engine")
    options = [
        "--python-executable",
        clone / ".venv/bin/python",
        "-c",
        "import callboard.engine\nimport engine",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options],
        cwd=clone.parent,
        env={},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert re.findall(r'module named "(.+)"', result.stdout) == ["engine"], result.stdout + result.stderr


def test_an_old_python_gets_a_message_before_anything_is_made(clone, index):
    (old := clone.parent / "python").write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.9.2\n')
    old.chmod(0o755)
    code, output = make(clone, index, "serve", f"PYTHON={shlex.quote(str(old))}")
    assert code and "needs Python 3.11 or later" in output and "Python 3.9.2" in output
    assert not (clone / ".venv").exists()


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("g++")), reason="needs CMake and GCC")
def test_the_amx_kernels_and_only_they_are_compiled_without_dead_store_elimination(clone):
    files = {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.21)\nproject(outer NONE)\nadd_subdirectory(llama)",
        "llama/CMakeLists.txt": 'project("llama.cpp" CXX)\nadd_subdirectory(ggml/src)',
        "llama/ggml/src/CMakeLists.txt": "add_library(cpu ggml-cpu/amx/mmq.cpp other.cpp)",
        "llama/ggml/src/ggml-cpu/amx/mmq.cpp": "",
        "llama/ggml/src/other.cpp": "",
    }
    for name, text in files.items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(text)
    options = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={binding.BUILD_FILE}", "-DCMAKE_CXX_COMPILER=g++"]
    command = ["cmake", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options]
    subprocess.run(command, cwd=clone, capture_output=True, check=True)
    lines = (clone / "build/compile_commands.json").read_text().splitlines()
    assert ["mmq.cpp" in line for line in lines if "-fno-tree-dse -fno-dse" in line] == [True]


def test_the_version_that_is_checked_is_the_one_that_is_required():
    assert (
        binding.REQUIREMENT in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
