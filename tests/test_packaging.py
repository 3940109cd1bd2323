"""A built wheel and a git URL each install into a clean environment outside the checkout, and serve."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.conftest import CHAT_MODEL
from tests.support.serving import child_process, next_line

ROOT = Path(__file__).parent.parent
FOLDERS = ("callboard", "actors", "engine", "protocols")

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, callboard
assert callboard.__file__.startswith(sys.prefix), callboard.__file__
for module in pkgutil.walk_packages(callboard.__path__, "callboard."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a fresh repository, so that no earlier build can hide a missing file."""
    folder = tmp_path_factory.mktemp("source") / "callboard"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*.gguf")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "Copy")):
        run("git", *arguments, cwd=folder)
    return folder


def install(target, folder):
    """Dependencies come from this environment, which saves compiling llama.cpp again."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, cwd=folder)
    packages = next((folder / "env/lib").glob("python*/site-packages"))
    # A plain path brings in no `.pth` files from there, and so not the editable install.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python, packages


def files_of(folder):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder) for path in paths if path.suffix != ".pyc"}


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_chats_and_shows_its_page(source, tmp_path, route):
    if route == "wheel":
        # This builds the source package first, and the wheel from that.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    python, packages = install(next(tmp_path.glob("*.whl"), f"git+{source.as_uri()}"), tmp_path)
    assert files_of(packages / "callboard") == files_of(source / "callboard")
    assert not [name for name in (*FOLDERS[1:], "tests", "examples") if (packages / name).exists()]
    run(python, "-c", IMPORT_EVERYTHING, cwd=tmp_path)

    command = [python.with_name("callboard"), "serve", "-m", CHAT_MODEL, "-t", "1", "--port", "0"]
    with child_process(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        url = next_line(server).split()[-1]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            question = [{"role": "user", "content": "What is the capital of Italy?"}]
            reply = client.post("/v1/chat/completions", json={"messages": question, "temperature": 0})
            assert "Rome" in reply.json()["choices"][0]["message"]["content"]
            assert "<title>" in client.get("/").text
