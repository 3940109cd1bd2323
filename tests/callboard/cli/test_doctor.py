"""`callboard doctor` says what is installed, and what to do about each problem."""

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from callboard.cli import doctor as module
from callboard.cli import main
from callboard.engine.llama import binding
from callboard.engine.llama.inspection import Library
from callboard.engine.machine import Processor
from tests.support.damage import copied, prepare_children, zero


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr(module, "configure_logging", lambda level: None)

    def run(*arguments):
        result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.stdout

    return run


def test_a_healthy_machine_and_model(doctor, tiny, tmp_path, monkeypatch):
    children = prepare_children(tmp_path, monkeypatch)
    for arguments in ([tiny()], ["-m", tiny()]):
        code, output = doctor(*arguments, "--cache-dir", tmp_path)
        assert code == 0 and output.endswith("Found no problem.\n"), output
        for fact in (binding.VERSION, "CPU", "Instruction sets", "Cores", "Memory", "Prompt cache", "passed"):
            assert fact in output
    assert children() == 4


def test_each_problem_comes_with_what_to_do(doctor, tiny, tmp_path, monkeypatch):
    prepare_children(tmp_path, monkeypatch, when="extra_kernels and tokens > 1")
    (tmp_path / "cache").write_text("a file")
    code, output = doctor(tiny())
    assert code == 1 and "Found 2 problems" in output
    assert "SIGILL" in output and binding.rebuild_command() in output and "CALLBOARD_CACHE" in output
    zero(path := copied(tiny(), tmp_path), 0.5, 1)
    assert "Get the file again" in doctor(path)[1]


def test_a_library_that_dies_at_once(doctor, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text("import os; os.kill(os.getpid(), 4)")
    monkeypatch.syspath_prepend(tmp_path)
    code, output = doctor()
    assert code == 1 and "SIGILL" in output and "pip install" in output and "Cores" in output


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"features": ["AVX2", "AVX512"]}, 1, "uses AVX512, which this processor lacks"),
        ({"features": []}, 0, "quicker with this processor's AVX2"),
        ({"backends": ["CUDA", "CPU"]}, 0, "backend for CUDA, but finds no device"),
        ({"gpus": [("CUDA0: A card", 2**30, 2**33)]}, 0, "CUDA0: A card, with 1.0 GiB free of 8.0 GiB"),
        ({}, 0, "GGML_CUDA=ON"),
    ],
)
def test_a_library_that_does_not_suit_the_machine(doctor, monkeypatch, change, code, message):
    library = replace(Library(binding.VERSION, ["CPU"], ["AVX2"], []), **change)
    monkeypatch.setattr(module, "inspect_library", lambda: library)
    monkeypatch.setattr(module.machine, "processor", lambda: Processor("A processor", frozenset({"avx2"})))
    monkeypatch.setattr(module, "_DRIVERS", [(__file__, "NVIDIA", "GGML_CUDA=ON")])
    result = doctor()
    assert result[0] == code and message in result[1]
