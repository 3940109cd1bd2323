"""When the decode thread wakes the event loop."""

from contextlib import nullcontext

import pytest

from callboard.actors.slot_dispatcher import decode_thread
from callboard.protocols import Delta
from callboard.testing import ScriptedEngine
from tests.support.probes import Stop, exact_engine, stepper_of

pytestmark = pytest.mark.anyio
TEXT = "x" * 200


class CrowdedEngine(ScriptedEngine):
    """Its compute threads take every core."""

    def _loader(self):
        def load(*arguments):
            with super(CrowdedEngine, self)._loader()(*arguments) as runtime:
                runtime.stepper.turn.takes_every_core = True
                return nullcontext(runtime)

        return load


@pytest.fixture
def patient(monkeypatch):
    """Time stands still for the thread, so no wake-up is due to the machine's speed."""
    monkeypatch.setattr(decode_thread, "time", type("Stopped", (), {"monotonic": lambda: 0.0}))
    monkeypatch.setattr("callboard.engine.step.roster.REPORT_SECONDS", 1e9)


async def test_steps_that_only_continue_a_stream_share_a_wake_up(patient):
    async with CrowdedEngine(TEXT) as engine, engine.stream(prompt="a") as stream:
        deltas = [delta async for delta in stream]
    assert "".join(delta.text for delta in deltas) == TEXT
    assert len(deltas) < 10


@pytest.mark.parametrize(("kind", "tokens"), [(CrowdedEngine, 1), (ScriptedEngine, 50)])
async def test_a_first_token_never_waits_and_with_a_spare_core_none_does(patient, kind, tokens):
    async with kind(TEXT) as engine:
        stop = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start == tokens)
        async with engine.stream(prompt="a") as stream:
            text = ""
            while len(text) < tokens:
                delta = await anext(stream)
                assert isinstance(delta, Delta)
                text += delta.text
            await stop.reached()
            stop.resume()
        assert text == TEXT[:tokens]


async def test_max_generation_time_counts_from_the_first_token(tiny):
    async with exact_engine(tiny()) as engine:
        options = {"max_tokens": 40, "ignore_eos": True}
        cut = await engine.complete("abc" * 100, max_generation_time=1e-9, **options)
        whole = await engine.complete("abc", max_generation_time=1000, **options)
    assert (cut.finish_reason, cut.usage.completion_tokens) == ("length", 1)
    assert whole.usage.completion_tokens == 40
