"""The disk tier's decisions, under every rule of the simulation."""

from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from callboard.engine.cache.disk import tier as disk
from callboard.engine.cache.pool import MIN_RESTORE_TIMEOUT_SECONDS
from tests.simulation.disk import DiskWorld, scenario
from tests.simulation.library import BYTES_PER_CELL, KINDS, POISON

SEEDS = range(110)


def tokens(count, seed=0):
    return Random(seed).choices(range(POISON), k=count)


def cached(call):
    return call.finished[0].usage.cached_tokens


def after_restart(prompt, **settings):
    world = DiskWorld(**settings)
    world.submit(prompt, max_tokens=1)
    return world.run().restart()


def test_no_seed_breaks_a_rule():
    reached = Counter()
    for seed in SEEDS:
        world = scenario(seed).run()
        reached["join"] += world.library.calls["join"]
        if not world.config.host_bytes:
            reached[world.config.kind] += world.library.calls["restore"]
    assert all(reached[name] for name in ("join", *KINDS)), reached


def test_salts_keep_stored_prompts_apart():
    world = after_restart(prompt := tokens(100))
    calls = [world.submit(prompt, max_tokens=1, cache_salt=salt) for salt in ("a", "")]
    world.run()
    assert list(map(cached, calls)) == [0, 99]


def test_a_shared_prefix_is_stored_once_and_used_whatever_follows():
    world, stem = DiskWorld(), tokens(700)
    for seed in (1, 2, 3):
        world.submit(stem + tokens(40, seed), max_tokens=1)
    world.run().restart()
    assert world.store.size == (700 + 3 * 40) * BYTES_PER_CELL
    for prompt, expected in [(stem + tokens(25, 2) + [1, 2], 725), (stem[:300] + tokens(9, 4), 300)]:
        call = world.submit(prompt, max_tokens=3)
        world.run().restart()
        assert cached(call) == expected


def test_keys_of_image_rows_are_stored_whole():
    world = DiskWorld()
    tier, rows = world.stepper.runner.memory.disk, [-(2**63) + 1 + row for row in range(40)]
    world.submit(tokens(20) + rows, max_tokens=1)
    world.run()
    key = next(iter(world.stepper.runner.memory.tree.leaves.values())).cache_key
    assert tier.seen(key, tokens(20) + rows) == 60
    assert tier.seen(key, tokens(20) + [row + 2**40 for row in rows]) == 20


@pytest.mark.parametrize("kind", KINDS)
def test_streams_go_on_during_a_restore_and_others_wait_for_it(kind):
    world = after_restart(prompt := tokens(600), kind=kind, seconds=0.3)
    stream = world.submit(tokens(5, 1), max_tokens=150)
    calls = [world.submit(prompt + tokens(5, seed), max_tokens=2, at=world.now + 0.1) for seed in (2, 3)]
    world.run()
    assert all(cached(call) >= 599 and call.wait > 0.15 for call in calls)
    assert world.library.calls["restore"] == (3 if kind == "attention" else 1)
    steps = [decode.started for decode in world.decodes if stream in decode.calls]
    assert max(later - earlier for earlier, later in pairwise(steps)) < 0.12


@pytest.mark.parametrize("kind", KINDS)
def test_a_disk_that_hangs_is_given_up(kind):
    world = after_restart(prompt := tokens(200), kind=kind)
    world.store.seconds = 1000
    call = world.submit(prompt, max_tokens=1)
    world.run()
    assert cached(call) == 0
    assert MIN_RESTORE_TIMEOUT_SECONDS < call.wait < 2 * MIN_RESTORE_TIMEOUT_SECONDS


def test_a_cancel_does_not_wait_for_the_disk():
    world = after_restart(prompt := tokens(600), seconds=1)
    call = world.submit(prompt, max_tokens=1, cancel_after=0.1)
    world.run()
    assert call.reasons == {"cancelled"} and call.ended_at - call.cancelled_at < 0.01


def test_a_failed_write_pauses_the_writing():
    world = DiskWorld(faults=1)
    world.submit(tokens(1000), max_tokens=1)
    world.run()
    assert world.library.calls["save"] <= 2
    world.store.faults = 0
    world.submit(tokens(1000), max_tokens=1, at=world.now + disk.PAUSE_AFTER_FAILURE_SECONDS)
    assert world.run().store.size == 1000 * BYTES_PER_CELL


def test_whole_states_of_a_long_conversation_are_spaced_out():
    world, prompt = DiskWorld(kind="hybrid"), tokens(1000)
    for turn in range(20):
        world.submit(prompt := prompt + tokens(30, turn), max_tokens=1)
        world.run()
    ends = [piece.end for piece in world.store.written]
    assert len(ends) <= 4 and ends[-1] > 7 / 8 * len(prompt)
