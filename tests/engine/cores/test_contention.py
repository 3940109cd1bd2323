"""The limit on compute threads, on a simulated machine whose scheduler is fair."""

from random import Random

import pytest

from callboard.engine.cores.contention import Load, ThreadLimit
from callboard.engine.cores.watch import INTERVAL_SECONDS

CORES = [2, 4, 8, 16, 64]


def speed(threads, cores, busy):
    """Threads that outnumber the cores wait for each other's time slices."""
    share = min(1, cores / (threads + busy))
    return threads**0.8 * share * (0.25 if share < 1 and threads > 1 else 1)


def run(limit, cores, busy, seconds, niced=False, gives_way=False):
    random, counts = Random(cores + busy), []
    for _ in range(round(seconds / INTERVAL_SECONDS)):
        threads = limit.value
        share = 1 if gives_way else min(1, cores / (threads + busy))
        others = min(busy * share, cores - threads * share)
        noise = random.uniform(0, 0.2) + (random.random() < 0.02)
        limit.observe(Load(INTERVAL_SECONDS, threads, threads * share, others + noise, others * niced))
        counts.append(threads)
    return counts


@pytest.mark.parametrize("cores", CORES)
def test_a_quiet_machine_keeps_every_thread(cores):
    counts = run(ThreadLimit(cores), cores, 0, 60)
    assert counts.count(cores) > 0.99 * len(counts)


@pytest.mark.parametrize("niced", [False, True])
@pytest.mark.parametrize("cores", CORES)
def test_it_follows_any_steady_load_there_and_back(cores, niced):
    for busy in {1, cores // 2, cores - 1, cores}:
        limit, fitting = ThreadLimit(cores), max(1, cores - busy)
        assert run(limit, cores, busy, 1, niced)[-1] <= fitting
        speeds = [speed(threads, cores, busy) for threads in run(limit, cores, busy, 120, niced)]
        best = max(speed(threads, cores, busy) for threads in range(1, max(2, fitting + 1)))
        assert sum(speeds) / len(speeds) >= 0.85 * best
        assert run(limit, cores, 0, 2)[-1] == cores


@pytest.mark.parametrize("cores", CORES)
def test_work_that_gives_way_does_not_keep_the_cores(cores):
    limit = ThreadLimit(cores)
    run(limit, cores, cores, 2)
    assert run(limit, cores, cores, 4, niced=True, gives_way=True)[-1] == cores
