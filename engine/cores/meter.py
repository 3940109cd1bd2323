"""Reads from the operating system who has used the cores."""

import os
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from .contention import Load


class _Reading(NamedTuple):
    time: float
    cpus: int
    unused: float
    niced: float
    threads: dict[int, float]


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


class Meter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cpus = usable_cpus()
        self._last = self._read()

    def load(self, asked_seconds: float, teams: Mapping[int, int]) -> Load:
        """The load since the last call. `teams` has each decode thread's native id, with its number of threads."""
        before, now = self._last, self._read()
        self._last, seconds = now, max(now.time - before.time, 1e-3)
        used = {thread: total - before.threads.get(thread, 0.0) for thread, total in now.threads.items()}
        # The library does not name its threads. They are the busiest of those that Python did not start.
        pythons = {thread.native_id for thread in threading.enumerate()}
        native = sorted((spent for thread, spent in used.items() if thread not in pythons), reverse=True)
        ours = sum(used.get(thread, 0.0) for thread in teams) + sum(
            native[: sum(teams.values()) - len(teams)]
        )
        # A sandbox such as gVisor counts nothing for the cores, and shows only this process's threads.
        busy = now.cpus * seconds - (now.unused - before.unused) if now.unused else sum(used.values())
        others = max(0.0, busy - ours)
        niced = min(others, now.niced - before.niced)
        return Load(seconds, asked_seconds / seconds, ours / seconds, others / seconds, niced / seconds)

    def _read(self) -> _Reading:
        every = psutil.cpu_times(percpu=True)
        # A container may number the cores that it shows otherwise than its affinity mask does.
        ours = every if len(every) <= self._cpus[-1] else [every[cpu] for cpu in self._cpus]
        return _Reading(
            time.monotonic(),
            min(len(ours), len(self._cpus)),
            sum(getattr(cpu, state, 0.0) for cpu in ours for state in ("idle", "iowait", "steal")),
            sum(getattr(cpu, "nice", 0.0) for cpu in ours),
            {thread.id: thread.user_time + thread.system_time for thread in self._process.threads()},
        )
