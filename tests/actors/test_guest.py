"""The engine as a guest: restarts, other threads, forks and owners that forget it."""

import anyio
import pytest

from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE


def test_an_engine_starts_again_on_any_loop_and_keeps_its_counters():
    engine = ScriptedEngine("hello")

    async def twice():
        for _ in range(2):
            async with engine:
                assert (await engine.complete("a")).text == "hello"
                with pytest.raises(RuntimeError, match="already started"):
                    await engine.start()

    anyio.run(engine.start)
    for loop in ("asyncio", "trio", "asyncio"):
        anyio.run(twice, backend=loop)
    assert b'callboard_requests_total{outcome="done"} 6.0' in engine._system.render_metrics()


@pytest.mark.anyio
async def test_a_stream_is_cancelled_from_another_thread():
    async with ScriptedEngine("hello", token_delay=PATIENCE) as engine, engine.stream(prompt="a") as stream:
        await anyio.to_thread.run_sync(stream.cancel)
        assert (await stream.reply()).finish_reason == "cancelled"
