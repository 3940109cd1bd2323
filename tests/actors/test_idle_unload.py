"""A model that is unloaded when idle. The test decides when a load ends, and whether it fails."""

import gc
import threading
import weakref
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx
import pytest
from msgspec.structs import replace

from callboard import Engine, Hooks, Limits, ModelError, RequestTimeoutError, UnavailableError
from callboard.actors.ingress import loading
from callboard.protocols import Complete, Done, Subscribe
from callboard.testing import ScriptedEngine
from tests.support.peers import PATIENCE, dial, eventually, peer
from tests.support.probes import events_until_ended, gather, letters
from tests.support.serving import serving

pytestmark = pytest.mark.anyio


class Gated(ScriptedEngine):
    def __init__(self, *arguments, idle_unload=0.02, **options):
        self.may_load, self.loads, self.loaded, self.broken = threading.Event(), 0, False, False
        self.may_load.set()
        self.changes = {}
        super().__init__(*arguments, idle_unload=idle_unload, **options)

    def _loader(self):
        load = super()._loader()

        @contextmanager
        def gated(settings, progress):
            self.may_load.wait(PATIENCE)
            if self.broken:
                raise ModelError("the file has gone")
            with load(replace(settings, **self.changes), progress) as runtime:
                self.loads, self.loaded = self.loads + 1, True
                try:
                    yield runtime
                finally:
                    self.loaded = False

        return gated


async def until_state(engine, state):
    await eventually(lambda: engine.status().model_state == state and engine.loaded == (state == "loaded"))


@asynccontextmanager
async def asleep(engine):
    async with (
        engine,
        serving(engine) as doors,
        httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False, timeout=PATIENCE) as http,
        peer(doors) as frontend,
    ):
        await until_state(engine, "unloaded")
        try:
            yield engine._system, doors, http, frontend
        finally:
            engine.may_load.set()


def text_of(events):
    return "".join(event.get("text", "") for event in events)


async def test_a_request_loads_it_again_and_a_report_does_not():
    async with asleep(engine := Gated("back", token_delay=0.02)) as (_, _, http, frontend):
        for path in ("/health", "/v1/models", "/slots", "/props", "/metrics"):
            assert (await http.get(path)).status_code == 200
        await frontend.send(type="subscribe", steps=True)
        assert ((await frontend.receive())["queue"], engine.loads) == (0, 1)
        assert (await http.post("/completion", json={"prompt": "a"})).json()["content"] == "back"
        await frontend.until("step")
        await eventually(lambda: not engine.loaded)
        await frontend.send(type="complete", id="a", prompt="a")
        assert (text_of(await frontend.until("done")), engine.loads) == ("back", 3)
        assert 'callboard_requests_total{outcome="done"} 2' in (await http.get("/metrics")).text


async def test_waiting_requests_are_bounded_cancelled_and_timed_out():
    async with asleep(engine := Gated("back", limits=Limits(max_queue=3))) as (model, doors, http, frontend):
        engine.may_load.clear()
        for name, prompt in (("stays", "a"), ("leaves", ["a", "b"]), ("too many", "a")):
            await frontend.send(type="complete", id=name, prompt=prompt)
        assert (await frontend.receive())["code"] == "overloaded"
        await frontend.send(type="cancel", id="leaves")
        events = await frontend.until("done")
        assert [event["type"] for event in events] == ["acknowledged", "accepted", *["finished"] * 2, "done"]
        assert (await http.post("/completion", json={"prompt": "a", "timeout": 0.01})).status_code == 504
        async with await dial(doors.url) as stream:
            await stream.send(
                b'POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
            )
            await eventually(lambda: model.status().queue == 2)
        await eventually(lambda: model.status().queue == 1)
        engine.may_load.set()
        assert text_of(await frontend.until("done")) == "back"


async def test_a_failed_load_fails_what_waits_and_is_tried_again():
    async with asleep(engine := Gated("back")) as (_, _, http, _):
        engine.broken = True
        for response in (await http.post("/completion", json={"prompt": "a"}), await http.get("/health")):
            assert response.status_code == 503 and "the file has gone" in response.text
        engine.broken = False
        assert (await http.post("/completion", json={"prompt": "a"})).json()["content"] == "back"
        assert (await http.get("/health")).status_code == 200


@pytest.mark.parametrize("drains", [True, False])
async def test_shutting_down_during_a_load(drains):
    async with asleep(engine := Gated("back")) as (model, _, _, frontend):
        engine.may_load.clear()
        await frontend.send(type="complete", id="a", prompt="a")
        await eventually(lambda: model.status().queue)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.drain if drains else model.aclose)
            await eventually(model.problem)
            engine.may_load.set()
        await model.aclose()
        assert (await frontend.until("done", "failed"))[-1]["type"] == ("done" if drains else "failed")
        assert ((await frontend.receive())["id"], engine.loaded) == (None, False)


async def test_health_recovers_from_a_failed_load_without_a_request(monkeypatch):
    monkeypatch.setattr(loading, "FIRST_RETRY_SECONDS", 0.01)
    async with asleep(engine := Gated("back")) as (model, _, http, _):
        engine.broken = True
        with pytest.raises(UnavailableError, match="the file has gone"):
            await engine.complete("a")
        assert (await http.get("/health")).status_code == 503
        engine.broken = False
        await eventually(lambda: not model.problem())
        assert (await http.get("/health")).status_code == 200
        await until_state(engine, "unloaded")


async def test_a_request_that_comes_while_the_model_is_being_freed_waits_for_the_next_load():
    async with Gated("x") as engine, engine.connect() as channel:
        workers, may_free = engine._system.actors.ingress._runtime.workers, threading.Event()
        workers.submit(lambda: may_free.wait(PATIENCE))
        await eventually(lambda: engine.status().model_state == "unloaded")
        await channel.send(Complete(id="a", prompt="a"))
        await eventually(lambda: engine.status().model_state == "loading")
        assert (engine.loads, engine.loaded) == (1, True)
        may_free.set()
        assert isinstance((await events_until_ended(channel, "a"))["a"][-1], Done) and engine.loads == 2


async def test_a_request_that_ends_without_the_model_is_logged_and_seen_by_hooks(caplog):
    class Recording(Hooks):
        def on_end(self, request, outcome):
            ends.append(outcome.code)

    ends = []
    caplog.set_level("INFO", "callboard")
    async with asleep(engine := Gated("x", hooks=Recording())):
        engine.may_load.clear()
        with pytest.raises(RequestTimeoutError):
            await engine.complete("a", timeout=0.01)
    assert ends == [each.outcome for each in caplog.records if each.msg == "request ended"] == ["timeout"]


async def test_a_subscriber_sees_the_model_go_and_come():
    async with Gated("x") as engine, engine.connect() as channel:
        await channel.send(Subscribe(status=True))

        async def see(state):
            while getattr(await channel.receive(), "model_state", None) != state:
                pass

        with anyio.fail_after(PATIENCE):
            await see("unloaded")
            engine.may_load.clear()
            await channel.send(Complete(id="a", prompt="a"))
            await see("loading")
        assert engine.status().queue == 1
        engine.may_load.set()


@pytest.mark.parametrize("slots", [1, 5])
async def test_the_model_may_come_back_with_other_sizes(slots):
    async with asleep(engine := Gated("back", slots=3)):
        engine.changes = {"slots": slots, "ctx_size": 64}
        replies = await gather(*(engine.complete("a", n=2) for _ in range(4)))
        assert {choice.text for reply in replies for choice in reply.choices} == {"back"}
        assert (engine.model.slots, len(engine.status().slots), engine.model.ctx_size) == (slots, slots, 64)


async def test_a_real_model_is_let_go_without_the_collector_and_answers_as_before(tiny):
    async with Engine(tiny(), threads=1, ctx_size=256, idle_unload=1) as engine:
        runtime = engine._system.actors.ingress._runtime
        vocabulary, host = weakref.ref(runtime.preparer._vocabulary), runtime.stepper.runner.memory.host
        del runtime
        gc.disable()
        try:
            for seed in range(4):
                await engine.complete(letters(200, seed), max_tokens=1)
            before = await engine.complete("abc", max_tokens=8, temperature=0)
            assert host.size
            await eventually(lambda: not (vocabulary() or host.size))
        finally:
            gc.enable()
        assert (await engine.complete("abc", max_tokens=8, temperature=0)).text == before.text
