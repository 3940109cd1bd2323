"""Embedding, reranking and infill."""

import threading
from itertools import groupby

import numpy as np
import pytest

from callboard import ContextOverflowError, Engine, RequestTimeoutError
from callboard.engine.cores import lock
from callboard.engine.cores.lock import Cores
from callboard.protocols import Embed
from tests.conftest import EMBEDDING_MODEL, RERANK_MODEL
from tests.support.probes import (
    Stop,
    endings,
    events_until_ended,
    exact_engine,
    gather,
    record_decodes,
    stepper_of,
    until,
)
from tests.support.tiny_models import FIM_TOKENS

pytestmark = pytest.mark.anyio

TEXTS = [f"Note {number}: " + "the harbour was quiet " * (number % 7) for number in range(60)]


@pytest.fixture(scope="module")
async def embedder(anyio_backend):
    async with Engine(EMBEDDING_MODEL, threads=1) as engine:
        yield engine


async def test_many_callers_share_batches_and_get_what_they_would_alone(embedder):
    alone = [await embedder.embed(text) for text in TEXTS[:8]]
    decodes = record_decodes(embedder)
    vectors = np.concatenate(
        await gather(*(embedder.embed(TEXTS[start : start + 3]) for start in range(0, 60, 3)))
    )
    assert len(decodes) < 15
    assert vectors[:8] == pytest.approx(np.array(alone), abs=0.002)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


async def test_token_arrays_raw_vectors_and_truncation(embedder):
    tokens = await embedder.tokenize(TEXTS[3], add_special=True)
    unit, raw = await embedder.embed(TEXTS[3]), np.array((await embedder.embed([tokens], normalize=False))[0])
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    assert raw / np.linalg.norm(raw) == pytest.approx(unit, abs=0.002)
    assert await embedder.embed(TEXTS[3] + " " * 10_000) == pytest.approx(unit, abs=0.002)
    with pytest.raises(ContextOverflowError, match=r"256 .* 402"):
        await embedder.embed(["fine", "word " * 400])
    assert await embedder.embed("word " * 1000, truncate=True) == pytest.approx(
        await embedder.embed("word " * 254), abs=0.002
    )


@pytest.mark.slow
async def test_embedding_obeys_priorities_deadlines_and_cancels():
    async with Engine(EMBEDDING_MODEL, threads=1, slots=2) as engine, engine.connect() as channel:
        decodes = record_decodes(engine)
        stop = Stop(stepper_of(engine).backend, "decode")
        await channel.send(Embed(id="bulk", inputs=TEXTS))
        await stop.reached()
        with pytest.raises(RequestTimeoutError):
            await engine.embed("too late", timeout=0.05)
        await channel.send(Embed(id="urgent", inputs=[[101, 7, 8, 9, 102]], priority=-1))
        await until(lambda: stepper_of(engine).gate._inbox)
        stop.resume()
        first = await events_until_ended(channel, "urgent")
        channel.cancel("bulk")
        rest = await events_until_ended(channel, "bulk")
    assert [101, 7, 8, 9, 102] in [row.tokens for decode in decodes[:3] for row in decode.rows]
    ended = endings(first.get("bulk", []) + rest["bulk"])
    assert [index for index, _ in ended] == list(range(60))
    assert ended[-1][1] == "cancelled"


async def test_a_decoder_that_embeds(tiny):
    async with exact_engine(tiny(pooling="last")) as engine:
        together = await engine.embed(["one", "two", "one", "long " * 300])
        assert together[0] == pytest.approx(await engine.embed("one"), abs=1e-4)
        assert together[0] == pytest.approx(together[2], abs=1e-4)
        assert together[0] != pytest.approx(together[1], abs=1e-2)


@pytest.mark.slow
async def test_rerank_top_n_and_truncation():
    async with Engine(RERANK_MODEL, threads=1) as engine:
        documents = ["Tea is a drink.", "Oslo is the capital of Norway. " * 200, "Norway has fjords."]
        with pytest.raises(ContextOverflowError):
            await engine.rerank("What is Norway's capital?", documents)
        ranked = await engine.rerank("What is Norway's capital?", documents, top_n=2, truncate=True)
        long, cut = [(await engine.rerank("tea " * n, ["milk"], truncate=True))[0] for n in (900, 508)]
    assert long.score == pytest.approx(cut.score, abs=0.002)
    assert [entry.index for entry in ranked] == [1, 2]


async def test_the_layout_of_an_infill_prompt(tiny):
    async with exact_engine(tiny(fim=True), ctx_size=256) as engine:
        decodes = record_decodes(engine)

        async def prompt(*arguments, **options):
            decodes.clear()
            await engine.infill(*arguments, max_tokens=1, cache_prompt=False, **options)
            return [token for decode in decodes for token in decode.rows[0].tokens]

        body = "{pre}def f({suf}):{mid}".format(**FIM_TOKENS)
        assert await prompt("def f(", "):") == await engine.tokenize(body)
        files = "{rep}myproject\n{sep}a.py\nx = 1{sep}filename\n".format(**FIM_TOKENS)
        assert await prompt(
            "def f(", "):", extra=[{"filename": "a.py", "text": "x = 1"}]
        ) == await engine.tokenize(files + body)
        cut = await prompt("def f(", "):", extra=[{"text": "x" * 1000}])
        assert len(cut) == 255 and (await engine.detokenize(cut)).endswith(body)
        assert (await prompt(FIM_TOKENS["mid"], "")).count(cut[-1]) == 1


@pytest.mark.slow
async def test_two_engines_take_turns_on_the_cores(tiny, monkeypatch):
    monkeypatch.setattr(lock, "_shared", Cores(1))
    async with exact_engine(tiny()) as chat, Engine(EMBEDDING_MODEL, threads=1) as embedder:
        computing, order = threading.Lock(), []
        for name, engine in (("chat", chat), ("embed", embedder)):
            backend = stepper_of(engine).backend

            def compute(*arguments, name=name, real=backend._compute):
                assert computing.acquire(blocking=False), "two decodes overlapped"
                order.append(name)
                code = real(*arguments)
                computing.release()
                return code

            backend._compute = compute
        async with chat.stream(prompt="a", n=64, max_tokens=500, temperature=0) as stream:
            await anext(stream)
            assert len(await embedder.embed(TEXTS)) == 60
    assert "embed,chat,embed" in ",".join(name for name, _ in groupby(order))
