"""Engines on the same cores, and the meter that watches them."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from callboard.engine.cores import lock
from callboard.engine.cores import meter as metering
from callboard.engine.cores.lock import Cores, SharedCoreLock
from callboard.engine.cores.meter import Meter


def nothing(*arguments):
    pass


def unwatched(count):
    """The cores of a machine of this size, whose limit stays where the test puts it."""
    cores = Cores(count)
    cores.watch._cpus = cores.watch._limit.value = count
    cores.watch.report = nothing
    return cores


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def queue_up(cores, priority, order):
    def work():
        engine = SharedCoreLock(1, nothing, cores)
        engine.acquire(priority, nothing)
        order.append(priority)
        engine.release()

    waiting = len(cores.line)
    (thread := threading.Thread(target=work, daemon=True)).start()
    until(lambda: len(cores.line) > waiting)
    return thread


def test_the_most_urgent_engine_goes_next_and_less_urgent_ones_do_not_get_between_steps(monkeypatch):
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=lambda: 0.0))
    cores, order, outranked = Cores(1), [], set()
    holder = SharedCoreLock(1, nothing, cores)
    holder.acquire(0, outranked.add)
    threads = [queue_up(cores, 5, order)]
    holder.acquire(0, outranked.add)
    assert (order, holder.is_wanted, outranked) == ([], False, set())
    threads.append(queue_up(cores, 0, order))
    until(lambda: outranked == {False})
    threads.append(queue_up(cores, -1, order))
    until(lambda: True in outranked)
    holder.acquire(0, nothing)
    assert order == [-1, 0]
    holder.release()
    for thread in threads:
        thread.join()
    assert order == [-1, 0, 5]


@pytest.mark.parametrize(("priority", "share"), [(0, 1 / 2), (10, 1 / 6)])
def test_engines_share_the_seconds_and_not_the_steps(monkeypatch, priority, share):
    clock, spent, cores = SimpleNamespace(now=0.0), Counter(), unwatched(1)
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work(name, priority, seconds):
        engine = SharedCoreLock(1, nothing, cores)
        while clock.now < 60:
            engine.acquire(priority, nothing, seconds)
            until(lambda: cores.line or clock.now >= 60)
            clock.now += seconds
            spent[name] += seconds
        engine.release()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, ("chat", "bulk"), (0, priority), (0.05, 0.5)))
    assert spent["bulk"] / spent.total() == pytest.approx(share, abs=0.02)


def test_threads_follow_the_limit_up_to_the_ceiling():
    cores, counts = unwatched(8), []
    engine = SharedCoreLock(4, counts.append, cores)
    for limit in (8, 2, 2, 8):
        cores.watch._limit.value = limit
        engine.acquire(0, nothing)
    assert counts == [2, 4]


def test_the_meter_tells_our_threads_from_the_hosts():
    def spin():
        began = time.thread_time()
        while time.thread_time() - began < 0.1:
            pass

    meter = Meter()
    spin()
    ours = meter.load(0.1, {threading.get_native_id(): 1})
    with ThreadPoolExecutor(1) as pool:
        idle_thread = pool.submit(threading.get_native_id).result()
        spin()
        hosts = meter.load(0.0, {idle_thread: 1})
    assert ours.ours * ours.seconds > 0.05
    assert hosts.ours * hosts.seconds < 0.05
    assert hosts.others > 0


def test_a_step_is_asked_to_end_when_it_has_too_many_threads_or_far_too_few():
    cores, asked = unwatched(8), []
    cores.watch._limit.value = 2
    SharedCoreLock(8, nothing, cores).acquire(0, lambda outranked: asked.append(cores.watch.limit))
    for limit in (1, 2, 3, 8):
        cores.watch._limit.value = limit
        cores._make_way()
    assert asked == [1, 8]


@pytest.mark.parametrize(("shown", "idle"), [(64, lambda: 0.0), (4, time.monotonic)], ids=["gVisor", "lxcfs"])
def test_cores_that_the_system_does_not_count_are_not_taken_for_busy(monkeypatch, shown, idle):
    monkeypatch.setattr(metering, "usable_cpus", lambda: list(range(64)))
    monkeypatch.setattr(metering.psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=idle())] * shown)
    meter = Meter()
    time.sleep(0.1)
    assert meter.load(0.0, {}).others < 8


def test_cores_that_other_work_needs_are_left_from_the_next_step_on_by_every_engine():
    cores = unwatched(4)
    busy, other = SharedCoreLock(4, nothing, cores), SharedCoreLock(4, nothing, cores)
    threads = []
    for work, count in (
        ("preparation", 2),
        ("deferrals", 1),
        ("preparation", 9),
        ("preparation", 0),
        ("deferrals", 0),
    ):
        busy.leave_cores(work, count)
        other.acquire(0, nothing)
        threads.append(other.threads)
    assert threads == [2, 1, 1, 3, 4]
