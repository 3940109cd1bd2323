"""llama.cpp is tried in a child process, so that what would end the host is an error or a slower way."""

import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from callboard import InvalidRequestError, ModelError
from callboard.engine.llama import binding, child, trial
from tests.support.damage import copied, prepare_children, repeat_a_token, set_value
from tests.support.probes import exact_engine, until
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.anyio
# The trial runs on the decode thread, whatever the loop is.
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def answer(path, **settings):
    async with exact_engine(path, **settings) as engine:
        return (await engine.complete("abc", max_tokens=4, temperature=0)).text


async def test_a_library_that_dies_in_its_extra_kernels_runs_without_them(
    tiny, tmp_path, monkeypatch, caplog
):
    expected = await answer(tiny(), repack=False)
    children = prepare_children(tmp_path, monkeypatch, when="extra_kernels and tokens >= 512")
    from callboard.engine.llama.library import llama

    load, used = llama.llama_model_load_from_file, []
    monkeypatch.setattr(
        llama, "llama_model_load_from_file", lambda *a: (used.append(a[1].use_extra_bufts), load(*a))[1]
    )
    for _ in range(2):
        caplog.clear()
        assert await answer(tiny()) == expected
        assert "SIGILL" in caplog.text and "batch of 512" in caplog.text
        assert binding.rebuild_command() in caplog.text
    assert (used, children()) == ([False, False], 2)


@on_one_loop
async def test_a_library_that_always_dies_is_an_error_and_is_tried_again(tiny, tmp_path, monkeypatch):
    children = prepare_children(tmp_path, monkeypatch, when="True")
    with pytest.raises(ModelError, match=r"SIGILL.*does not suit this processor.*pip install"):
        await answer(tiny())
    prepare_children(tmp_path, monkeypatch)
    assert await answer(tiny()) and children() == 3


@on_one_loop
async def test_a_verdict_holds_for_one_library_processor_file_and_settings(tiny, tmp_path, monkeypatch):
    children, path = prepare_children(tmp_path, monkeypatch), copied(tiny(), tmp_path)

    async def trials(**settings):
        before = children()
        await answer(path, **settings)
        return children() - before

    assert [await trials(), await trials(), await trials(step_budget=1)] == [1, 0, 0]
    assert await trials(cache_type="f16") == 1
    copied(tiny(seed=1), tmp_path)
    assert await trials() == 1
    other, fewer = trial.verdicts.processor()._replace(name="another"), binding.files()[1:]
    monkeypatch.setattr(trial.verdicts, "processor", lambda: other)
    assert await trials() == 1
    monkeypatch.setattr(binding, "files", lambda: fewer)
    assert await trials() == 1
    for verdict in trial.verdicts.verdict_folder().iterdir():
        verdict.write_bytes(b'{"cra')
    assert [await trials(), await trials()] == [1, 0]


@on_one_loop
async def test_a_cache_that_cannot_be_written_costs_one_trial_a_process(tiny, tmp_path, monkeypatch):
    children = prepare_children(tmp_path, monkeypatch)
    (tmp_path / "cache").write_text("a file")
    assert await answer(tiny()) == await answer(tiny()) and children() == 1


@on_one_loop
async def test_a_child_that_was_killed_from_outside_is_not_remembered(tiny, tmp_path, monkeypatch, caplog):
    prepare_children(tmp_path, monkeypatch, "extra_kernels", "os.kill(os.getpid(), signal.SIGKILL)")
    assert await answer(tiny()) and "SIGKILL" in caplog.text
    caplog.clear()
    prepare_children(tmp_path, monkeypatch)
    assert await answer(tiny()) and not caplog.text


@on_one_loop
async def test_a_host_that_ignores_its_children_still_learns_of_a_death(tiny, tmp_path, monkeypatch):
    prepare_children(tmp_path, monkeypatch, when="True")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(ModelError, match="in a trial"):
            await answer(tiny(), repack=False)
    finally:
        signal.signal(signal.SIGCHLD, before)


async def test_a_child_that_hangs_is_ended_by_a_cancel_or_in_time(tiny, tmp_path, monkeypatch):
    children = prepare_children(tmp_path, monkeypatch, "True", "signal.pause()")
    before = psutil.Process().children()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(answer, tiny())
        await until(children)
        tasks.cancel_scope.cancel()
    await until(lambda: psutil.Process().children() == before)
    monkeypatch.setattr(trial, "_SECONDS", -1)
    with pytest.raises(ModelError, match="had not finished"):
        await answer(tiny())
    assert psutil.Process().children() == before


@on_one_loop
@pytest.mark.parametrize(
    "flaw", ["a token twice", "no layers", "600 layers", "pooling type 9", "no context", "as a draft"]
)
async def test_a_file_that_contradicts_itself_is_an_error(tiny, tmp_path, flaw):
    path = write_tiny_model(tmp_path / "model.gguf", "llama", pooling="mean" if "pooling" in flaw else None)
    if "layers" in flaw:
        set_value(path, "llama.block_count", 600 if "600" in flaw else 0)
    elif "context" in flaw:
        set_value(path, "llama.context_length", 0)
    elif "pooling" in flaw:
        set_value(path, "llama.pooling_type", 9)
    else:
        repeat_a_token(path)
    with pytest.raises(ModelError, match=r"model\.gguf"):
        await (answer(tiny(), draft_model=path) if "draft" in flaw else answer(path))


@on_one_loop
async def test_a_misspelt_byte_token_costs_only_the_texts_that_need_it(tiny, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(tiny(spm=True).read_bytes().replace(b"<0xE6>", b"<0xe6>"))
    async with exact_engine(path) as engine:
        with pytest.raises(InvalidRequestError, match="cannot spell"):
            await engine.tokenize("日本")
        assert await engine.detokenize(await engine.tokenize("a b\n")) == "a b\n"


@on_one_loop
async def test_an_embedded_python_finds_its_interpreter_and_a_frozen_one_says_that_it_has_none(
    tiny, tmp_path, monkeypatch, caplog
):
    children = prepare_children(tmp_path, monkeypatch)
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert await answer(tiny()) and children() == 1
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", child.__file__)
    assert await answer(tiny()) and children() == 1 and "without a trial" in caplog.text


def start_in_a_new_process(path, settings="", **variables):
    program = f"""if True:
        import sys
        from callboard import ModelError, SyncEngine
        try:
            with SyncEngine(sys.argv[1], threads=1, {settings}) as engine:
                print(engine.model.devices)
        except ModelError as error:
            print(error, "llama_cpp" in sys.modules)
    """
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-c", program, path]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=120)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("__version__ = '0.3.16'", "0.3.16 is installed, and Callboard works only with 0.3.38"),
        ("raise RuntimeError('no libcuda.so')", "cannot be loaded: no libcuda.so"),
        ("import os; os.kill(os.getpid(), 4)", "died of SIGILL"),
    ],
)
def test_a_binding_that_cannot_work_never_enters_the_host(tiny, tmp_path, module, message):
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp/__init__.py").write_text(module)
    output = start_in_a_new_process(tiny(), PYTHONPATH=tmp_path).stdout
    assert message in output and "pip install" in output and output.endswith("False\n")


def test_a_gpu_that_is_not_there_is_a_warning_even_where_no_log_is_read(tiny):
    from callboard.engine.llama import devices

    if devices.gpus():
        pytest.skip("there is a GPU")
    result = start_in_a_new_process(tiny(), "gpu_layers=99")
    assert result.stdout.startswith("['CPU") and "RuntimeWarning: gpu_layers is 99" in result.stderr
