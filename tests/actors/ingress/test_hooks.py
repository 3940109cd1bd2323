"""The host's hooks, at every door."""

import asyncio
import logging

import httpx
import pytest
from msgspec.structs import replace

from callboard import CallboardError, Client, Hooks, Limits, OverloadedError
from callboard.protocols import Done
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, gather
from tests.support.serving import serving

pytestmark = pytest.mark.anyio


class Recorder(Hooks):
    def __init__(self, decide=lambda request: None):
        self.decide, self.ends = decide, []

    def on_request(self, request):
        return self.decide(request)

    def on_end(self, request, outcome):
        self.ends.append((request, outcome))


async def test_a_changed_request_runs_at_every_door_and_the_log_has_its_tenant(caplog):
    hooks = Recorder(lambda request: replace(request, id="other", max_tokens=2, tenant="acme"))
    caplog.set_level(logging.INFO, "callboard")
    async with ScriptedEngine("hello", hooks=hooks) as engine, serving(engine) as doors:
        async with httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False) as http:
            response = await http.post("/v1/completions", json={"prompt": "a"})
        assert response.json()["choices"][0]["text"] == "he"
        async with Client(doors.url) as websocket, Client(doors.unix) as socket:
            for count, door in enumerate((engine, websocket, socket), 2):
                assert (await door.complete("a")).text == "he"
                assert len(hooks.ends) == count
    assert {(request.tenant, outcome.usage.completion_tokens) for request, outcome in hooks.ends} == {
        ("acme", 2)
    }
    assert [record.tenant for record in caplog.records if record.msg == "request ended"] == ["acme"] * 4


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OverloadedError("no"), "overloaded"),
        (ValueError("no"), "invalid_request"),
        (PermissionError("no"), "unauthorized"),
        (KeyError("no"), "internal"),
        ("no request", "internal"),
    ],
)
async def test_a_hook_that_refuses_or_fails_ends_only_its_own_request(error, code):
    def decide(request):
        if request.tenant and isinstance(error, Exception):
            raise error
        return error if request.tenant else None

    hooks = Recorder(decide)
    async with ScriptedEngine("hello", hooks=hooks) as engine:
        refused, reply = await gather(engine.complete("a", tenant="b"), engine.complete("a"))
    assert isinstance(refused, CallboardError) and refused.code == code
    assert reply.text == "hello" and len(hooks.ends) == 1


async def test_every_kind_of_end_is_told_once_though_the_hook_fails():
    class Failing(Recorder):
        def on_end(self, request, outcome):
            super().on_end(request, outcome)
            raise RuntimeError("planted")

    hooks = Failing()
    async with ScriptedEngine("x", token_delay=PATIENCE, hooks=hooks, limits=Limits(max_queue=1)) as engine:
        await engine.tokenize("a")
        await gather(engine.complete(""))
        await gather(engine.complete("a", timeout=0.01))
        async with engine.stream(prompt="a") as stream:
            await gather(engine.complete("a"))
            stream.cancel()
            await stream.reply()
        left_open = await engine.stream(prompt="a").__aenter__()
    await gather(left_open.reply())
    codes = ["done" if isinstance(outcome, Done) else outcome.code for _, outcome in hooks.ends]
    assert codes == ["done", "invalid_request", "timeout", "overloaded", "done", "unavailable"]


def test_a_hook_that_would_never_be_awaited_is_refused():
    with pytest.raises(TypeError, match="async def"):

        class Asynchronous(Hooks):
            async def on_end(self, request, outcome):
                pass


async def test_a_hook_that_reads_a_cancelled_future_does_not_stop_the_engine():
    class Careless(Hooks):
        def on_request(self, request):
            if request.tenant:
                raise asyncio.CancelledError

        def on_end(self, request, outcome):
            raise asyncio.CancelledError

    async with ScriptedEngine("yes", hooks=Careless()) as engine:
        with pytest.raises(CallboardError, match="on_request failed"):
            await engine.complete("a", tenant="red")
        assert [(await engine.complete("a")).text for _ in range(2)] == ["yes", "yes"]
