"""What the layers' contracts in `pyproject.toml` cannot say."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import permutations

import grimp
import pytest

from tests.conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["setuptools"]["packages"]


@pytest.fixture(scope="module")
def graph():
    graph = grimp.build_graph("callboard", include_external_packages=True, cache_dir=None)
    # Only PyInstaller runs its hook.
    graph.remove_module("callboard.pyinstaller.hook-callboard")
    graph.remove_module("PyInstaller")
    return graph


def test_no_folder_imports_one_that_imports_it(graph):
    def imports(first, second):
        return graph.direct_import_exists(importer=first, imported=second, as_packages=True)

    for first, second in permutations(PACKAGES, 2):
        if not (first.startswith(f"{second}.") or second.startswith(f"{first}.")):
            assert not (imports(first, second) and imports(second, first)), (first, second)


def test_the_lower_layers_and_the_ground_import_nothing_above_them(graph):
    layers = tuple(f"callboard.{layer}" for layer in ("actors", "engine", "protocols"))
    ground = graph.find_children("callboard.engine") - set(PACKAGES)
    for module in (module for module in graph.modules if module.startswith(layers)):
        ours = {
            name for name in graph.find_modules_directly_imported_by(module) if name.startswith("callboard")
        }
        assert all(name.startswith(layers) for name in ours), module
        if module in ground:
            assert all(name in ground or name.startswith("callboard.protocols") for name in ours), module


def test_every_folder_is_in_the_wheel(graph):
    assert {module for module in graph.modules if graph.find_matching_modules(f"{module}.*")} <= set(PACKAGES)
    assert set(PACKAGES) <= graph.modules


def test_every_import_is_a_declared_dependency(graph):
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    declared, providers = set(map(normal, PROJECT["project"]["dependencies"])), packages_distributions()
    outside = {name.split(".")[0] for name in graph.modules} - {"callboard", *sys.stdlib_module_names}
    assert {name for name in outside if declared.isdisjoint(map(normal, providers[name]))} == set()


def test_no_two_files_import_each_other(graph):
    imports = {
        (module, other)
        for module in graph.modules
        for other in graph.find_modules_directly_imported_by(module)
    }
    assert {
        (first, second) for first, second in imports if first < second and (second, first) in imports
    } == set()


def test_nothing_imports_a_test_file():
    tests = grimp.build_graph("tests", cache_dir=None)
    files = (module for module in tests.modules if module.rpartition(".")[2].startswith("test_"))
    assert {file: users for file in files if (users := tests.find_modules_that_directly_import(file))} == {}
