"""Sharing, eviction and a full pool, in the simulation. Every run also checks each output against a cold run."""

import pytest

from tests.simulation.library import BYTES_PER_CELL, KINDS, POISON
from tests.simulation.scripting import cached, computed, keep_submitting, next_turn, pauses, text
from tests.simulation.world import World

every_kind = pytest.mark.parametrize("kind", KINDS)


def ask(world, prompt, **options):
    call = world.submit(prompt, **options)
    world.run()
    return call


@every_kind
def test_same_cold_prefix_is_computed_once(kind):
    world, prefix = World(kind=kind, slots=8), text(500)
    calls = [world.submit(prefix + text(20), max_tokens=1) for _ in range(8)]
    world.run()
    assert computed(world) == 500 + 8 * 20
    assert sorted(map(cached, calls)) == [0] + [500] * 7


def test_shared_cells_count_once():
    world, prefix = World(slots=8, cells=1000), text(800)
    for _ in range(8):
        world.submit(prefix + text(5), max_tokens=10)
    world.run()
    assert max(len(decode.rows) for decode in world.decodes) == 8
    assert not pauses(world)


def test_prefix_is_shared_from_a_running_sequence():
    world, prefix = World(), text(300)
    running = world.submit(prefix + text(10), max_tokens=200)
    later = world.submit(prefix + text(10), at=2)
    world.run()
    assert running.first_token_at < 2 < later.ended_at < running.ended_at
    assert cached(later) == 300


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_salt": "a"}, {}, False),
        ({"cache_prompt": False}, {}, False),
        ({}, {"cache_prompt": False}, False),
    ],
)
def test_salts_and_opting_out(first, second, shares):
    world, prompt = World(), text(100)
    ask(world, prompt, **first)
    assert cached(ask(world, prompt, **second)) == 99 * shares


@every_kind
def test_cancelled_prefill_stays_cached(kind):
    world, prompt = World(kind=kind), text(2000)
    cancelled = ask(world, prompt, cancel_after=3)
    done = sum(len(decode.rows[0].tokens) for decode in world.decodes if decode.outcome == "ok")
    assert cancelled.reasons == {"cancelled"}
    assert 400 < done == cached(ask(world, prompt))


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
@pytest.mark.parametrize("cache_ids", [8, 56])
def test_short_side_requests_do_not_evict_a_long_conversation(kind, cache_ids):
    world = World(kind=kind, cells=2048, cache_ids=cache_ids)
    turn = ask(world, text(1500), max_tokens=20)
    for _ in range(3):
        for _ in range(12):
            ask(world, text(100), max_tokens=10)
        known = len(turn.request.prompt) + 19
        turn = ask(world, next_turn(turn, 20), max_tokens=20)
        # A checkpoint is dropped whole, which may lose as much as dropping a side request would.
        assert cached(turn) >= known - (0 if kind == "attention" else 110)


def test_abandoned_conversation_gives_way_in_the_end():
    world = World(cells=2048)
    ask(world, text(1800))
    prompts = [text(200) for _ in range(5)]
    rounds = [[cached(ask(world, prompt)) for prompt in prompts] for _ in range(12)]
    assert rounds[-1] == [199] * 5


def test_only_the_needed_cells_are_trimmed():
    world, prompt = World(cells=1000), text(900)
    ask(world, prompt, max_tokens=1)
    ask(world, text(250), max_tokens=1)
    assert cached(ask(world, prompt)) == 750


@every_kind
def test_pressure_finishes_without_thrashing(kind):
    world = World(kind=kind, slots=8, cells=1024)
    calls = [world.submit(text(60), max_tokens=300) for _ in range(8)]
    world.run()
    assert all(call.reasons == {"length"} for call in calls)
    assert (kind == "recurrent") == (not pauses(world))
    assert pauses(world) <= 12
    assert computed(world) <= 1.6 * 8 * 360


def test_host_memory_spares_a_paused_request_its_recomputation():
    world = World(slots=8, cells=1024, host_bytes=4000 * BYTES_PER_CELL)
    for _ in range(8):
        world.submit(text(60), max_tokens=300)
    world.run()
    assert pauses(world)
    assert computed(world) <= 1.02 * 8 * 360


@every_kind
def test_request_that_fills_the_pool_finishes_among_small_ones(kind):
    world = World(kind=kind, cells=512)
    large = world.submit(text(480), max_tokens=32, at=0.5)
    for _ in range(3):
        keep_submitting(world, lambda: large.ended_at or world.now > 60, lambda: text(30), max_tokens=20)
    world.run()
    assert large.ended_at < 15


@every_kind
@pytest.mark.parametrize("cache_prompt", [True, False])
def test_choices_run_in_waves_from_one_prefill(kind, cache_prompt):
    world = World(kind=kind, slots=3)
    group = ask(world, text(400), n=10, max_tokens=5, cache_prompt=cache_prompt)
    assert len(group.finished) == 10
    assert group.computed == 399 + 10 * 5


@pytest.mark.parametrize("kind", KINDS[1:])
def test_next_turn_recomputes_little_where_memory_cannot_be_cut(kind):
    world, system = World(kind=kind), text(300)
    first = ask(world, system + text(400) + text(4), max_tokens=30, boundaries=(300, 700))
    assert ask(world, next_turn(first, 25), max_tokens=1).computed == 26
    # A template that drops the reasoning parts from the last prompt where its last message ends.
    assert ask(world, first.request.prompt[:700] + text(40), max_tokens=1).computed == 40
    assert ask(world, first.request.prompt, max_tokens=1).computed == 1
    assert ask(world, system + text(50), max_tokens=1).computed == 50


@pytest.mark.parametrize("kind", KINDS[:3])
def test_returning_conversation_comes_back_from_host_memory(kind):
    world = World(kind=kind, cells=4096, host_bytes=40_000 * BYTES_PER_CELL)
    firsts = [ask(world, text(1000), max_tokens=20) for _ in range(12)]
    for first in firsts:
        assert ask(world, next_turn(first, 20), max_tokens=20).wait < first.wait / 5


@every_kind
def test_poisoned_request_fails_alone(kind):
    world = World(kind=kind)
    innocents = [world.submit(text(50), max_tokens=60) for _ in range(3)]
    poisoned = world.submit([*text(100), POISON], at=0.6)
    world.run()
    assert poisoned.reasons == {"error"}
    assert "a fault was injected" in poisoned.settled.early_end.failure.message
    assert all(call.reasons == {"length"} and call.ended_at > poisoned.ended_at for call in innocents)


def test_transient_decode_errors_fail_nobody():
    world = World(failing_decodes={1, 5, 20, 21})
    calls = [world.submit(text(50), max_tokens=40) for _ in range(4)]
    world.run()
    assert all(call.reasons == {"length"} for call in calls)
