"""Images and adapters under the real scheduler: random scenarios, then what each should feel like."""

from collections import Counter
from itertools import pairwise

import pytest

from callboard.engine.step import encoding
from callboard.engine.tasks import CacheKey, Task
from callboard.protocols.events import Progress
from tests.simulation.checks import Violation
from tests.simulation.keyed import DAMAGED, KeyedRequest, KeyedWorld, scenario
from tests.simulation.scripting import cached, keep_submitting, text

SEEDS = range(120)


def run_seeds():
    reached = Counter()
    for seed in SEEDS:
        if world := scenario(seed):
            try:
                world.run(10_000)
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
            reached["switch"] += world.adapters.switches > 2
            reached["encoded"] += bool(world.encoder.finished)
            reached["dropped"] += world.encoder.begun != world.encoder.finished
            reached["failed"] += (DAMAGED, 0) in world.encoder.begun
            reached["cached rows"] += any(
                call.request.slices and cached(call) > call.request.slices[0].start
                for call in world.calls.values()
            )
    return reached


def test_no_seed_breaks_a_rule():
    assert min(run_seeds().values()) >= 3


def test_the_rules_catch_cells_shared_across_adapters(monkeypatch):
    monkeypatch.setattr(
        Task, "cache_key", property(lambda task: CacheKey(task.cache_salt if task.cache_prompt else task.id))
    )
    with pytest.raises(Violation, match="adapters"):
        run_seeds()


def test_the_rules_catch_one_slice_taken_for_another(monkeypatch):
    monkeypatch.setattr(encoding, "_key", lambda task, part: encoding.SliceKey("", "", part.image.digest, 0))
    with pytest.raises(Violation, match="vectors"):
        run_seeds()


def image(name="cat", slices=3, before=None, **options):
    before = before or text(4)
    return KeyedRequest(before + text(65 * slices + 10), **options).show(name, len(before), slices)


def steps_of(world, call):
    return [step for step in world.steps if any(part.job == call.id for part in step.parts)]


def worst_gap(world, call):
    ends = [step.started + step.seconds for step in steps_of(world, call)]
    return max(later - earlier for earlier, later in pairwise(ends))


@pytest.mark.parametrize("priority", [-5, 0, 5])
def test_a_stream_goes_on_beside_an_image(priority):
    world = KeyedWorld(slice_seconds=1)
    stream = world.submit(text(8), max_tokens=200)
    seen = world.submit(image(at=0.2, priority=priority))
    world.run()
    assert worst_gap(world, stream) < 0.35
    assert (seen.wait < 1.25 * 3 * 1.2) == (priority <= 0)


def test_an_urgent_stream_keeps_most_of_its_speed():
    alone, world = KeyedWorld(), KeyedWorld()
    streams = [each.submit(text(8), max_tokens=300, priority=-1) for each in (alone, world)]
    seen = world.submit(image())
    alone.run(), world.run()
    assert streams[1].ended_at < 1.4 * streams[0].ended_at
    assert steps_of(world, seen)[0].started < 0.5


def test_a_cancel_or_a_deadline_ends_encoding_within_a_step():
    world = KeyedWorld()
    cancelled = world.submit(image("cat", cancel_after=1))
    expired = world.submit(image("dog", at=2, timeout=1))
    world.run()
    assert (cancelled.reasons, expired.reasons) == ({"cancelled"}, {"timeout"})
    assert cancelled.ended_at < 1.15 and expired.ended_at < 3.15
    assert not world.encoder.finished


def test_an_image_is_encoded_once_for_each_salt():
    world = KeyedWorld()
    first = world.submit(image(n=3))
    world.submit(image(at=1, adapter="a"))
    follow_up = KeyedRequest(first.request.prompt + text(9), at=20, slices=first.request.slices)
    again, _ = world.submit(follow_up), world.submit(image(at=30))
    world.submit(image(at=40, cache_salt="other", slices=1))
    world.run()
    assert world.encoder.begun == {("cat", 0): 2, ("cat", 1): 1, ("cat", 2): 1}
    assert cached(again) >= len(first.request.prompt)


def test_a_slice_outlives_the_caller_that_began_it():
    world = KeyedWorld()
    world.submit(image(slices=1, cancel_after=2))
    other = world.submit(image(slices=1, at=1))
    world.run()
    assert world.encoder.begun == {("cat", 0): 1} and other.first_token_at < 3


def test_an_urgent_image_displaces_a_slice_and_an_equal_one_waits_for_it():
    for priority, latest in ((-1, 4), (0, 6)):
        world = KeyedWorld()
        world.submit(image("cat", slices=6))
        small = world.submit(image("dog", slices=1, at=1, priority=priority))
        world.run()
        assert small.first_token_at < latest
        assert world.encoder.begun["cat", 0] == 1 - priority


def test_urgent_images_do_not_starve_another():
    world = KeyedWorld(slice_seconds=0.5)
    slow, names = world.submit(image("owl", priority=5)), iter(range(1000))

    def again():
        if not slow.settled:
            world.submit(image(str(next(names)), slices=1, at=world.now), then=again)

    again(), again()
    world.run()
    assert slow.wait < 60


def test_short_text_does_not_wait_for_an_image():
    world = KeyedWorld()
    world.submit(image())
    short = world.submit(text(20), at=1)
    world.run()
    assert short.wait < 0.25


def test_progress_follows_the_slices_and_the_slot_says_encoding():
    world, processed, states = KeyedWorld(), [], set()
    call, on_event, after_step = (
        world.submit(image(progress=True)),
        world.checker.on_event,
        world.checker.after_step,
    )

    def note_event(call, event):
        processed.extend([event.processed] if isinstance(event, Progress) else [])
        on_event(call, event)

    def note_state(posted, unread):
        states.add(posted.slots[0].state)
        after_step(posted, unread)

    world.checker.on_event, world.checker.after_step = note_event, note_state
    world.run()
    assert {part.end for part in call.request.slices} <= set(processed)
    assert states == {"encoding", "prefill", "generating", "idle"}


def test_adapters_take_turns_in_runs_that_pay_for_the_switch():
    world = KeyedWorld(slots=6)
    calls = [world.submit(text(8), max_tokens=200, adapter=name) for name in ("a", "b", None) * 2]
    world.run()
    assert 0.03 < world.adapters.switches * world.adapters.switch_seconds / world.now < 0.1
    assert max(worst_gap(world, call) for call in calls) < 0.5
    assert max(call.ended_at for call in calls) < 1.1 * min(call.ended_at for call in calls)
    assert Counter(len(step.parts) for step in world.steps).most_common(1)[0][0] == 2


def test_an_urgent_adapter_gets_most_steps_and_the_rest_go_on():
    world = KeyedWorld()
    slow = world.submit(text(8), max_tokens=600, adapter="a")
    urgent = world.submit(text(8), max_tokens=400, adapter="b", priority=-1, at=1.01)
    world.run()
    during = [step for step in steps_of(world, slow) if urgent.request.at < step.started < urgent.ended_at]
    assert urgent.wait < 0.06
    assert 0.15 < len(during) / 400 < 0.25 and worst_gap(world, slow) < 1.2


def test_arrivals_on_new_adapters_do_not_starve_a_stream():
    world = KeyedWorld()
    stream = world.submit(text(8), max_tokens=200)
    for name in "abc":
        keep_submitting(world, lambda: stream.settled, lambda: text(8), adapter=name)
    world.run()
    assert worst_gap(world, stream) < 0.6


def test_a_long_prompt_on_another_adapter_is_cut_for_a_stream():
    world = KeyedWorld()
    stream = world.submit(text(8), max_tokens=800, adapter="a")
    long = world.submit(text(1500), at=0.5)
    world.run()
    assert long.ended_at < stream.ended_at and worst_gap(world, stream) < 0.6
