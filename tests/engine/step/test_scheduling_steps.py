"""What goes into a step, and when one is aborted, in the simulation."""

from itertools import pairwise

import pytest

from callboard.engine.backend import CoreLock
from tests.simulation.scripting import aborts, keep_submitting, text
from tests.simulation.world import World


def longest_gap(world, call):
    times = [decode.ended for decode in world.decodes if call in decode.calls and decode.outcome == "ok"]
    return max(later - earlier for earlier, later in pairwise(times))


def drafted(world, since=0):
    return sum(part.drafted for step in world.steps[since:] for part in step.parts)


def test_step_budget_trades_latency_for_throughput():
    gaps, waits = [], []
    for budget in (0.1, 1.0):
        world = World(step_budget=budget)
        stream, long = world.submit(text(10), max_tokens=100), world.submit(text(2000), at=0.2)
        world.run()
        gaps.append(longest_gap(world, stream))
        waits.append(long.wait)
    assert gaps[0] < 0.7 < gaps[1] < 1.1
    assert waits[1] < waits[0]


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_short_prompt_overtakes_a_long_one_beside_a_stream(kind):
    world = World(kind=kind)
    world.submit(text(10), max_tokens=100)
    long, short = world.submit(text(2000), at=0.1), world.submit(text(20), at=1)
    world.run()
    assert short.wait < 0.4
    assert long.wait > 5


def test_short_prompt_aborts_a_lone_long_one():
    world = World()
    long = world.submit(text(2000))
    short = world.submit(text(20), at=1.0)
    world.run()
    assert aborts(world) == 1
    assert short.wait < 0.1
    assert long.reasons == {"length"}


@pytest.mark.parametrize("priority", [0, -1])
def test_long_prompt_finishes_under_a_stream_of_short_ones(priority):
    world = World()
    long = world.submit(text(1000))
    for _ in range(3):
        keep_submitting(
            world, lambda: long.ended_at or world.now > 200, lambda: text(60), max_tokens=1, priority=priority
        )
    world.run()
    assert long.ended_at < 50


@pytest.mark.parametrize("slowdown", [1, 1.4], ids=["as expected", "slower than expected"])
@pytest.mark.parametrize("cached", [False, True], ids=["new", "cached"])
def test_an_urgent_prompt_waits_for_no_chunk_of_a_less_urgent_one(slowdown, cached):
    for moment in range(0, 60, 3):
        world, prompt = World(), text(20)
        if cached:
            world.submit(prompt, max_tokens=1)
        world.submit(text(1100), max_tokens=1, priority=10, at=0.5)
        world.schedule(2, setattr, world.config, "slowness", slowdown)
        urgent = world.submit(prompt, max_tokens=1, priority=-10, at=2 + moment / 20)
        world.run()
        assert urgent.wait < 0.2


@pytest.mark.parametrize(("priority", "lost"), [(0, 1), (-1, 2)])
def test_only_urgent_arrivals_abort_a_second_step_in_a_row(priority, lost):
    world = World()
    long = world.submit(text(2048), max_tokens=1)
    for moment in (1, 1.04, 1.08):
        world.submit(text(5), max_tokens=1, priority=priority, at=moment)
    world.run()
    outcomes = [decode.outcome for decode in world.decodes if long in decode.calls]
    assert outcomes[: lost + 1] == ["aborted"] * lost + ["ok"] and long.reasons == {"length"}


@pytest.mark.parametrize("prompts", [1, 6])
def test_less_urgent_prompts_take_a_fifth_of_a_streams_time(prompts):
    world = World(slots=8, cells=16384)
    for _ in range(prompts):
        world.submit(text(2000), max_tokens=1, priority=10)
    stream = world.submit(text(10), max_tokens=600, at=1)
    world.run()
    steps = [decode for decode in world.decodes if stream in decode.calls]
    with_chunks = sum(step.ended - step.started for step in steps if len(step.calls) > 1)
    assert 0.15 < with_chunks / (stream.ended_at - stream.first_token_at) < 0.35


def test_a_prompt_beside_a_more_urgent_stream_still_passes_a_less_urgent_prompt():
    world = World()
    world.submit(text(2000), max_tokens=1, priority=10)
    world.submit(text(10), max_tokens=600, priority=-10, at=1)
    between = world.submit(text(20), max_tokens=1, at=3)
    world.run()
    assert between.wait < 0.5


@pytest.mark.parametrize("outranked", [False, True])
def test_a_step_that_is_far_along_makes_way_only_for_a_more_urgent_engine(outranked):
    world = World()
    world.submit(text(300), max_tokens=1)
    world.schedule(0.3, world.stepper.gate.make_way, outranked)
    assert aborts(world.run()) == outranked


def test_cached_urgent_arrivals_do_not_use_up_a_prompts_share():
    world, cached = World(slots=8, cells=16384), text(20)
    world.submit(text(10), max_tokens=3000)
    for number in range(100):
        world.submit(cached, max_tokens=1, at=0.4 * number)
    long = world.submit(text(2000), max_tokens=1, priority=10, at=1)
    world.run()
    steps = [decode for decode in world.decodes if long in decode.calls and decode.ended < 40]
    assert sum(step.ended - step.started for step in steps) / 39 > 0.15


@pytest.mark.parametrize("ending", [{"cancel_after": 5}, {"timeout": 5}], ids=["cancelled", "timed out"])
def test_an_ending_does_not_wait_for_the_next_step(ending):
    world = World(cells=16384)
    world.submit(text(6000), max_tokens=1)
    stream = world.submit(text(10), max_tokens=500, at=1, **ending)
    world.run()
    last_step = [decode for decode in world.decodes if stream in decode.calls][-1]
    assert stream.ended_at < last_step.ended + 0.01


class SharedCores(CoreLock):
    """Each turn comes after a second of another engine's work."""

    def __init__(self, world):
        self._world, self.priorities = world, []

    def acquire(self, priority, make_way, seconds):
        self.priorities.append(priority)
        self._world.pass_time(self._world.now + 1)
        return True


def test_an_ending_costs_no_place_at_the_cores():
    world = World(slots=8)
    cores = world.stepper.core_lock = SharedCores(world)
    world.submit(text(5), max_tokens=20)
    for number in range(6):
        world.submit(text(5), max_tokens=500, cancel_after=5 + number)
    world.run()
    assert len(cores.priorities) == len(world.decodes)


def test_cores_that_were_taken_for_cancelled_work_are_taken_again_for_the_rest():
    world = World()
    cores = world.stepper.core_lock = SharedCores(world)
    bulk = world.submit(text(5), max_tokens=20, priority=100)
    urgent = world.submit(text(5), max_tokens=500, priority=-100, cancel_after=5.5)
    world.run()
    alone = [decode for decode in world.decodes if decode.calls == [bulk]]
    assert urgent.reasons == {"cancelled"} and cores.priorities.count(100) == len(alone)


def test_an_ending_does_not_wait_for_the_cores():
    world = World(curve=lambda rows, efficient_batch: 9)
    world.stepper.core_lock = SharedCores(world)
    world.submit(text(5), max_tokens=5)
    cancelled = world.submit(text(5), max_tokens=500, cancel_after=28)
    world.run()
    last_step = [decode for decode in world.decodes if cancelled in decode.calls][-1]
    assert cancelled.ended_at < last_step.ended + 0.01


def test_a_checked_answer_does_not_wait_for_a_step_that_begins_after_its_check():
    world = World(cells=16384)
    world.submit(text(6000), max_tokens=1)
    answer = world.submit(text(10), stops=1, deferral_seconds=0.001, at=1)
    world.run()
    last_step = [decode for decode in world.decodes if answer in decode.calls][-1]
    assert answer.reasons == {"stop"}
    assert sum(last_step.ended < decode.ended <= answer.ended_at for decode in world.decodes) <= 1


def test_cancel_aborts_its_decode_at_once():
    world = World()
    call = world.submit(text(2000), cancel_after=1)
    world.run()
    assert aborts(world) == 1
    assert call.ended_at < 1.01


def test_survivor_is_retried_when_the_cancelled_part_dominates():
    world = World()
    survivor = world.submit(text(10), max_tokens=50)
    cancelled = world.submit(text(2000), at=0.1, cancel_at=("decoding", 2))
    world.run()
    assert [decode.calls for decode in world.decodes if decode.outcome == "aborted"] == [
        [survivor, cancelled]
    ]
    assert survivor.reasons == {"length"}


def test_small_cancelled_part_does_not_abort_a_large_survivor():
    world = World()
    stream = world.submit(text(10), max_tokens=50, cancel_after=0.5)
    world.submit(text(2000), at=0.1)
    world.run()
    assert stream.reasons == {"cancelled"}
    assert not aborts(world)


def test_cancel_just_before_its_step_costs_no_decode():
    world = World()
    call = world.submit(text(50), cancel_at=("planned", 0))
    world.run()
    assert call.reasons == {"cancelled"}
    assert not world.decodes


def test_cancel_just_after_its_step_spares_the_next():
    world = World(slots=1)
    late, following = world.submit(text(50), cancel_at=("decoded", 0)), world.submit(text(50))
    world.run()
    assert (late.reasons, following.reasons) == ({"cancelled"}, {"length"})
    assert not aborts(world)


@pytest.mark.parametrize("backend", [{"kind": "hybrid"}, {"kind": "recurrent"}, {"gpu": True}])
def test_flag_stays_down_where_an_abort_is_not_safe(backend):
    world = World(**backend)
    long, short = world.submit(text(3000), cancel_after=3), world.submit(text(10), at=1)
    world.run()
    assert not aborts(world)
    assert short.wait < 0.7
    assert long.ended_at < 3.6


def test_pooled_inputs_share_batches_and_are_never_split():
    world = World(kind="none", slots=32, efficient_batch=256)
    calls = [world.submit(text(length), max_tokens=0) for length in [10] * 60 + [500]]
    world.run()
    assert all(call.steps == 1 for call in calls)
    assert len(world.decodes) <= 5


def test_speculation_speeds_up_text_that_quotes_its_prompt():
    seconds = {}
    for speculation in (False, True):
        world = World(speculation=speculation)
        call = world.submit(text(250), max_tokens=250, quotes=0.99)
        world.run()
        seconds[speculation] = call.ended_at - call.first_token_at
    assert seconds[True] < 0.6 * seconds[False]


def test_speculation_turns_itself_down_when_guesses_are_wrong():
    world = World(speculation=True)
    # A quoting request teaches it to guess. Then every few tokens have been seen before, by chance.
    world.submit(text(50), max_tokens=200, quotes=1)
    taught = len(world.run().steps)
    world.submit(text(10), max_tokens=600, alphabet=6)
    world.run()
    assert drafted(world) - drafted(world, since=taught) > 100
    assert drafted(world, since=taught + 300) <= 15


@pytest.mark.parametrize(("priority", "guesses"), [(0, True), (1, False)])
def test_guesses_do_not_slow_a_more_urgent_stream(priority, guesses):
    world = World(speculation=True)
    world.submit(text(10), max_tokens=300)
    world.submit(text(100), max_tokens=100, quotes=1, priority=priority)
    assert (drafted(world.run()) > 0) == guesses


def test_speculation_turns_itself_down_under_load():
    per_token = {}
    for streams in (1, 48):
        world = World(speculation=True, slots=streams, cells=16384)
        for _ in range(streams):
            world.submit(text(100), max_tokens=80, quotes=0.85)
        world.run()
        per_token[streams] = drafted(world) / streams / 80
    assert per_token[48] < per_token[1] / 5


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_no_speculation_where_state_cannot_be_rolled_back(kind):
    world = World(kind=kind, speculation=True)
    world.submit(text(100), max_tokens=100, quotes=1)
    assert not drafted(world.run())


def test_draft_that_was_never_verified_does_not_trouble_the_slots_next_holder():
    world = World(slots=1, speculation=True)
    world.submit(text(50), max_tokens=50, quotes=1, cancel_at=("planned", 4))
    following = world.submit(text(10))
    world.run()
    assert following.reasons == {"length"}


def test_forced_tokens_go_in_as_one_chunk():
    world = World()
    call = world.submit(text(10), max_tokens=200, forces=12)
    world.run()
    assert call.steps < 100
