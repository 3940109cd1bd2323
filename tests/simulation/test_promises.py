"""Loads under which a promise is easily broken. Each keeps it, and its checker notices when it is broken."""

import math

import pytest

from callboard import Policy
from callboard.actors.ingress import preparation, quantum
from callboard.actors.ingress.budget import Budget
from callboard.actors.ingress.preparation import PreparationQueue
from callboard.engine.fair import FairShares
from callboard.engine.step.roster import Roster
from tests.simulation.bugs import by_arrival, replacing, wrapping
from tests.simulation.checks import Violation
from tests.simulation.scripting import keep_submitting, text
from tests.simulation.world import World


def submit_bulk(world, **options):
    """Twelve requests that each take a second to prepare."""
    return [world.submit(text(4), max_tokens=1, preparation=(0.005,) * 200, **options) for _ in range(12)]


def urgent_behind_bulk():
    world = World()
    submit_bulk(world, priority=100)
    urgent = world.submit(text(4), at=0.1, priority=-100, preparation=(0.001,))
    world.run()
    assert urgent.wait < 0.05


def urgent_behind_slow_templates():
    world = World()
    for tenant in "abcdef":
        world.submit(text(4), priority=1, tenant=tenant, preparation=(5.0,))
    urgent = world.submit(text(4), at=0.1)
    world.run()
    assert urgent.wait < 0.05


def tenant_behind_bulk():
    world = World()
    for tenant in "abcd":
        submit_bulk(world, tenant=tenant)
    small = world.submit(text(4), at=0.1, tenant="e", preparation=(0.001,))
    world.run()
    assert small.wait < 0.15


def tenant_behind_waves():
    world = World()
    large = world.submit(text(4), n=64, tenant="a")
    small = world.submit(text(4), at=0.1, max_tokens=1, tenant="b")
    world.run()
    assert small.ended_at < large.ended_at / 4


def tenant_behind_waves_that_write_nothing():
    world = World()
    large = world.submit(text(4), n=64, max_tokens=0, tenant="a")
    small = world.submit(text(4), at=0.02, max_tokens=1, tenant="b")
    world.run()
    assert small.ended_at < large.ended_at / 2


def tenant_behind_waves_and_their_backlog():
    world = World(slots=1)
    large, _ = (world.submit(text(4), n=n, tenant="a") for n in (32, 1))
    small = world.submit(text(4), at=0.02, max_tokens=1, tenant="b")
    world.run()
    assert small.ended_at < large.ended_at / 8


def long_prompt_beside_waves():
    world = World()
    large = world.submit(text(4), n=128, max_tokens=0, scores_prompt=True, tenant="a")
    long = world.submit(text(300), at=0.02, max_tokens=1, tenant="b")
    world.run()
    assert long.ended_at < large.ended_at


def urgent_behind_work_on_credit():
    world = World(slots=1, cells=8192, slowness=10)
    keep_submitting(world, lambda: world.now > 25, lambda: text(4), priority=-100)
    keep_submitting(world, lambda: world.now > 25, lambda: text(4), priority=-100)
    starved = world.submit(text(4), max_tokens=300, priority=100)
    urgent = world.submit(text(4), at=28, priority=50)
    world.run()
    assert starved.first_token_at < 28 and urgent.wait < 3


def heavy_prompts():
    world = World(max_held_bytes=2**20)
    calls = [world.submit(text(4), max_tokens=50, preparation=(0.001,), weight=2**18) for _ in range(8)]
    world.run()
    assert [getattr(call.outcome, "code", "done") for call in calls] == ["done"] * 3 + ["overloaded"] * 5


def heavy_results():
    world = World(max_held_bytes=2**20)
    light, heavy = (world.submit(text(4), max_tokens=100, logprobs=logprobs) for logprobs in (False, True))
    world.run()
    assert light.reasons == {"length"} and "max_held_bytes" in heavy.outcome.message


def tenant_behind_long_answers():
    world = World()
    for _ in range(4):
        world.submit(text(4), max_tokens=400, tenant="a")
    other = world.submit(text(4), at=1, tenant="b")
    world.run()
    assert other.wait < 1


def prompt_beside_a_less_urgent_stream():
    world = World()
    background = world.submit(text(4), max_tokens=1000, priority=10)
    urgent = world.submit(text(3000), max_tokens=1, at=0.1)
    world.run()
    assert urgent.ended_at < background.ended_at


def stream_beside_less_urgent_streams():
    world = World(slots=8, cells=32768)
    others = [world.submit(text(4), max_tokens=3000, priority=10) for _ in range(7)]
    stream = world.submit(text(4), max_tokens=1500, at=0.1, then=lambda: list(map(world.cancel, others)))
    world.run()
    assert stream.reasons == {"length"}


def always_in_credit(monkeypatch):
    monkeypatch.setattr(FairShares, "credit", lambda *arguments: 1.0)
    monkeypatch.setattr(FairShares, "affords", lambda *arguments: True)


BROKEN = {
    "the less urgent always ride along": (stream_beside_less_urgent_streams, "urgency", always_in_credit),
    "no credit is earned": (stream_beside_less_urgent_streams, "advance", replacing(FairShares, "charge")),
    "workers go by arrival": (urgent_behind_bulk, "urgency", wrapping(PreparationQueue, "add", by_arrival)),
    "a request keeps its worker": (urgent_behind_bulk, "urgency", replacing(quantum, "QUANTUM_SECONDS", math.inf)),
    "no worker is spare": (urgent_behind_slow_templates, "urgency", replacing(preparation, "MAX_WORKERS", 4)),
    "a quantum never ends": (urgent_behind_work_on_credit, "urgency", replacing(Roster, "serve")),
    "credit is free": (prompt_beside_a_less_urgent_stream, "urgency", replacing(FairShares, "spend_credit")),
    "tenants keep their slots": (tenant_behind_long_answers, "shares", replacing(Policy, "preempts")),
    "only prompts are counted": (heavy_prompts, "bytes", replacing(Budget, "reserve")),
    "results grow without end": (heavy_results, "bytes", replacing(Budget, "is_overdrawn_by")),
}  # fmt: skip
KEPT = (
    tenant_behind_bulk,
    tenant_behind_waves,
    tenant_behind_waves_that_write_nothing,
    tenant_behind_waves_and_their_backlog,
    long_prompt_beside_waves,
)


@pytest.mark.parametrize("load", [*dict.fromkeys(case[0] for case in BROKEN.values()), *KEPT])
def test_a_promise_is_kept(load):
    load()


@pytest.mark.parametrize("bug", BROKEN)
def test_a_broken_promise_is_caught(bug, monkeypatch):
    load, rule, plant = BROKEN[bug]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        load()
    assert caught.value.rule == rule


def test_urgent_work_that_never_lets_up_starves_no_preparation():
    world = World()
    patient = world.submit(text(4), at=0.1, priority=100, preparation=(0.01,) * 10)
    for _ in range(6):
        keep_submitting(world, lambda: world.now > 5, lambda: text(4), max_tokens=1, preparation=(0.02,) * 5)
    world.run()
    assert patient.ended_at < 2


def test_a_cancelled_request_is_prepared_no_further():
    world = World()
    call = world.submit(text(4), preparation=(0.005,) * 200, weight=1, cancel_after=0.1)
    world.run()
    assert call.reasons == {"cancelled"} and call.prepared_bytes < 30
