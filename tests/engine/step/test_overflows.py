"""An answer that reaches the end of the context, under `truncate`."""

import httpx
import pytest

from callboard.engine.prepare.preparer import Preparer
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, Stop, assert_at_rest, exact_engine, letters, until
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
HISTORY = [
    {"role": role, "content": "".join(map(chr, letters(30, number)))}
    for number, role in enumerate(["user", "assistant"] * 4 + ["user"])
]
LONG = "".join(map(chr, letters(400, 99)))


async def test_old_turns_go_and_every_choice_writes_on():
    async with ScriptedEngine(LONG, ctx_size=512) as engine:
        reply = await engine.chat(HISTORY, truncate=True, n=2)
        await assert_at_rest(engine)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(LONG, "stop")] * 2
    assert reply.dropped_messages == 8 and reply.usage.prompt_tokens > 300


@pytest.mark.parametrize(("options", "written"), [({}, 512 - 49), ({"max_tokens": 400}, 400)])
async def test_it_ends_at_its_own_limit_or_when_only_the_newest_turn_is_left(options, written):
    async with ScriptedEngine(LONG * 2, ctx_size=512) as engine:
        assert await engine.count_tokens(HISTORY[-1:]) == 49
        reply = await engine.chat(HISTORY, truncate=True, **options)
    assert (reply.text, reply.finish_reason) == ((LONG * 2)[:written], "length")


@pytest.mark.parametrize("architecture", ["llama", "mamba", "lfm2", "olmo3"])
async def test_it_goes_on_as_if_the_shorter_prompt_had_been_given(tiny, architecture):
    options = {"temperature": 0, "ignore_eos": True}
    async with exact_engine(tiny(architecture), ctx_size=512) as engine:
        reply = await engine.chat(HISTORY, truncate=True, max_tokens=330, **options)
        text = await engine.apply_template(HISTORY[reply.dropped_messages :])
        tokens = reply.choices[0].tokens
        before = 512 - reply.usage.prompt_tokens
        expected = await engine.complete(
            await engine.tokenize(text, add_special=True) + tokens[:before], max_tokens=20, **options
        )
    assert (
        0 < before < len(tokens)
        and tokens[before:][:20] == expected.choices[0].tokens[: len(tokens) - before]
    )


@pytest.mark.parametrize("meanwhile", ["pause", "cancel"])
async def test_it_may_be_paused_or_cancelled_while_the_prompt_is_shortened(meanwhile, monkeypatch):
    monkeypatch.setattr(Preparer, "_shorten", Preparer._shorten)
    stop = Stop(Preparer, "_shorten")
    async with ScriptedEngine(LONG, ctx_size=512) as engine:
        async with engine.stream(messages=HISTORY, truncate=True) as stream:
            await stop.reached()
            getattr(stream, meanwhile)()
            await until(lambda: engine.status().slots[0].state == "idle")
            stop.resume()
            stream.resume()
            reply = await stream.reply()
        await assert_at_rest(engine)
    assert (reply.text == LONG, reply.finish_reason) == (
        (True, "stop") if meanwhile == "pause" else (False, "cancelled")
    )


@pytest.mark.parametrize(
    ("max_tokens", "reason"), [(400, "max_tokens"), (500, "model_context_window_exceeded")]
)
async def test_a_dialect_reports_the_later_cut_and_the_limit_that_was_met(max_tokens, reason):
    async with (
        ScriptedEngine(LONG * 2, ctx_size=512) as engine,
        serving(engine) as doors,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, timeout=PATIENCE, verify=False) as http,
    ):
        body = {"messages": HISTORY, "truncate": True, "max_tokens": max_tokens}
        reply = (await http.post("/v1/messages", json=body)).json()
    assert (reply["stop_reason"], reply["dropped_messages"]) == (reason, 8)
