from contextlib import asynccontextmanager
from itertools import count

import anyio
import numpy as np
import pytest
from tqdm import tqdm

from callboard import (
    Client,
    ContextOverflowError,
    InvalidRequestError,
    Limits,
    RequestTimeoutError,
    SyncEngine,
)
from callboard.bulk import Outcome, Window
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, until
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
here_and_remote = pytest.mark.parametrize("remote", [False, True])


@asynccontextmanager
async def calling(remote, *arguments, **options):
    async with ScriptedEngine(*arguments, **options) as engine:
        if remote:
            async with serving(engine) as doors, Client(doors.unix) as client:
                yield client
        else:
            yield engine


@here_and_remote
async def test_map_answers_in_order_through_a_queue_that_is_shorter_than_the_job(remote):
    async with calling(remote, lambda prompt: prompt, slots=2, limits=Limits(max_queue=3)) as engine:
        rows = ["x" * (number % 7 + 1) for number in range(20)]
        async with engine.map(lambda row: engine.complete([row, row]), iter(rows)) as results:
            assert [reply.text async for reply in results] == rows


async def test_map_fills_the_slots_reads_lazily_and_cancels_what_is_left():
    items = count()
    async with ScriptedEngine("x", token_delay=PATIENCE, slots=3) as engine:
        with pytest.raises(KeyError):
            async with engine.map(lambda item: engine.complete("a"), items):
                await until(lambda: engine.status().queue == 3 and all(s.job for s in engine.status().slots))
                raise KeyError
        await until(lambda: not engine.status().queue and engine.status().phase == "idle")
    assert next(items) == 6


async def test_map_out_of_order_with_errors_from_work_and_from_items():
    last = anyio.Event()

    async def work(item):
        if item == 0:
            await last.wait()
        return 6 // item

    async def items():
        for item in range(3):
            yield item
        raise OSError("the source broke")

    async with ScriptedEngine() as engine:
        async with engine.map(work, items(), ordered=False, return_exceptions=True) as results:
            assert {await anext(results), await anext(results)} == {6, 3}
            last.set()
            assert isinstance(await anext(results), ZeroDivisionError)
            with pytest.raises(OSError, match="source"):
                await anext(results)
        with pytest.raises(ZeroDivisionError):
            async with engine.map(work, range(3)) as results:
                await anext(results)


def test_work_overtakes_a_slow_item_within_a_bound_but_not_a_slow_reader():
    def started(finishes):
        window, number = Window(4, True, False), 0
        while window.has_room:
            if finishes(number := window.start()):
                window.finish(number, Outcome())
        return number + 1

    assert (started(lambda number: number > 0), started(lambda number: True)) == (256, 8)


@here_and_remote
async def test_embed_and_rerank_take_more_than_the_limits_and_arrays(remote):
    texts, limits = [f"word{number} common" for number in range(21)], Limits(max_queue=8, max_prompts=4)
    async with calling(remote, task="embed", slots=4, ctx_size=64, limits=limits) as engine:
        vectors = await engine.embed(np.array(texts))
        assert vectors == [await engine.embed(text) for text in np.array(texts)]
        assert await engine.embed(np.array([list(b"word3 common")])) == [vectors[3]]
        async with engine.map(engine.embed, [texts] * 3) as results:
            assert [each async for each in results] == [vectors] * 3
        for index in (13, 20):
            with pytest.raises(ContextOverflowError, match=rf"^`inputs\[{index}\]` ") as overflow:
                await engine.embed([*texts[:index], "x" * 70, *texts[index + 1 :]])
            assert (overflow.value.max_length, overflow.value.prompt_tokens >= 70) == (64, True)
    async with calling(remote, task="rerank", limits=limits) as engine:
        (best,) = await engine.rerank("word17", np.array(texts), top_n=1)
        assert (best.index, best.document) == (17, texts[17])


async def test_pieces_fit_the_body_limit_and_share_one_timeout():
    async with ScriptedEngine(task="embed", limits=Limits(max_body_bytes=2000)) as engine:
        assert len(await engine.embed(["é" * 100] * 30)) == 30
        with pytest.raises(RequestTimeoutError):
            await engine.embed(["é" * 100] * 100_000, timeout=0.05)


async def test_an_input_of_the_wrong_type_is_named_by_its_place_in_the_whole():
    async with ScriptedEngine(task="embed", limits=Limits(max_prompts=4)) as engine:
        with pytest.raises(InvalidRequestError, match=r"^`inputs\[6\]` "):
            await engine.embed(["a"] * 6 + [None])


@pytest.mark.anyio
async def test_an_exception_says_which_item_failed_and_a_bar_counts_them_all(capsys):
    async def work(item):
        return 1 / len(item)

    async with (
        ScriptedEngine() as engine,
        engine.map(work, ["a", "", "b"], ordered=False, return_exceptions=True, progress=True) as results,
    ):
        (error,) = [each async for each in results if isinstance(each, Exception)]
    assert (error.item, error.item_index) == ("", 1) and "item 1 of the map" in error.__notes__[0]
    assert "3/3" in capsys.readouterr().err


def test_a_blocking_map_does_so_too(capsys):
    with SyncEngine(ScriptedEngine()) as engine:
        with engine.map(len, tqdm(iter(["a", "b"]), disable=True)) as results:
            assert list(results) == [1, 1] and not capsys.readouterr().err
        with (
            engine.map(len, (each for each in ["a", 5]), progress=True) as results,
            pytest.raises(TypeError) as caught,
        ):
            list(results)
    assert (caught.value.item, caught.value.item_index) == (5, 1) and "2 items" in capsys.readouterr().err
