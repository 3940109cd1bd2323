"""The files that the benchmark replays, as people save them."""

import json

import pytest

from callboard.bench import replays
from callboard.bench.client import BenchError, Client
from callboard.bench.plan import Options, plan
from callboard.bench.session import Session
from callboard.testing import ScriptedEngine
from tests.support.serving import serving

TRACE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00.5000000,40,16\n2024-01-01 10:00:02,80,8\n"
)
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
CONVERSATION = [
    {"role": "user", "content": "Où est-il ?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Here", "tool_call_id": "1"},
    {"role": "assistant", "content": "It is here."},
]


def saved(folder, text, encoding="utf-8"):
    (path := folder / "file").write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_trace_is_read(tmp_path, newline, encoding):
    path = saved(tmp_path, TRACE.replace("\n", newline), encoding)
    assert replays.read_arrivals(path) == [(0, 40, 16), (1.5, 80, 8)]
    assert [job.group.name for job in plan(Options(trace=path, pairs=1))] == ["trace", "heavy-trace"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no requests"),
        (TRACE.replace(",", ";"), "columns"),
        (TRACE[:-3], "columns"),
        (TRACE + "x,1,1", "'x'"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, text, cause):
    with pytest.raises(BenchError, match=cause):
        replays.read_arrivals(saved(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("body", [[CONVERSATION], {"source": "mine", "conversations": [CONVERSATION]}])
def test_conversations_are_read(tmp_path, body, encoding):
    (read,) = replays.read_conversations(saved(tmp_path, json.dumps(body, ensure_ascii=False), encoding))
    assert [each.as_text()["role"] for each in read] == ["user", "assistant"] * 2
    assert read[0].content == "Où est-il ?" and "find" in read[1].as_text()["content"]


def test_a_replay_needs_its_file():
    with pytest.raises(BenchError, match="agents needs --conversations"):
        plan(Options(only=("agents",)))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
async def test_both_are_replayed(tmp_path, anyio_backend):
    async with ScriptedEngine("Yes") as engine, serving(engine) as doors:
        session = await Session.open(Client(doors.url), None, seed=0)
        trace = replays.read_arrivals(saved(tmp_path, TRACE))
        metrics = await replays.arrivals(session, "trace", trace, shrink=4, stretch=0)
        assert engine._system.metrics.registry.get_sample_value("callboard_prompt_tokens_total") == 30
        metrics |= await replays.agents(
            session, replays.read_conversations(saved(tmp_path, json.dumps([CONVERSATION])))
        )
    assert 0 < metrics["trace.first"] <= metrics["trace.finish"] and metrics["agents.total"] > 1
