"""The size of chunks on different machines, and the time of masks, in the simulation."""

from collections import Counter
from itertools import count, pairwise

import pytest

from tests.simulation.machine import step_seconds
from tests.simulation.requests import Writer
from tests.simulation.scripting import aborts, text
from tests.simulation.world import World


def size_and_depth(rows):
    return sum(len(row.tokens) + row.filler for row in rows), max(row.start for row in rows)


def large_model(rows, efficient_batch):
    """Near the start small batches look cheap. At depth they cost over twice as much."""
    tokens, depth = size_and_depth(rows)
    return 0.05 + tokens * (0.03 + depth * (5e-6 if tokens >= efficient_batch else 5e-5))


def partial_offload(rows, efficient_batch):
    """From 32 tokens on, the weights are uploaded for every batch."""
    tokens, _ = size_and_depth(rows)
    return 0.05 + 0.05 * tokens if tokens < 32 else 1.5 + 0.0005 * tokens


def fast_gpu(rows, efficient_batch):
    return 0.008 + 0.00005 * size_and_depth(rows)[0]


def flat_and_slow(rows, efficient_batch):
    return 0.2 * size_and_depth(rows)[0]


def stalls_once(at_step):
    steps = count()
    return lambda *batch: step_seconds(*batch) + 8 * (next(steps) == at_step)


def chunks(world, call):
    decodes = [decode for decode in world.decodes if call in decode.calls and decode.outcome == "ok"]
    return [len(decode.rows[decode.calls.index(call)].tokens) for decode in decodes]


def share_by_size(world, calls):
    tokens = Counter()
    for size in (size for call in calls for size in chunks(world, call)):
        # A stream takes a token of a full batch.
        tokens[size + size % 2] += size
    return {size: total / tokens.total() for size, total in tokens.items()}


def prompts_beside_a_stream(prompts=4, **config):
    world, calls = World(cells=16384, **config), []
    stream = world.submit(text(10), max_tokens=8000)

    def next_prompt():
        if len(calls) < prompts:
            calls.append(world.submit(text(2000), max_tokens=1, then=next_prompt))
        else:
            world.cancel(stream)

    world.schedule(1, next_prompt)
    return world.run(), calls


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({}, 64),
        ({"curve": large_model}, 64),
        ({"curve": large_model, "kind": "hybrid"}, 64),
        ({"curve": partial_offload, "gpu": True}, 512),
        ({"curve": fast_gpu, "gpu": True}, 512),
        ({"curve": flat_and_slow}, 16),
    ],
    ids=["small", "large", "large hybrid", "partial offload", "fast GPU", "no kernel to suit"],
)
def test_beside_a_stream_it_finds_the_right_size(config, size):
    world, calls = prompts_beside_a_stream(**config)
    shares = share_by_size(world, calls[1:])
    assert sum(share for found, share in shares.items() if 0.9 * size <= found <= size) > 0.7, shares


@pytest.mark.parametrize("at_step", range(5))
@pytest.mark.parametrize("gpu", [False, True])
def test_one_stall_is_forgotten(at_step, gpu):
    def later_prompts(curve):
        world = World(curve=curve, gpu=gpu, cells=16384)
        return [world.submit(text(2000), max_tokens=1) and world.run().now for _ in range(3)]

    stalled, steady = later_prompts(stalls_once(at_step)), later_prompts(step_seconds)
    assert stalled[2] - stalled[0] < 1.05 * (steady[2] - steady[0])


@pytest.mark.parametrize("curve", [step_seconds, large_model, partial_offload])
def test_a_lone_prompt_takes_whole_batches(curve):
    world = World(curve=curve)
    call = world.submit(text(1500), max_tokens=1)
    assert chunks(world.run(), call) == [476, 512, 512]


def test_aborts_lose_a_bounded_share_of_a_lone_prompt():
    world = World(curve=large_model)
    long = world.submit(text(3000), max_tokens=1)
    shorts = [world.submit(text(5), max_tokens=1, at=time) for time in range(10, 100, 13)]
    world.run()
    assert aborts(world) >= 4
    assert max(call.wait for call in shorts) < 3
    assert long.computed < 1.7 * 3000


def test_a_cached_conversation_does_not_sit_out_a_long_chunk():
    world, conversation = World(curve=large_model, cells=8192), text(2000)
    world.submit(conversation, max_tokens=1)
    now = world.run().now
    world.submit(text(2000), max_tokens=1)
    turn = world.submit(conversation + text(4), max_tokens=1, at=now + 2)
    world.run()
    assert turn.wait < 2


@pytest.mark.parametrize(("depth", "filler"), [(100, 0), (2000, 16)])
def test_a_short_turn_is_filled_only_where_that_is_cheaper(depth, filler):
    world, conversation = World(), text(depth)
    world.submit(conversation, max_tokens=1)
    world.run()
    turn = world.submit(conversation + text(48), max_tokens=4)
    first = next(decode for decode in world.run().decodes if turn in decode.calls)
    assert [(len(row.tokens), row.filler) for row in first.rows] == [(48, filler)]


def test_filling_stops_when_it_proves_dearer():
    def no_tiles(rows, efficient_batch):
        return step_seconds(rows, 10**6)

    world, conversation = World(curve=no_tiles), text(2000)
    for _ in range(6):
        conversation = conversation + text(40)
        world.submit(conversation, max_tokens=8)
        world.run()
    assert sum(row.filler > 0 for decode in world.decodes for row in decode.rows) <= 1


def slow_down_groups(monkeypatch, world, seconds):
    sample = Writer.sample

    def costly(writer, row):
        if any(
            each.writer is writer and each.parent.task.n > 1
            for each in world.stepper.roster.in_slots.values()
        ):
            world.pass_time(world.now + seconds)
        return sample(writer, row)

    monkeypatch.setattr(Writer, "sample", costly)
    monkeypatch.setattr(world.checker, "_check_streams", lambda *arguments: None)


@pytest.mark.parametrize("priority", [0, 10])
def test_costly_masks_slow_their_own_request(monkeypatch, priority):
    world = World(slots=8)
    slow_down_groups(monkeypatch, world, 0.13)
    group = world.submit(text(10), n=7, max_tokens=30, priority=priority)
    stream = world.submit(text(10), max_tokens=60, at=3)
    world.run()
    times = [decode.started for decode in world.decodes if stream in decode.calls]
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.3
    assert group.reasons == {"length"}


@pytest.mark.parametrize("seconds", [0.01, 0.04])
def test_less_urgent_masks_cost_a_stream_little_of_its_pace(monkeypatch, seconds):
    world = World(slots=8)
    slow_down_groups(monkeypatch, world, seconds)
    group = world.submit(text(10), n=7, max_tokens=100, priority=10)
    stream = world.submit(text(10), max_tokens=60, at=1)
    world.run()
    assert (stream.ended_at - stream.first_token_at) / 60 < world.config.step_budget / 2
    assert group.reasons == {"length"} and group.ended_at > stream.ended_at


def test_a_prompt_that_was_aborted_and_paused_resumes_with_short_steps():
    world = World(curve=large_model, slots=1)
    world.submit(text(3000), max_tokens=1, priority=10)
    urgent = [world.submit(text(5), max_tokens=1, priority=-10, at=time) for time in (2, 4)]
    world.run()
    assert max(call.wait for call in urgent) < 3


def cheap_in_bulk(rows, efficient_batch):
    return 0.01 + 0.02 * size_and_depth(rows)[0] ** 0.6


def test_arrivals_of_equal_priority_leave_a_prompt_its_cheap_chunks():
    def prompt_ends(priority):
        world = World(curve=cheap_in_bulk)
        long = world.submit(text(2000), max_tokens=1)
        for number in range(1, 50):
            world.submit(text(3), max_tokens=1, priority=priority, at=0.3 * number)
        assert aborts(world.run())
        return long.ended_at

    assert prompt_ends(priority=0) < 0.8 * prompt_ends(priority=-1)


@pytest.mark.parametrize("period", [0.2, 0.3, 0.7])
def test_no_longer_chunk_is_tried_in_a_step_that_equals_cannot_abort(period):
    world = World(cells=16384, slots=8)
    world.submit(text(4000), max_tokens=1)
    shorts = [world.submit(text(3), max_tokens=1, at=2 + number * period) for number in range(30)]
    world.run()
    assert max(call.wait for call in shorts) < 1


def test_the_chunk_after_an_urgent_abort_is_small_even_where_large_ones_are_cheaper():
    world = World(curve=cheap_in_bulk)
    long = world.submit(text(4000), max_tokens=1, priority=10)
    urgent = [world.submit(text(2), max_tokens=1, at=2 + number / 5) for number in range(20)]
    world.run()
    assert max(call.wait for call in urgent) < 0.2 and long.reasons == {"length"}


def test_a_stream_that_sits_a_step_out_is_not_kept_waiting_by_a_long_chunk(monkeypatch):
    world, sample = World(curve=large_model), Writer.sample

    def costly(writer, row):
        world.pass_time(world.now + 0.13)
        return sample(writer, row)

    monkeypatch.setattr(Writer, "sample", costly)
    monkeypatch.setattr(world.checker, "_check_streams", lambda *arguments: None)
    world.submit(text(10), max_tokens=80)
    long = world.submit(text(3000), max_tokens=1, at=3)
    assert max(chunks(world.run(), long)) <= 128
