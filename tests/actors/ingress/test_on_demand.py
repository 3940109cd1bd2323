"""A model that is unloaded when idle. The test decides when a load ends, and whether it fails."""

import threading
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx
import pytest

from callboard import Limits, ModelError
from callboard.actors.ingress.http.app import build_app
from callboard.actors.ingress.on_demand import OnDemand
from callboard.actors.ingress.serving.access import Access
from callboard.actors.ingress.serving.models import Service
from callboard.testing import ScriptedEngine
from tests.support.peers import PATIENCE, dial, eventually, peer
from tests.support.serving import serving

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_unloads(monkeypatch):
    """Collecting all that a test run holds would take most of the time."""
    monkeypatch.setattr("gc.collect", lambda: None)


class Gated(ScriptedEngine):
    def __init__(self, *arguments, **options):
        self.may_load, self.loads, self.loaded, self.broken = threading.Event(), 0, False, False
        self.may_load.set()
        super().__init__(*arguments, **options)

    def _loader(self):
        load = super()._loader()

        @contextmanager
        def gated(settings, progress):
            self.may_load.wait(PATIENCE)
            if self.broken:
                raise ModelError("the file has gone")
            with load(settings, progress) as runtime:
                self.loads, self.loaded = self.loads + 1, True
                try:
                    yield runtime
                finally:
                    self.loaded = False

        return gated


@asynccontextmanager
async def asleep(engine, idle_seconds=0.02):
    service = Service([model := OnDemand(engine._system, idle_seconds)])
    app = build_app(service, [], access=Access(), allowed_origins=(), allowed_hosts=(), ping_interval=None)
    await service.start()
    try:
        async with (
            serving(engine, app=app, service=service) as doors,
            httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False, timeout=PATIENCE) as http,
            peer(doors) as frontend,
        ):
            await eventually(lambda: not engine.loaded)
            yield model, doors, http, frontend
    finally:
        engine.may_load.set()
        await service.aclose()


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


async def test_no_request_is_lost_between_unloads():
    async def ask(frontend, pause):
        for number in range(15):
            await anyio.sleep(pause * (number % 5))
            await frontend.send(type="cancel", id="none")
            await frontend.send(type="complete", id="a", prompt="a")
            events = await frontend.until("done", "failed")
            assert (events[0]["type"], text_of(events)) == ("acknowledged", "x")

    async with (
        asleep(engine := Gated("x"), idle_seconds=1e-4) as (_, doors, _, first),
        peer(doors) as second,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(ask, first, 0.002)
        tasks.start_soon(ask, second, 0.003)
    assert engine.loads > 1
