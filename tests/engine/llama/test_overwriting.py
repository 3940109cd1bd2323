"""Whatever is done to a loaded model's file, the engine gives the old model's answers or an error."""

import os
import shutil
import signal
import sys
from pathlib import Path

import anyio
import pytest

from callboard import ModelError, UnavailableError
from callboard.engine.llama import mapping, starting
from tests.support.damage import copied
from tests.support.probes import exact_engine, letters, stepper_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tiny, tmp_path):
    return copied(tiny(), tmp_path, "the model.gguf")


@pytest.fixture
def leased(path):
    try:
        mapping.Lease(path).close()
    except OSError as error:
        pytest.skip(f"no lease here: {error}")


async def answer(engine, tokens=12):
    reply = await engine.complete(letters(20), max_tokens=tokens, temperature=0, cache_prompt=False)
    return reply.text


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("writer", ["cp", "touch, then cp", "truncate", "this process", "rename"])
async def test_the_old_answers_stay(tiny, path, writer):
    async with exact_engine(path) as engine, exact_engine(path) as second:
        expected = await answer(engine)
        if "cp" in writer:
            if "touch" in writer:
                os.utime(path, (0, 0))
            await anyio.run_process(["cp", tiny(seed=1), path])
        elif writer == "truncate":
            await anyio.to_thread.run_sync(os.truncate, path, 0)
        elif writer == "rename":
            os.replace(copied(tiny(seed=1), path.parent), path)
        else:
            # This blocks the loop, which the lease must not need.
            shutil.copyfile(tiny(seed=1), path)
        assert await answer(engine) == await answer(second) == expected
    if writer != "truncate":
        async with engine:
            assert await answer(engine) != expected


async def test_a_running_answer_and_a_draft_model_notice_nothing(tiny, path):
    draft = copied(tiny(), path.parent, "draft.gguf")
    async with exact_engine(path, draft_model=draft) as engine:
        expected = await answer(engine, 300)
        async with engine.stream(
            prompt=letters(20), max_tokens=300, temperature=0, cache_prompt=False
        ) as stream:
            await anext(stream)
            for file in (path, draft):
                await anyio.to_thread.run_sync(os.truncate, file, 0)
            assert (await stream.reply()).text == expected


async def test_the_file_is_mapped_until_then_and_the_host_gets_no_signal(path, leased):
    received, taken = [], (signal.SIGURG, signal.SIGIO)
    before = [signal.signal(each, lambda *_: received.append(1)) for each in taken]
    try:
        async with exact_engine(path) as engine:
            assert is_mapped(path)
            await anyio.to_thread.run_sync(os.truncate, path, 0)
            assert not is_mapped(path) and await answer(engine)
    finally:
        for each, handler in zip(taken, before, strict=True):
            signal.signal(each, handler)
    assert not received


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_file_that_cannot_be_leased_is_read_unless_the_user_insists(path):
    with path.open("r+b") as writer:
        async with exact_engine(path, mmap=True):
            assert is_mapped(path)
        async with exact_engine(path) as engine:
            expected = await answer(engine)
            writer.truncate(0)
            assert await answer(engine) == expected


async def test_without_memory_for_a_copy_the_engine_stops_with_the_cause(path, leased, monkeypatch):
    monkeypatch.setattr(mapping, "available_memory", lambda: 0)
    async with exact_engine(path) as engine:
        assert stepper_of(engine).backend.model._leases
        await anyio.to_thread.run_sync(os.truncate, path, 0)
        with pytest.raises(UnavailableError, match="was overwritten"):
            await answer(engine)


async def test_a_file_that_changes_after_its_trial_is_not_loaded(tiny, path, monkeypatch):
    def try_and_overwrite(*arguments, try_model=starting.try_model):
        tried = try_model(*arguments)
        shutil.copyfile(tiny(seed=1), path)
        return tried

    monkeypatch.setattr(starting, "try_model", try_and_overwrite)
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        await exact_engine(path).start()
