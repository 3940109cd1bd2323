"""The one rule on each resource, in the simulation, in the seconds and shares that the manual gives."""

from itertools import pairwise

import pytest

from callboard import Policy
from callboard.engine.messages import Admit
from callboard.engine.policy import GuardedPolicy
from examples.custom_policy import EarliestDeadline
from tests.simulation.keyed import KeyedWorld
from tests.simulation.library import BYTES_PER_CELL
from tests.simulation.scripting import cached, keep_submitting, pauses, text
from tests.simulation.world import World


class Weighted(Policy):
    def __init__(self, **weights):
        self._weights = weights

    def weight(self, tenant):
        return self._weights.get(tenant, 1)


def fast_gpu(rows, efficient_batch):
    return 0.008 + 0.00005 * sum(len(row.tokens) for row in rows)


def pace(call):
    return call.request.max_tokens / (call.ended_at - call.first_token_at)


def tokens_between(world, calls, start, end):
    return sum(
        len(row.tokens)
        for decode in world.decodes
        if start <= decode.started < end and decode.outcome == "ok"
        for call, row in zip(decode.calls, decode.rows, strict=True)
        if call in calls
    )


def slot_seconds(world, calls, start, end):
    held, total = [], 0.0
    for (time, _, message), (later, *_) in pairwise(world.history):
        held = getattr(message, "occupants", held)
        count = sum(job is not None and world.calls[job.serial] in calls for job in held)
        total += count * max(0.0, min(later, end) - max(time, start))
    return total


def stream_beside(background, new_world=World, **config):
    """The fraction of its pace that a stream keeps, and the tokens that each other request gets meanwhile."""
    alone = new_world(slots=8, cells=32768, **config)
    reference = alone.submit(text(10), max_tokens=1000)
    world = new_world(slots=8, cells=32768, **config)
    others = [world.submit(text(length), **options) for length, options in background]
    stream = world.submit(text(10), max_tokens=1000, at=1, then=lambda: list(map(world.cancel, others)))
    alone.run(), world.run()
    tokens = [tokens_between(world, [each], stream.first_token_at, stream.ended_at) for each in others]
    return pace(stream) / pace(reference), tokens


@pytest.mark.parametrize(
    "background",
    [
        [(10, {"max_tokens": 3000, "priority": 10})] * 7,
        [(10, {"max_tokens": 3000, "priority": 10, "tenant": str(number)}) for number in range(7)],
        [(10, {"max_tokens": 3000, "priority": 1 + number % 3}) for number in range(7)],
        [(8000, {"max_tokens": 1, "priority": 10})],
        [(8000, {"max_tokens": 1, "priority": 5}), (10, {"max_tokens": 3000, "priority": 10})],
    ],
    ids=["streams", "tenants", "priorities", "a prompt", "a prompt and a stream"],
)
def test_a_stream_keeps_four_fifths_of_its_pace_and_the_rest_advances(background):
    kept, tokens = stream_beside(background)
    assert 0.8 <= kept < 0.9 and all(tokens), (kept, tokens)


def test_on_a_slow_machine_a_less_urgent_prompt_comes_in_small_chunks():
    world = World(slowness=10)
    long = world.submit(text(2000), max_tokens=1, priority=10, at=1)
    stream = world.submit(text(10), max_tokens=300, then=lambda: world.cancel(long))
    world.run()
    beside = [each for each in world.decodes if {long, stream} <= set(each.calls)]
    assert len(beside) > 3 and max(each.ended - each.started for each in beside[2:]) < 1.2


def test_that_holds_beside_another_adapter():
    kept, tokens = stream_beside([(10, {"max_tokens": 3000, "priority": 10, "adapter": "a"})] * 7, KeyedWorld)
    assert 0.8 <= kept < 0.9 and all(tokens), (kept, tokens)


def test_each_less_urgent_priority_gets_a_fifth_of_what_is_left():
    _, (first, second) = stream_beside([(9000, {"max_tokens": 1, "priority": each}) for each in (1, 2)])
    assert first > 3 * second > 0


def test_where_more_streams_cost_little_all_priorities_ride_along():
    background = [(10, {"max_tokens": 3000, "priority": 1 + number % 3}) for number in range(7)]
    kept, tokens = stream_beside(background, curve=fast_gpu, gpu=True)
    assert kept > 0.9 and min(tokens) > 950


def test_less_urgent_work_runs_at_full_speed_when_it_is_alone():
    def ends(priority):
        world = World(slots=8)
        world.submit(text(10), max_tokens=100, priority=0)
        calls = [world.submit(text(10), max_tokens=200, priority=priority, at=3) for _ in range(8)]
        world.run()
        return max(call.ended_at for call in calls)

    assert ends(10) == pytest.approx(ends(0), rel=0.01)


@pytest.mark.parametrize("tenants", [1, 100])
@pytest.mark.parametrize("users", [8, 12])
def test_background_work_holds_at_most_a_fifth_of_the_slots_and_advances(tenants, users):
    world = World(slots=8, cells=16384)
    for number in range(users):
        keep_submitting(
            world, lambda: world.now > 60, lambda: text(10), max_tokens=40 + number, tenant=f"user {number}"
        )
    background = [
        world.submit(text(10), max_tokens=5, priority=10, tenant=str(number % tenants))
        for number in range(200)
    ]
    world.run(100_000)
    assert slot_seconds(world, background, 25, 60) <= 8 * 35 / 5
    assert sum(25 < call.ended_at < 60 for call in background) >= 5


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize("lengths", [(10, 10), (10, 400), (400, 10), (3000, 3000)])
def test_tenants_hold_the_slots_by_weight(used, slots, lengths):
    world = World(slots=slots, cells=2**16, policy=Weighted(heavy=3))
    for _ in range(30 * used):
        world.submit(text(10), max_tokens=30, tenant="heavy")
    start = world.run().now
    end = start + 40
    calls = {
        tenant: [
            keep_submitting(
                world, lambda: world.now > end, lambda: text(4), max_tokens=length, tenant=tenant, timeout=45
            )
            for _ in range(slots + 1)
        ]
        for tenant, length in zip(("heavy", "light"), lengths, strict=True)
    }
    world.run(100_000)
    heavy, light = (
        slot_seconds(world, {call for line in lines for call in line}, start, end) for lines in calls.values()
    )
    assert heavy / light == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("kind", ["attention", "none"])
@pytest.mark.parametrize("used", [False, True])
def test_tenants_get_prompt_time_by_weight(kind, used):
    world = World(kind=kind, slots=8, cells=2**16, max_batch=64, policy=Weighted(heavy=3))
    for _ in range(5 * used):
        world.submit(text(60), max_tokens=0, tenant="heavy")
    start, length = world.run().now, 60 if kind == "none" else 600
    calls = [
        [
            keep_submitting(
                world, lambda: world.now > start + 60, lambda: text(length), max_tokens=0, tenant=tenant
            )
            for _ in range(count)
        ]
        for tenant, count in (("heavy", 2), ("light", 6))
    ]
    world.run()
    heavy, light = (
        tokens_between(world, {call for line in lines for call in line}, start, start + 60) for lines in calls
    )
    assert heavy / light == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize(
    "holder",
    [lambda slots: [{}] * slots, lambda slots: [{}] * 3 * slots, lambda slots: [{"n": slots}]],
    ids=["as many as slots", "with a backlog", "one group"],
)
@pytest.mark.parametrize("arrival", [0.05, 7.3])
def test_a_newcomer_starts_within_a_second_when_another_tenant_holds_every_slot(slots, holder, arrival):
    world = World(slots=slots, cells=2**16)
    holding = [world.submit(text(10), max_tokens=1000, tenant="a", **options) for options in holder(slots)]
    newcomer = world.submit(text(10), tenant="b", at=arrival, then=lambda: list(map(world.cancel, holding)))
    world.run()
    assert newcomer.wait < 1.05
    assert {reason for call in holding for reason in call.reasons} == {"cancelled"}


def test_a_newcomer_does_not_wait_for_another_tenants_long_prompts():
    world = World(slots=8, cells=2**16)
    for _ in range(8):
        world.submit(text(3000), max_tokens=1, tenant="a")
    newcomer = world.submit(text(10), tenant="b", at=0.3)
    world.run()
    assert newcomer.wait < 1.05


def test_tenants_that_have_their_shares_stop_pausing_each_other():
    world = World(slots=8, cells=2**16)
    for tenant, arrival in (("a", 0), ("b", 2)):
        for _ in range(8):
            world.submit(text(10), max_tokens=1000, tenant=tenant, at=arrival)
    world.run()
    assert not sum(step.pauses for step in world.steps if 6 < step.started < 25)


def test_tenants_that_do_not_fit_the_pool_together_spend_most_of_the_time_advancing():
    def ends(tenants):
        world = World(slots=1, cells=2048)
        for tenant in tenants:
            world.submit(text(1000), max_tokens=1000, tenant=tenant)
        return world.run().now

    # A third goes to computing again, and a little more since each request ends in the middle of a quantum.
    assert ends("abc") < 1.6 * ends("aaa")


@pytest.mark.parametrize(
    "newcomer", [{"priority": -100, "tenant": "bulk"}, {"priority": 100, "tenant": "other"}]
)
@pytest.mark.parametrize("limit", [{"max_queue": 64}, {"max_held_bytes": 600_000}])
def test_a_full_queue_has_room_for_the_more_urgent_and_for_other_tenants(newcomer, limit):
    world = World(slots=2, **limit)
    bulk = [
        world.submit(text(4), max_tokens=50, priority=100, tenant="bulk", at=n / 1000) for n in range(150)
    ]
    chat = world.submit(text(4), at=0.2, **newcomer)
    world.run()
    assert chat.reasons == {"length"} and bulk[-1].outcome.code == "overloaded"
    assert all(call.reasons == {"length"} for call in bulk if call.opened)


def test_any_number_of_tenants_leaves_room_for_the_more_urgent_and_the_queue_stays_bounded():
    world = World(slots=2, max_queue=64)
    bulk = [world.submit(text(4), max_tokens=50, priority=100, tenant=str(n)) for n in range(200)]
    urgent = [world.submit(text(4), at=0.01, priority=-number) for number in range(50)]
    world.run()
    assert urgent[0].reasons == {"length"}
    assert sum(call.opened is not None for call in bulk + urgent) <= 64 * 5 / 4


@pytest.mark.parametrize(
    "config", [{"cells": 512}, {"cache_ids": 8}, {"cells": 128, "host_bytes": 250 * BYTES_PER_CELL}]
)
def test_less_urgent_prompts_leave_the_cache_first(config):
    world, prompt = World(slots=2, **config), text(100)
    world.submit(prompt, max_tokens=1)
    for number in range(60):
        world.submit(text(100), max_tokens=1, priority=10, at=1 + number)
    again = world.submit(prompt, max_tokens=1, at=70)
    world.run()
    assert cached(again) == 99


@pytest.mark.parametrize("host_bytes", [0, 3000 * BYTES_PER_CELL])
def test_what_was_urgent_long_ago_keeps_nothing_out_of_the_cache(host_bytes):
    world, documents = World(slots=4, cells=4096, host_bytes=host_bytes), [text(500) for _ in range(3)]
    for number in range(40):
        world.submit(text(400), max_tokens=1, priority=-1, at=3 * number)
    calls = [world.submit(documents[n % 3] + text(5), max_tokens=1, at=1000 + 5 * n) for n in range(9)]
    world.run()
    assert [cached(call) for call in calls[3:]] == [500] * 6


@pytest.mark.parametrize(("slots", "n"), [(1, 1), (8, 8)])
def test_urgent_work_does_not_wait_while_less_urgent_work_makes_up_for_a_pause(slots, n):
    world, urgent = World(slots=slots, cells=4096), []
    world.submit(text(3000), max_tokens=1000, priority=10)

    def follow():
        urgent.append(world.submit(text(1200), priority=-100, at=world.now + 1))

    world.submit(text(3500), n=n, max_tokens=10, at=20, then=follow)
    world.run()
    assert urgent[0].settled.usage.queue_seconds < 1.5


def test_a_less_urgent_group_takes_all_the_slots_after_one_choice_once_it_is_alone():
    world = World(slots=8, cells=2**16)
    world.submit(text(4), max_tokens=300, n=8)
    group = world.submit(text(4), max_tokens=50, n=8, priority=10, at=0.1)
    admits = [
        each for _, _, each in world.run().history if isinstance(each, Admit) and each.task.id == group.id
    ]
    assert [len(each.slots) for each in admits] in ([8], [1, 7])


def test_waiting_for_a_named_slot_earns_a_tenant_nothing_to_lock_others_out_with():
    world = World(slots=8, cells=2**17)
    world.submit(text(4), max_tokens=5000, tenant="a", slot=0, cancel_after=40.5)
    world.submit(text(4), tenant="a", slot=0, at=0.1)
    others = [
        keep_submitting(world, lambda: world.now > 65, lambda: text(4), max_tokens=30, tenant="b")
        for _ in range(12)
    ]
    for _ in range(10):
        world.submit(text(4), max_tokens=3000, tenant="a", at=40, cancel_after=26)
    world.run(100_000)
    assert slot_seconds(world, {call for line in others for call in line}, 42, 62) > 0.45 * 8 * 20


def test_slots_that_urgent_work_could_not_use_leave_no_lasting_debt():
    world = World(slots=8, cells=2**17)

    def keep_busy(**options):
        return [keep_submitting(world, lambda: world.now > 45, lambda: text(4), **options) for _ in range(12)]

    world.submit(text(4), max_tokens=5000, slot=0, cancel_after=20)
    world.submit(text(4), slot=0, at=0.1)
    background = keep_busy(max_tokens=5, priority=10)
    world.schedule(20, lambda: keep_busy(max_tokens=40))
    world.run(100_000)
    assert any(25 < call.ended_at < 40 for line in background for call in line)


@pytest.mark.parametrize("priorities", [[0], range(99, -1, -1)])
def test_one_tenant_cannot_use_up_the_room_that_a_full_queue_keeps(priorities):
    world = World(slots=2, max_queue=64)
    for priority in [100] * 64 + [*priorities] * 40:
        world.submit(text(4), max_tokens=50, priority=priority, tenant="bulk")
    chat = world.submit(text(4), at=0.01, tenant="other")
    world.run()
    assert chat.reasons == {"length"}


def test_a_request_that_is_made_less_urgent_counts_so_in_a_full_queue():
    world = World(slots=2, max_queue=64)
    for _ in range(80):
        world.submit(text(4), max_tokens=50, updates=((0.01, 100, None),))
    chat = world.submit(text(4), at=0.1)
    world.run()
    assert chat.reasons == {"length"}


@pytest.mark.parametrize("tenant", "ab")
@pytest.mark.parametrize("arrival", [5, 7.3])
def test_a_deadline_preempts_within_its_tenant_whoever_is_next(tenant, arrival):
    world = World(slots=8, cells=2**16, policy=EarliestDeadline({}))
    long = [world.submit(text(10), max_tokens=1500, tenant=each, timeout=600) for each in "ab" * 8]
    pressing = world.submit(
        text(10), tenant=tenant, timeout=0.8, at=arrival, then=lambda: list(map(world.cancel, long))
    )
    world.run()
    assert pressing.reasons == {"length"}


def test_a_policy_can_preempt_an_equal():
    world = World(slots=1, policy=GuardedPolicy(EarliestDeadline({})))
    long, pressing = (
        world.submit(text(10), max_tokens=900, timeout=60),
        world.submit(text(10), timeout=0.8, at=2),
    )
    world.run()
    assert pressing.reasons == long.reasons == {"length"} and pressing.wait < 0.1


def test_a_policy_can_forbid_preemption():
    class Never(Policy):
        def preempts(self, waiting, running):
            return False

    for short_of in ({"slots": 1}, {"cells": 512}):
        world = World(policy=Never(), **short_of)
        world.submit(text(300), max_tokens=200, priority=10)
        world.submit(text(300), at=1.2)
        assert not pauses(world.run())


@pytest.mark.parametrize(
    "config", [{"slots": 1}, {"slots": 2, "cells": 1400}, {"slots": 1, "cells": 700, "slowness": 20}]
)
def test_a_policy_that_preempts_whatever_it_may_stops_no_progress(config):
    class Wild(Policy):
        def rank(self, job):
            return (job.generated_tokens,)

        def preempts(self, waiting, running):
            return True

    def ends(policy):
        world = World(policy=policy, **config)
        calls = [world.submit(text(400), max_tokens=250, priority=number % 2) for number in range(5)]
        world.run()
        assert all(call.reasons == {"length"} for call in calls)
        return world.now, pauses(world)

    (wild, paused), (usual, _) = ends(Wild()), ends(Policy())
    assert paused and wild < 2 * usual


def test_a_policy_sees_which_request_it_is_and_how_far_it_has_come():
    seen = []

    class Watching(Policy):
        def preempts(self, waiting, running):
            seen.append((waiting.request_id, running.request_id, running.generated_tokens))
            return False

    world = World(slots=1, policy=Watching())
    world.submit(text(10), max_tokens=300), world.submit(text(10), at=2)
    world.run()
    assert seen[0][:2] == ("2", "1") and 100 < seen[0][2] < seen[-1][2] <= 300


def test_a_paused_request_frees_its_slot_and_its_pause_counts_apart():
    def run(*updates):
        world = World(slots=1)
        call = world.submit(text(10), max_tokens=200, updates=updates, max_generation_time=2.5)
        other = world.submit(text(10), at=0.1)
        world.run()
        return call.settled.usage, other

    (straight, _), (paused, other) = run(), run((1, None, True), (3, None, False))
    assert 1 < other.ended_at < 1.2 and paused.completion_tokens == 200
    assert (straight.paused_seconds, paused.paused_seconds) == (0, pytest.approx(2, abs=0.05))
    assert paused.generation_seconds == pytest.approx(straight.generation_seconds, abs=0.05)
    assert paused.queue_seconds == pytest.approx(straight.queue_seconds)


@pytest.mark.parametrize("stage", [{"preparation": (0.01,) * 100}, {}], ids=["being prepared", "queued"])
def test_a_waiting_request_can_be_made_more_urgent(stage):
    world = World(slots=1)
    world.submit(text(10), max_tokens=1000)
    call = world.submit(text(10), priority=10, at=0.1, updates=((0.5, -1, None),), **stage)
    world.run()
    assert 0.5 < call.wait < 1.1


def test_a_running_request_that_is_made_less_urgent_gives_way():
    world = World(slots=1)
    first, second = world.submit(text(10), max_tokens=500, updates=((1, 5, None),)), world.submit(text(10))
    world.run()
    assert 1 < second.first_token_at < 1.1 < first.ended_at


def test_a_request_that_is_paused_before_it_is_prepared_gets_no_slot():
    world = World()
    world.submit(text(10), preparation=(0.01,) * 10, updates=((0.01, None, True), (5, None, False)))
    assert min(time for time, _, message in world.run().history if isinstance(message, Admit)) == 5


def test_first_token_timeout_fails_what_has_not_begun_and_leaves_a_flowing_answer():
    world = World(slots=2, cells=8192)
    flowing = world.submit(text(10), max_tokens=300, first_token_timeout=0.5)
    late = [
        world.submit(text(length), at=0.1, first_token_timeout=0.5, preparation=preparation)
        for length, preparation in ((3000, ()), (10, ()), (10, (0.01,) * 100))
    ]
    world.run()
    assert flowing.reasons == {"length"} and flowing.ended_at > 2
    assert "first_token_timeout" in late[0].outcome.message and late[2].outcome.code == "timeout"
    assert max(call.ended_at for call in late) < 0.8
