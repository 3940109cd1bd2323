"""A pytest plugin that delays actors and threads at random, so that a test with a race in it fails soon.

Run `python -m pytest -p tests.support.jitter --jitter SEED`, with `--repeat N` for one suspect.
"""

import ctypes
import random
import time

import anyio
import pytest

from callboard.actors.base import Actor
from callboard.actors.slot_dispatcher.outbox import Outbox
from callboard.engine.threads import ThreadPool

# The chance of a delay, and its longest time. Each part of the engine draws one for each test.
TEMPERS = [(0, 0), (0, 0), (1, 0.003), (0.3, 0.01), (0.03, 0.1)]
FREEZE_MICROSECONDS = 1_200_000
MEAN_MESSAGES_BEFORE_FREEZE = 12


class Delays:
    def __init__(self):
        self.begin("")

    def begin(self, seed):
        self._random, self._tempers = random.Random(seed), {}
        self._messages_before_freeze = int(self._random.expovariate(1 / MEAN_MESSAGES_BEFORE_FREEZE))

    def seconds(self, part):
        chance, longest = self._tempers.setdefault(part, self._random.choice(TEMPERS))
        return self._random.uniform(0, longest) if self._random.random() < chance else 0

    def block(self, part):
        if seconds := self.seconds(part):
            time.sleep(seconds)

    def freeze_once(self):
        """Keeps the GIL, as a long collection does, so that short timeouts run out."""
        self._messages_before_freeze -= 1
        if self._messages_before_freeze == -1:
            ctypes.PyDLL(None).usleep(FREEZE_MICROSECONDS)


delays = Delays()


def pytest_addoption(parser):
    parser.addoption("--jitter", default="0", help="the seed of the delays")
    parser.addoption("--repeat", type=int, default=1, help="run each test this often, with other delays")


def pytest_generate_tests(metafunc):
    if (count := metafunc.config.getoption("repeat")) > 1:
        metafunc.fixturenames.append("repetition")
        metafunc.parametrize("repetition", range(count))


def pytest_runtest_setup(item):
    delays.begin(item.config.getoption("jitter") + item.nodeid)


@pytest.fixture(scope="session", autouse=True)
def delayed_engines():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Actor, "run", with_late_messages(Actor.run))
        patch.setattr(Outbox, "put", with_late_steps(Outbox.put))
        patch.setattr(ThreadPool, "submit", with_late_jobs(ThreadPool.submit))
        yield


def with_late_messages(run):
    async def run_late(actor):
        receive, name = actor.inbox.receiver.receive, type(actor).__name__

        async def receive_late():
            message = await receive()
            if seconds := delays.seconds(name):
                # An alarm must not lose the message.
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(seconds)
            delays.block("loop")
            delays.freeze_once()
            return message

        actor.inbox.receiver.receive = receive_late
        await run(actor)

    return run_late


def with_late_steps(put):
    def put_late(outbox, posted):
        delays.block("decode thread")
        put(outbox, posted)

    return put_late


def with_late_jobs(submit):
    def submit_late(threads, job):
        def late_job():
            delays.block("workers")
            job()

        submit(threads, late_job)

    return submit_late
