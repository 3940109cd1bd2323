"""The engine on a GPU-type device: llama.cpp's RPC worker on loopback, with memory of its own."""

import logging
import signal
import subprocess
import sys

import httpx
import pytest

from callboard import CallboardError, Engine, ModelError
from callboard.engine.llama import projector as projectors
from callboard.engine.llama import workers
from callboard.engine.llama.library import llama
from callboard.engine.llama.log import LOG_CALLBACK
from callboard.engine.llama.projector import Projector
from tests.support.card import card, free_address
from tests.support.probes import (
    PATIENCE,
    Stop,
    assert_at_rest,
    exact_engine,
    gather,
    letters,
    record_decodes,
    stepper_of,
    until,
)
from tests.support.seeing import asking, logprobs
from tests.support.serving import serving
from tests.support.small_shapes import VISION_TOKENS
from tests.support.storms import LENGTH, OPTIONS, TOLERANCE, assert_same, cold_runs, counter, storm
from tests.support.tiny_adapters import write_adapter, write_base
from tests.support.tiny_projectors import IDEFICS_TOKENS, drawing, write_tiny_projector

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(scope="module")
def anyio_backend():
    """A device is the decode thread's business."""
    return "asyncio"


@pytest.fixture(scope="module")
def rpc():
    with card(256) as device:
        yield [device.address]


@pytest.fixture
def failures(monkeypatch):
    """For each item, one decode fails as on Metal: the logits are garbage, and only the log says so."""
    pending, synchronize, free, broken = [], llama.llama_synchronize, llama.llama_free, set()

    def fail(context):
        synchronize(context)
        if pending:
            pending.pop()
            broken.add(context)
        if context in broken:
            LOG_CALLBACK(4, b"command buffer 0 failed with status 5\n", None)

    monkeypatch.setattr(llama, "llama_synchronize", fail)
    monkeypatch.setattr(llama, "llama_free", lambda context: (broken.discard(context), free(context)))
    return pending


@pytest.mark.parametrize("architecture", ["llama", "olmo3", "lfm2"])
async def test_cancels_pauses_and_caches_give_what_the_cpu_gives_alone(tiny, rpc, architecture):
    async with exact_engine(tiny(architecture), ctx_size=512) as engine:
        runs = await cold_runs(engine)
    async with exact_engine(tiny(architecture), rpc=rpc, ctx_size=512, cache_ram=4) as engine:
        assert engine.model.gpu_layers == 5 and [name.split(": ")[1] for name in engine.model.devices] == rpc
        await storm(engine, runs, seed=0)
        await assert_at_rest(engine)
        assert counter(engine, "pauses") > 0 and counter(engine, "cached_tokens") > 1000
        assert counter(engine, "aborts") == 0


async def test_a_cancel_takes_effect_after_the_running_step(tiny, rpc):
    async with exact_engine(tiny(), rpc=rpc) as engine:
        decodes, stop = record_decodes(engine), Stop(stepper_of(engine).backend, "decode")
        async with engine.stream(prompt=letters(1800)) as stream:
            await stop.reached()
            stream.cancel()
            await until(lambda: stepper_of(engine).gate.has_mail)
            stop.resume()
            assert (await stream.reply()).finish_reason == "cancelled"
        assert [decode.outcome for decode in decodes] == ["ok"]


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "gpt-oss", "qwen35"])
async def test_a_prompt_comes_back_from_the_disk(tiny, rpc, architecture, tmp_path):
    replies = []
    for _ in range(2):
        async with exact_engine(tiny(architecture), rpc=rpc, ctx_size=4096, cache_dir=tmp_path) as engine:
            replies.append(await engine.complete(letters(600), max_tokens=4, **OPTIONS))
    assert [reply.usage.cached_tokens for reply in replies] == [0, 599]
    assert_same(replies[1].choices[0], replies[0].choices[0])


@pytest.mark.parametrize(
    ("architecture", "controls", "kind"),
    [("llama", IDEFICS_TOKENS, "idefics3"), ("qwen3vl", VISION_TOKENS, "qwen3vl_merger")],
    ids=["slices", "grid"],
)
async def test_a_picture_is_encoded_there_without_a_callback(
    tiny, rpc, tmp_path, monkeypatch, architecture, controls, kind
):
    model, projector = (
        tiny(architecture, extra_controls=controls),
        write_tiny_projector(tmp_path / "p.gguf", kind),
    )
    async with exact_engine(model, projector=projector) as engine:
        expected = await engine.chat(asking(drawing()), max_tokens=4, **OPTIONS)
    calls = []
    monkeypatch.setattr(Projector, "_between_operations", lambda *arguments: calls.append(arguments) or True)
    async with exact_engine(model, projector=projector, rpc=rpc) as engine:
        reply = await engine.chat(asking(drawing()), max_tokens=4, **OPTIONS)
    assert logprobs(reply) == pytest.approx(logprobs(expected), abs=TOLERANCE) and not calls


async def test_an_adapter_equals_the_merged_weights_also_after_a_failure(
    rpc, tmp_path, monkeypatch, failures
):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path))
    change = write_adapter(tmp_path / "adapter", seed=2)
    async with exact_engine(write_base(tmp_path / "merged", change)) as engine:
        expected = await engine.complete(letters(70), max_tokens=8, **OPTIONS)
    async with exact_engine(
        write_base(tmp_path / "base"), adapters={"a": tmp_path / "adapter"}, rpc=rpc
    ) as engine:
        for _ in range(2):
            reply = await engine.complete(letters(70), max_tokens=8, adapter="a", **OPTIONS)
            assert_same(reply.choices[0], expected.choices[0])
            failures.append(1)


async def test_a_step_embeds_more_than_on_a_cpu(tiny, rpc):
    texts, vectors, largest = [letters(100, seed) for seed in range(16)], [], []
    for settings in ({}, {"rpc": rpc}):
        async with exact_engine(tiny(pooling="mean"), slots=16, **settings) as engine:
            decodes = record_decodes(engine)
            vectors.append(await engine.embed([bytes(text).decode() for text in texts]))
            largest.append(max(sum(len(row.tokens) for row in decode.rows) for decode in decodes))
    assert largest[0] <= 256 and largest[1] > 1000
    assert vectors[1] == [pytest.approx(vector, abs=1e-3) for vector in vectors[0]]


async def test_a_failure_that_is_only_logged_is_never_an_answer(tiny, rpc, failures, tmp_path, caplog):
    async with exact_engine(tiny(), rpc=rpc, cache_dir=tmp_path) as engine:
        prompts = [letters(300, seed) for seed in range(3)]
        alone = [
            await engine.complete(each, max_tokens=LENGTH, cache_prompt=False, **OPTIONS) for each in prompts
        ]
        decodes = record_decodes(engine)
        stop = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start > 305)

        async def fail_midway():
            await stop.reached()
            failures.append(1)
            stop.resume()

        with caplog.at_level(logging.WARNING):
            reply, _ = await gather(engine.complete(prompts, max_tokens=LENGTH, **OPTIONS), fail_midway())
        for choice, expected in zip(reply.choices, alone, strict=True):
            assert_same(choice, expected.choices[0])
        assert [decode.outcome for decode in decodes].count("failed") == 1
        assert "made again" in caplog.text and "status 5" in caplog.text


async def test_the_embedding_of_a_failed_step_is_computed_again(tiny, rpc, failures):
    async with exact_engine(tiny(pooling="mean"), rpc=rpc) as engine:
        expected, decodes = await engine.embed("text"), record_decodes(engine)
        failures.append(1)
        assert await engine.embed("text") == expected
        assert [decodes[0].outcome, decodes[-1].outcome] == ["failed", "ok"]


@pytest.mark.parametrize("has_a_context", [True, False])
async def test_a_device_that_stays_broken_fails_the_engine(
    tiny, rpc, failures, tmp_path, monkeypatch, has_a_context
):
    prompt = letters(300)
    async with (
        exact_engine(tiny(), rpc=rpc, cache_dir=tmp_path) as engine,
        serving(engine) as doors,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, timeout=PATIENCE, verify=False) as http,
    ):
        answer = (await engine.complete(prompt, max_tokens=80, cache_prompt=False, **OPTIONS)).choices[0]
        stop = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start > 350)

        async def fail_midway():
            await stop.reached()
            failures.extend([1] * 100)
            if not has_a_context:
                patch.setattr(llama, "llama_init_from_model", lambda *arguments: None)
            stop.resume()

        with monkeypatch.context() as patch:
            error, _ = await gather(engine.complete(prompt, max_tokens=80, **OPTIONS), fail_midway())
        assert isinstance(error, CallboardError) and (await http.get("/health")).status_code == 503
    failures.clear()
    async with exact_engine(tiny(), rpc=rpc, cache_dir=tmp_path) as engine:
        reply = await engine.complete(prompt + answer.tokens[:70], max_tokens=10, **OPTIONS)
    assert reply.choices[0].tokens == answer.tokens[70:] and reply.usage.cached_tokens <= 300


async def test_a_projector_that_has_failed_is_loaded_again(tiny, rpc, tmp_path, monkeypatch):
    mtmd, broken = projectors._mtmd(), set()
    encode, free = mtmd.mtmd_encode_chunk, mtmd.mtmd_free

    def encode_unless_broken(pointer, chunk):
        if pointer in broken:
            LOG_CALLBACK(4, b"command buffer 0 failed with status 5\n", None)
        return encode(pointer, chunk)

    monkeypatch.setattr(mtmd, "mtmd_encode_chunk", encode_unless_broken)
    monkeypatch.setattr(mtmd, "mtmd_free", lambda pointer: (broken.discard(pointer), free(pointer)))
    async with exact_engine(
        tiny(), projector=write_tiny_projector(tmp_path / "p.gguf", "gemma3"), rpc=rpc
    ) as engine:
        broken.add(stepper_of(engine).runner.encodings._encoder._projector.pointer)
        with pytest.raises(CallboardError, match="status 5"):
            await engine.chat(asking(drawing()), max_tokens=1)
        assert (await engine.chat(asking(drawing()), max_tokens=1)).finish_reason == "length"


async def test_one_engines_workers_are_not_anothers(tiny, rpc, monkeypatch):
    monkeypatch.setattr(workers, "ANSWER_SECONDS", 2.0)
    async with exact_engine(tiny(), rpc=rpc), exact_engine(tiny()) as other:
        assert other.model.gpu_layers == 0
        with pytest.raises(ModelError, match="one engine at a time"):
            await exact_engine(tiny(), rpc=rpc).start()


async def test_a_worker_that_cannot_be_reached_is_a_model_error(tiny):
    with pytest.raises(ModelError, match=f"the worker at {(address := free_address())} cannot be reached"):
        await Engine(tiny(), rpc=[address]).start()


@pytest.mark.parametrize("rpc", ["host:1", ["host"], ["host:0"], ["host:99999"], ["[::1]:5"], [5]], ids=str)
def test_a_bad_address_is_refused_at_once(rpc):
    with pytest.raises((TypeError, ValueError), match="rpc must be"):
        Engine("model.gguf", rpc=rpc)


_LOSING = """
import sys
from callboard import SyncEngine
with SyncEngine(sys.argv[1], rpc=[sys.argv[2]], threads=1) as engine:
    print(flush=True)
    input()
    engine.complete("a", max_tokens=1)
"""


def test_losing_a_worker_ends_the_process_as_the_docs_say(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        card(64) as device,
        subprocess.Popen(
            [sys.executable, "-c", _LOSING, tiny(), device.address], cwd=tmp_path, **pipes
        ) as host,
    ):
        host.stdout.readline()
        device.process.kill()
        device.process.wait()
        _, errors = host.communicate("\n", timeout=PATIENCE)
    assert host.returncode == -signal.SIGABRT and "RPC server crashed" in errors
