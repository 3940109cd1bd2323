"""Real engines, one after another on one folder. What they restore must equal what they compute."""

import errno
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import anyio
import llama_cpp
import numpy as np
import pytest

from callboard import ModelError
from callboard.engine.cache.disk import identity, store
from callboard.engine.cache.disk.folder import INDEX_NAME, Folder, folder_in
from callboard.engine.cache.disk.index import pack
from callboard.engine.cache.disk.summary import summarize
from tests.support.probes import PATIENCE, Stop, exact_engine, letters, stepper_of, until
from tests.support.tiny_adapters import write_adapter, write_base
from tests.support.tiny_models import ARCHITECTURES
from tests.support.tiny_projectors import IDEFICS_TOKENS, drawing, image_part, write_tiny_projector

pytestmark = pytest.mark.anyio

PROMPT = letters(600)
OPTIONS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}


async def cached(engine, prompt=PROMPT, **options):
    """How much came from a cache, once the answer has proved right."""
    reply = await engine.complete(prompt, **OPTIONS, **options)
    if reply.usage.cached_tokens:
        cold = await engine.complete(prompt, **OPTIONS, **{**options, "cache_prompt": False})
        assert reply.choices[0].tokens == cold.choices[0].tokens
        logprobs = [[entry.logprob for entry in each.choices[0].logprobs] for each in (reply, cold)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=0.003)
    return reply.usage.cached_tokens


@pytest.fixture(scope="module")
def anyio_backend():
    """The disk is the decode thread's business, so only the test that watches the loop runs on both."""
    return "asyncio"


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "my cache #1"


@pytest.fixture
def start(tiny, cache_dir):
    def start(model=None, **settings):
        return exact_engine(model or tiny(), cache_dir=cache_dir, **{"ctx_size": 1024, **settings})

    return start


@pytest.fixture
def run(start):
    async def run(*prompts, **settings):
        async with start(**settings) as engine:
            return [await cached(engine, prompt) for prompt in prompts or [PROMPT]]

    return run


def files(cache_dir):
    return sorted(folder_in(cache_dir).glob("*.state"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_restored_logits_equal_computed_ones(tiny, start, architecture):
    async def logits():
        seen = []
        async with start(tiny(architecture), speculation=False) as engine:
            backend = stepper_of(engine).backend
            decode = backend.decode

            def record(rows):
                result = decode(rows)
                if rows[0].outputs:
                    seen.append(backend.logits(len(rows[0].tokens) - 1).copy())
                return result

            backend.decode = record
            reply = await engine.complete(PROMPT, **OPTIONS)
        return reply.usage.cached_tokens, np.array(seen)

    (first, computed), (second, restored) = await logits(), await logits()
    assert (first, second, len(restored)) == (0, 599, 4)
    np.testing.assert_allclose(restored, computed, atol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_a_system_prompt_is_restored_for_another_question(tiny, start, architecture):
    async def ask(question, **options):
        messages = [{"role": "system", "content": "rules " * 70}, {"role": "user", "content": question * 9}]
        async with start(tiny(architecture)) as engine:
            return await engine.chat(messages, **OPTIONS, **options)

    await ask("first ")
    second, cold = await ask("other "), await ask("other ", cache_prompt=False)
    assert second.usage.cached_tokens >= 420
    assert second.choices[0].tokens == cold.choices[0].tokens


async def test_the_longest_prefix_is_used_and_a_shared_one_is_stored_once(run, cache_dir, tiny):
    await run(PROMPT, [*PROMPT[:400], *[65] * 50])
    ((name, tokens, size, _),) = summarize(cache_dir)
    assert (name, tokens) == (tiny().name, 650)
    assert size >= sum(path.stat().st_size for path in files(cache_dir))
    # The second joins pieces onto cells that the pool has by then.
    assert await run([*PROMPT[:300], 66], [*PROMPT[:400], *[65] * 30, 66], slots=2, ctx_size=768) == [
        300,
        430,
    ]


async def test_salts_and_opting_out_hold(start, cache_dir):
    async with start() as engine:
        await cached(engine, cache_prompt=False)
    assert not files(cache_dir)
    for salt, expected in [("a", 0), ("", 0), ("a", 599)]:
        async with start() as engine:
            assert await cached(engine, cache_salt=salt) == expected


async def test_other_weights_of_the_same_name_size_and_date_miss(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SETTLING_SECONDS", -1)
    model, weights = tmp_path / "model.gguf", tiny().read_bytes()
    model.write_bytes(weights)
    await run(model=model)
    dates = model.stat().st_atime_ns, model.stat().st_mtime_ns
    with model.open("r+b") as file:
        file.seek(len(weights) // 2 // 4 * 4)
        file.write(np.float32(0.123).tobytes())
    os.utime(model, ns=dates)
    assert await run(model=model) == [0]
    assert await run(model=tiny()) == [599]


async def test_another_cache_type_or_library_misses_and_displaces_nothing(run, start, monkeypatch):
    await run()
    for settings in [{"cache_type": "f16"}, {"flash_attention": False}]:
        async with start(**settings) as engine:
            assert (await engine.complete(PROMPT, max_tokens=1)).usage.cached_tokens == 0
    with monkeypatch.context() as patch:
        patch.setattr(llama_cpp, "__version__", "9.9.9")
        assert await run() == [0]
    assert await run() == [599]


async def test_an_adapter_is_known_by_its_content(start, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "models"))
    base = write_base(tmp_path / "base")
    for seed in (1, 2):
        write_adapter(tmp_path / f"lora{seed}", seed=seed)
    async with start(base, adapters={"sql": tmp_path / "lora1"}) as engine:
        await cached(engine, letters(70), adapter="sql")
    async with start(base, adapters={"sql": tmp_path / "lora2", "renamed": tmp_path / "lora1"}) as engine:
        assert [await cached(engine, letters(70), adapter=name) for name in ("sql", None, "renamed")] == [
            0,
            0,
            69,
        ]


async def test_an_image_is_restored_under_its_own_projector_only(start, tiny, tmp_path):
    async def ask(colour, gain):
        projector = write_tiny_projector(tmp_path / "projector.gguf", "idefics3", gain=gain)
        messages = [{"role": "user", "content": [image_part(drawing(colour)), "What is in this image?"]}]
        async with start(tiny(extra_controls=IDEFICS_TOKENS), projector=projector) as engine:
            reply = await engine.chat(messages, **OPTIONS)
        return reply.usage.cached_tokens, reply.usage.prompt_tokens, reply.choices[0].logprobs[0].logprob

    _, length, logprob = await ask("red", 1.0)
    assert await ask("red", 1.0) == (length - 1, length, pytest.approx(logprob, abs=0.003))
    assert (await ask("blue", 1.0))[0] == (await ask("red", 2.0))[0] == 0


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def change_a_token(cache_dir):
    with closing(sqlite3.connect(folder_in(cache_dir) / INDEX_NAME)) as index, index:
        index.execute("UPDATE pieces SET keys = ? WHERE start = 512", [pack([65, *PROMPT[513:]])])


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


DAMAGE = {
    "a flipped byte": (512, lambda folder: flip(files(folder)[0], 30_000)),
    "a cut file": (512, lambda folder: os.truncate(files(folder)[0], 30_000)),
    "a missing file": (512, lambda folder: files(folder)[0].unlink()),
    "swapped files": (0, lambda folder: swap(*files(folder)[1:])),
    "emptied files": (0, lambda folder: [os.truncate(path, 0) for path in files(folder)]),
    "a changed row": (0, change_a_token),
    "a cut index": (0, lambda folder: os.truncate(folder_in(folder) / INDEX_NAME, 5000)),
    "no index at all": (0, lambda folder: (folder_in(folder) / INDEX_NAME).write_text("nonsense" * 99)),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_a_miss_and_is_repaired(run, cache_dir, damage):
    most, inflict = DAMAGE[damage]
    await run()
    inflict(cache_dir)
    assert await run() == [most]
    assert await run() == [599]


CLEANERS = {
    "the states": lambda folder: [path.unlink() for path in files(folder)],
    "the largest state": lambda folder: files(folder)[-1].unlink(),
    "the index": lambda folder: (folder_in(folder) / INDEX_NAME).unlink(),
    "the folder": lambda folder: shutil.rmtree(folder.rename(folder.with_name("rubbish"))),
}


@pytest.mark.parametrize("cleaner", CLEANERS)
async def test_one_run_stores_again_what_a_cleaner_removed(run, cache_dir, cleaner):
    prompts = PROMPT, letters(900, 1)
    await run(*prompts)
    CLEANERS[cleaner](cache_dir)
    await run(*prompts)
    assert await run(*prompts) == [599, 899]


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("cleaner", CLEANERS)
async def test_a_running_engine_stores_again_what_a_cleaner_removed(
    run, start, tiny, cache_dir, cleaner, in_memory, architecture
):
    model, later = tiny(architecture), letters(300, 1)
    await run(model=model)
    # The pool has to keep the prompt beside the cold run that checks it, until the loss is noticed.
    async with start(model, ctx_size=2048) as engine:
        if in_memory:
            assert await cached(engine) == 599
        await until(lambda: not stepper_of(engine).runner.memory.disk.unsaved)
        CLEANERS[cleaner](cache_dir)
        await cached(engine)
        await cached(engine, later)
    assert await run(PROMPT, later, model=model) == [599, 299]


async def test_a_folder_that_goes_during_a_write_loses_nothing(run, cache_dir, monkeypatch):
    cleaners, write = [CLEANERS["the folder"]], Folder.write

    def clean_and_write(self, piece, state):
        if piece.start and cleaners:
            cleaners.pop()(cache_dir)
        write(self, piece, state)

    monkeypatch.setattr(Folder, "write", clean_and_write)
    await run()
    assert (cleaners, await run()) == ([], [599])


async def test_a_start_stops_counting_files_that_are_gone(run, cache_dir):
    await run()
    CLEANERS["the states"](cache_dir)
    await run(letters(100, 1))
    assert [each.tokens for each in summarize(cache_dir)] == [100]


async def test_a_full_disk_costs_only_cache(run, cache_dir, monkeypatch, caplog):
    def write(self, piece, state):
        raise OSError(errno.ENOSPC, "No space left on device")

    await run()
    monkeypatch.setattr(Folder, "write", write)
    assert await run(letters(300, 1), PROMPT) == [0, 599]
    assert "the disk cache failed" in caplog.text


async def test_a_read_only_index_is_still_read(run, monkeypatch):
    await run()
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda path, *more, **named: connect(f"{path.as_uri()}?mode=ro", *more, uri=True, **named),
    )
    for _ in range(2):
        assert await run(letters(300, 1), PROMPT) == [0, 599]


async def test_a_folder_that_cannot_be_made_is_no_cache_and_a_file_is_an_error(tiny, tmp_path):
    (tmp_path / "file").touch()
    async with exact_engine(tiny(), cache_dir=tmp_path / "file" / "cache") as engine:
        assert await cached(engine) == 0
    with pytest.raises(ModelError, match="cache_dir must be a folder"):
        async with exact_engine(tiny(), cache_dir=tmp_path / "file"):
            pass


async def test_the_files_are_their_owners_alone(run, cache_dir):
    await run()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [cache_dir, *cache_dir.rglob("*")]}
    assert modes == {0o700, 0o600}


async def test_the_limit_holds_and_one_off_prompts_go_first(run, cache_dir):
    favourite = letters(100, 99)
    await run(*[favourite] * 6, *[letters(100, seed) for seed in range(8)], cache_disk=1)
    assert 2**19 < sum(path.stat().st_size for path in folder_in(cache_dir).iterdir()) <= 2**20
    assert await run(favourite, letters(100, 7), letters(100, 0), cache_disk=1) == [99, 99, 0]
    await run(*[letters(100, seed) for seed in range(100, 135)], cache_disk=1)
    assert await run(favourite, cache_disk=1) == [0]


async def test_two_engines_find_each_others_prompts(start, monkeypatch):
    monkeypatch.setattr(store, "REFRESH_SECONDS", 0.01)
    async with start() as first, start() as second:
        await cached(first)
        await until(lambda: [piece.end for piece in stored(second)][-1:] == [600])
        await until(lambda: second.status().cache.disk_bytes == first.status().cache.disk_bytes > 0)
        assert await cached(second) == 599


def stored(engine):
    return sorted(
        stepper_of(engine).runner.memory.disk._index._pieces.copy().values(), key=lambda piece: piece.end
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_nothing_waits_for_a_slow_read_or_write(run, start, anyio_backend):
    await run()
    async with start() as engine:
        folder, replies = stepper_of(engine).runner.memory.disk._store._folder, []
        reading, writing = Stop(folder, "read"), Stop(folder, "write")

        async def restore():
            replies.append(await cached(engine))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(restore)
            await reading.reached()
            await until(lambda: engine.status().slots[0].state == "restoring")
            assert await cached(engine, letters(40, 1)) == 0
            await writing.reached()
            reading.resume()
        writing.resume()
        assert replies == [599]


KILLED_WRITER = """
import os, sqlite3, sys
index = sqlite3.connect(sys.argv[1])
index.execute("PRAGMA synchronous = OFF")
index.execute("DELETE FROM pieces")
os._exit(0)
"""


async def test_the_summary_outlives_a_killed_writer(run, cache_dir):
    await run()
    await anyio.run_process([sys.executable, "-c", KILLED_WRITER, folder_in(cache_dir) / INDEX_NAME])
    assert [each.tokens for each in summarize(cache_dir)] == [600]


SCRIPT = """
import os, signal, sys, anyio
from callboard.engine.cache.disk.folder import Folder
from tests.support.probes import exact_engine, letters

def write_and_die(self, piece, state, write=Folder.write):
    write(self, piece, state[: None if piece.start == 0 else 1000])
    if piece.start:
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    engine = await exact_engine(sys.argv[1], cache_dir=sys.argv[2]).__aenter__()
    await engine.complete(letters(600), max_tokens=1)
    sys.exit()

if sys.argv[3] == "killed":
    Folder.write = write_and_die
anyio.run(main)
"""


@pytest.mark.parametrize(("end", "code", "expected"), [("exits", 0, 599), ("killed", -signal.SIGKILL, 256)])
async def test_a_script_that_never_closes_its_engine(run, tiny, cache_dir, end, code, expected):
    command = [sys.executable, "-c", SCRIPT, tiny(), cache_dir, end]
    with anyio.fail_after(PATIENCE):
        assert (await anyio.run_process(command, check=False, stdin=subprocess.DEVNULL)).returncode == code
    assert await run([*PROMPT[:-1], 65]) == [expected]
    assert sum(path.stat().st_size < 2000 for path in files(cache_dir)) == 0
