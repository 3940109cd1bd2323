"""Priorities, fairness, groups, deadlines and policies, in the simulation."""

import pytest

from callboard.engine.policy import GuardedPolicy, Policy
from tests.simulation.library import BYTES_PER_CELL
from tests.simulation.scripting import cached, keep_submitting, pauses, text
from tests.simulation.workload import NewestFirst
from tests.simulation.world import World


def crowd(world, callers, waiter, length=20, **options):
    """Keeps the engine busy until `waiter` has ended, or for far too long."""
    for _ in range(callers):
        keep_submitting(world, lambda: waiter.ended_at or world.now > 120, lambda: text(length), **options)


def seconds_served(world, calls, until):
    decodes = [decode for decode in world.decodes if decode.started < until]
    return sum(
        decode.ended - decode.started for decode in decodes if any(call in calls for call in decode.calls)
    )


def test_urgent_work_pauses_the_least_urgent_for_a_slot():
    world = World(slots=2)
    kept, paused = (world.submit(text(20), max_tokens=200, priority=priority) for priority in (0, 1))
    urgent = world.submit(text(20), priority=-1, at=1)
    world.run()
    assert urgent.wait < 0.1
    assert pauses(world) == 1
    assert kept.ended_at < paused.ended_at
    assert paused.computed == kept.computed


def test_urgent_work_pauses_lower_work_for_cells():
    world = World(cells=512)
    lower = world.submit(text(300), max_tokens=200)
    urgent = world.submit(text(300), priority=-1, at=1.2)
    world.run()
    assert lower.first_token_at < 1.2 < urgent.ended_at < lower.ended_at
    assert urgent.wait < 1
    assert pauses(world) == 1


@pytest.mark.parametrize("short_of", [{"slots": 1}, {"cells": 512}])
def test_equals_do_not_pause_each_other(short_of):
    world = World(**short_of)
    first, second = world.submit(text(300), max_tokens=200), world.submit(text(300), at=1.2)
    world.run()
    assert first.ended_at < second.first_token_at
    assert not pauses(world)


@pytest.mark.parametrize(
    ("short_of", "callers", "length"),
    [
        ({"slots": 2}, 4, 20),
        ({"slots": 1, "slowness": 3}, 1, 20),
        ({"slots": 8, "cells": 512}, 3, 200),
        ({"slots": 8, "kind": "none"}, 4, 200),
    ],
    ids=["slots", "a slot that it keeps losing", "cells", "room in a pooled batch"],
)
def test_less_urgent_work_ends_beside_a_crowd(short_of, callers, length):
    """The crowd pushes its cells out of the pool at each pause, so it needs the host cache that engines have."""
    world = World(host_bytes=8192 * BYTES_PER_CELL, **short_of)
    patient = world.submit(text(200), priority=4, at=1)
    crowd(world, callers, patient, length)
    world.run()
    assert 1.5 < patient.ended_at < 115


@pytest.mark.parametrize("slots", [1, 4])
def test_tenant_with_a_long_queue_delays_another_by_one_request_in_each_slot(slots):
    world = World(slots=slots)
    flood = [world.submit(text(30), max_tokens=20, tenant="flood") for _ in range(100)]
    single = world.submit(text(30), max_tokens=20, tenant="single", at=3)
    world.run()
    assert sum(3 < call.first_token_at < single.first_token_at for call in flood) <= slots


def test_tenant_that_sends_one_request_at_a_time_keeps_its_debt():
    world = World(slots=1)
    small = [world.submit(text(10), max_tokens=10, tenant="small") for _ in range(150)]
    large = keep_submitting(
        world, lambda: small[-1].ended_at, lambda: text(150), max_tokens=50, tenant="large"
    )
    world.run()
    until = small[-1].ended_at
    assert seconds_served(world, large, until) == pytest.approx(seconds_served(world, small, until), rel=0.15)


def test_being_away_earns_a_tenant_nothing():
    world = World(slots=1)
    early = [world.submit(text(10), tenant="early") for _ in range(100)]
    late = [world.submit(text(10), tenant="late", at=3) for _ in range(20)]
    world.run()
    assert 18 <= sum(3 < call.ended_at < late[-1].ended_at for call in early) <= 22


def test_new_tenants_do_not_starve_an_old_one():
    world = World(slots=1)
    old = [world.submit(text(20), tenant="old") for _ in range(5)]
    for number in range(300):
        world.submit(text(20), tenant=str(number), at=number * 0.08)
    world.run()
    assert old[-1].ended_at < 5


def test_task_that_expires_in_the_queue_costs_no_compute():
    world = World(slots=1)
    running, queued = world.submit(text(20), max_tokens=200), world.submit(text(20), timeout=0.5)
    world.run()
    assert (queued.reasons, queued.ended_at, queued.computed) == ({"timeout"}, 0.5, 0)
    assert running.reasons == {"length"}


def test_a_task_that_is_cancelled_while_it_is_offered_in_vain_waits_for_no_step():
    for moment in range(40):
        world = World(slots=1, delay=0.01)
        running = world.submit(text(2000), max_tokens=1)
        queued = world.submit(text(20), at=1, cancel_after=moment / 2000)
        world.run()
        assert queued.reasons == {"cancelled"} and queued.ended_at < 1.1 < running.ended_at


def test_running_task_expires_with_its_partial_text():
    world = World()
    call = world.submit(text(20), max_tokens=500, timeout=0.5)
    world.run()
    assert call.reasons == {"timeout"}
    assert call.ended_at < 0.51
    assert call.settled.usage.completion_tokens > 30


@pytest.mark.parametrize("slot", [None, 2])
def test_group_is_not_starved_by_singles(slot):
    world = World(slots=4)
    group = world.submit(text(20), n=4, slot=slot, at=1)
    for max_tokens in (7, 11, 13, 17, 19, 23):
        crowd(world, 1, group, max_tokens=max_tokens)
    world.run()
    assert group.ended_at < 2.5


@pytest.mark.parametrize("singles", [0, 9])
def test_pinned_groups_do_not_wait_for_each_other(singles):
    world, prompt = World(slots=4, delay=0.005), text(2)
    groups = [world.submit(prompt, n=3, slot=slot) for slot in (0, 3, 2, 1, 0, 3, 2, 1, 0)]
    for number in range(singles):
        world.submit(prompt, at=number * 0.02)
    world.run()
    assert [len(group.finished) for group in groups] == [3] * 9


def test_deferred_task_wakes_wherever_it_stands():
    world = World(slots=2)
    long, short = (
        world.submit(text(10), max_tokens=300, slot=0),
        world.submit(text(10), max_tokens=20, slot=1),
    )
    ahead = [world.submit(text(10), slot=0) for _ in range(5)]
    behind = world.submit(text(10), slot=1)
    world.run()
    assert short.ended_at < behind.first_token_at < short.ended_at + 0.1
    assert behind.ended_at < long.ended_at < ahead[0].first_token_at


def test_slow_reader_pauses_only_itself_and_gives_up_its_slot():
    world = World(slots=2)
    slow = world.submit(text(20), max_tokens=100, reader_away=10)
    others = [world.submit(text(20), max_tokens=100) for _ in range(2)]
    world.run()
    assert max(call.first_token_at for call in others) < 0.3
    assert max(call.ended_at for call in others) < 2
    assert sum(slow in decode.calls for decode in world.decodes if decode.started < 10) < 6
    assert slow.reasons == {"length"}
    assert (slow.computed, cached(slow)) == (119, 0)


def test_custom_policy_orders_the_queue_and_picks_victims():
    class Polite(NewestFirst):
        preempts = Policy.preempts

    world = World(slots=2, policy=GuardedPolicy(Polite()))
    oldest, second = (world.submit(text(10), max_tokens=length, priority=1) for length in (100, 400))
    world.submit(text(10), priority=0, at=0.5)
    queued = [world.submit(text(10), priority=1, at=0.5) for _ in range(4)]
    world.run()
    assert sorted([oldest, *queued], key=lambda call: call.ended_at) == [*reversed(queued), oldest]
    assert second.steps == 400 and not second.settled.usage.paused_seconds


class Raises(Policy):
    def rank(self, job):
        raise RuntimeError("no rank")

    def weight(self, tenant):
        raise RuntimeError("no weight")

    def preempts(self, waiting, running):
        raise RuntimeError("no answer")

    def victim(self, candidates):
        raise RuntimeError("no victim")


class ReturnsNonsense(Policy):
    def rank(self, job):
        return ("first",) if job.serial % 2 else None

    def victim(self, candidates):
        return 7

    def weight(self, tenant):
        return 0


class ReturnsNan(Policy):
    def rank(self, job):
        return (float("nan"),)

    def victim(self, candidates):
        list.clear(candidates)


@pytest.mark.parametrize("broken", [Raises, ReturnsNonsense, ReturnsNan])
def test_broken_policy_falls_back_on_the_default(broken, caplog):
    def endings(policy):
        world = World(slots=2, cells=128, policy=policy)
        for number, priority in enumerate((1, 1, 2, 0, 1, -1)):
            world.submit(text(10), max_tokens=80, priority=priority, at=number / 10)
        return [call.ended_at for call in world.run().calls.values()]

    assert endings(GuardedPolicy(broken())) == endings(Policy())
    assert {"policy failed to rank", "policy failed to pick a victim"} <= set(caplog.messages)


def test_another_tenant_gets_in_after_one_wave_and_the_group_takes_its_slots_back():
    world = World(slots=8)
    group = world.submit(text(20), n=128, max_tokens=10, tenant="a")
    other = world.submit(text(20), max_tokens=40, tenant="b", at=0.5)
    world.run()
    assert other.wait < 0.45
    assert len(group.finished) == 128
    widths = [decode.calls.count(group) for decode in world.decodes if decode.started > other.ended_at + 0.6]
    assert 8 in widths
    assert any(other in decode.calls and decode.calls.count(group) == 7 for decode in world.decodes)


def test_a_less_urgent_group_that_does_not_fit_pauses_nobody_and_still_begins():
    world = World(slots=8, cells=8192)
    stream = world.submit(text(10), max_tokens=2500)
    group = world.submit(text(10), n=8, priority=10, at=0.1)
    world.run()
    assert not pauses(world) and group.ended_at < stream.ended_at / 2


def test_a_slot_that_is_won_on_credit_is_kept_for_one_quantum():
    world = World(slots=1, cells=8192)
    patient = world.submit(text(10), max_tokens=1500, priority=4, at=0.1)
    urgent = [world.submit(text(20), max_tokens=10, at=number / 8) for number in range(400)]
    world.run()
    assert patient.first_token_at < 10
    assert 1 < seconds_served(world, [patient], urgent[-1].first_token_at) < urgent[-1].first_token_at / 10


def test_a_group_that_gave_way_to_an_equal_does_not_lose_its_slots_to_less_urgent_work():
    def group_ends(rivals):
        world = World(slots=8, cells=8192)
        group = world.submit(text(10), n=64, max_tokens=30, stops=0.05, tenant="a")
        for _ in range(30):
            world.submit(text(10), max_tokens=100, priority=10, tenant="c", at=0.05)
        for _ in range(rivals):
            world.submit(text(10), max_tokens=30, tenant="b", at=0.3)
        world.run()
        return group.ended_at

    assert max(group_ends(1), group_ends(7)) < 2 * group_ends(0)
