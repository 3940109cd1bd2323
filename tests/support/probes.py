"""Ways to watch a real engine's decodes, and to stop it at an exact point."""

import math
import random
import threading
import time
from collections import namedtuple

import anyio

from callboard import Engine
from callboard.engine.messages import Tick
from callboard.protocols import Done, Failed, Finished

PATIENCE = 60
Decode = namedtuple("Decode", "rows outcome")


def exact_engine(path, **settings):
    """With float32 weights and cache, the shape of a batch changes logits only by rounding."""
    return Engine(path, **{"threads": 1, "cache_type": "f32", "slots": 4, "ctx_size": 2048, **settings})


def stepper_of(engine):
    return engine._system.actors.slot_dispatcher.thread.runtime.stepper


def admission_of(engine):
    return engine._system.actors.ingress.admission


def expire_timeouts(engine):
    """A timeout that is short enough to wait for may run out before a test has got to its point."""
    actors = engine._system.actors
    for actor, deadlines in (
        (actors.ingress, actors.ingress.admission._preparing_until),
        (actors.task_queue, actors.task_queue._backlog._deadlines),
    ):
        for serial in deadlines.take_due(math.inf):
            # A little ahead, so that the actor's own alarm has to ring.
            deadlines.set(serial, time.monotonic() + 0.05)
        actor.inbox.send(Tick())


def letters(count, seed=0):
    """Token ids of printable bytes, valid in every test model."""
    return random.Random(seed).choices(range(97, 123), k=count)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.001)


def wait_until(condition, seconds=PATIENCE):
    """For tests that have no event loop."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


async def gather(*calls):
    """Runs coroutines together. Returns each one's result or exception."""
    results = [None] * len(calls)

    async def run(index, call):
        try:
            results[index] = await call
        except Exception as error:
            results[index] = error

    with anyio.fail_after(3 * PATIENCE):
        async with anyio.create_task_group() as tasks:
            for index, call in enumerate(calls):
                tasks.start_soon(run, index, call)
    return results


async def events_until_ended(channel, *ids):
    """Each request's events, up to its last."""
    events, waiting = {id: [] for id in ids}, set(ids)
    with anyio.fail_after(PATIENCE):
        while waiting:
            event = await channel.receive()
            events.setdefault(getattr(event, "id", None), []).append(event)
            if isinstance(event, Done | Failed):
                waiting.discard(event.id)
    return events


def endings(events):
    return sorted((event.index, event.finish_reason) for event in events if isinstance(event, Finished))


async def assert_at_rest(engine):
    """Each actor hears of an ending in its own time."""
    await until(
        lambda: engine.status().phase == "idle" and not engine._system.actors.ingress.admission.requests
    )
    await until(lambda: all(slot.state == "idle" for slot in engine.status().slots))
    await until(lambda: (engine.status().queue, engine.status().paused) == (0, 0))
    await until(lambda: not (engine.status().cache.active or stepper_of(engine).roster.tasks))


class Stop:
    """Holds another thread just before or after the first call of `owner.name` for which `when` is true."""

    def __init__(self, owner, name, when=lambda *arguments: True, after=False):
        self._reached, self._resumed = threading.Event(), threading.Event()
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            chosen = not self._reached.is_set() and when(*arguments)
            if chosen and not after:
                self._wait()
            result = original(*arguments, **options)
            if chosen and after:
                self._wait()
            return result

        setattr(owner, name, wrapper)

    def _wait(self):
        self._reached.set()
        self._resumed.wait(PATIENCE)

    async def reached(self):
        await until(self._reached.is_set)

    def resume(self):
        self._resumed.set()


def record_decodes(engine):
    backend, decodes = stepper_of(engine).backend, []
    original = backend.decode

    def decode(rows):
        outcome, seconds = original(rows)
        decodes.append(Decode(list(rows), outcome))
        return outcome, seconds

    backend.decode = decode
    return decodes


def computed_tokens(decodes):
    return sum(len(row.tokens) for decode in decodes if decode.outcome == "ok" for row in decode.rows)
