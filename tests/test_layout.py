"""Imports run one way, and the scheduler stays free of I/O, the library and the clock."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = ("protocols", "engine", "actors", "callboard")


def imports():
    """Each source file, with each absolute import in it."""
    for layer in LAYERS:
        for path in (ROOT / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield path.relative_to(ROOT), node.module


def test_imports_run_one_way():
    for path, name in imports():
        first, second, *_ = [*name.split("."), None]
        assert first not in LAYERS[:3], f"{path} imports a bare {name}"
        if first == "callboard" and path.parts[0] != "callboard":
            assert second in LAYERS[: LAYERS.index(path.parts[0])], f"{path} imports {name}"


def test_one_folder_imports_the_binding_and_the_scheduler_is_pure():
    for path, name in imports():
        first = name.split(".")[0]
        if first == "llama_cpp":
            assert path.parent == Path("engine/llama")
        if path.parent == Path("engine/scheduling"):
            assert first not in ("anyio", "asyncio", "trio", "time", "random"), path


def test_every_import_is_a_declared_dependency():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    declared = set(
        map(normal, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    )
    providers = packages_distributions()
    outside = {name.split(".")[0] for _, name in imports()} - {"callboard", *sys.stdlib_module_names}
    assert {name for name in outside if declared.isdisjoint(map(normal, providers[name]))} == set()
