"""The lock through which the engines of one process share the cores, the most urgent first.

Compute threads spin at a barrier after every operation, so two decodes that overlap on too few cores are both
many times slower than one after the other. Equals alternate step by step. An engine that has been passed over for
a whole ageing period counts as an equal for one quantum. An engine whose decode thread lingers in a user's function
loses the lock, since that function may be waiting for the next engine in line.
"""

import os
import threading
import time
from collections.abc import Callable

from ..backend import CoreLock, MakeWay, OtherWork
from ..machine import available_cores
from ..policy import AGED_QUANTUM_SECONDS, AGEING_PERIOD_SECONDS
from ..user_calls import call_on
from .watch import Watch

_LOOK_AGAIN_SECONDS = 0.1
_LINGER_SECONDS = 0.02


class Cores:
    def __init__(self, count: int) -> None:
        self.count = count
        self.changed = threading.Condition()
        self.holders: list[SharedCoreLock] = []
        self.line: list[SharedCoreLock] = []
        self.watch = Watch(self._make_way)

    def _make_way(self) -> None:
        for holder in self.holders.copy():
            # With twice the threads, a step that is less than half done is quicker begun again.
            if not holder.threads <= min(holder.ceiling, self.watch.limit) < 2 * holder.threads:
                holder.make_way(False)


class SharedCoreLock(CoreLock):
    """An engine keeps the lock from step to step, or less urgent work would get in between."""

    def __init__(self, ceiling: int, set_threads: Callable[[int], None], cores: Cores | None = None) -> None:
        self._cores = cores or _shared
        self.ceiling = self.threads = ceiling
        self._set_threads = set_threads
        self._holding = False
        self._thread = 0
        self._priority = 0
        self._boosted_until = 0.0
        self._left: dict[OtherWork, int] = {}
        self.make_way: MakeWay = lambda outranked: None

    @property
    def is_wanted(self) -> bool:
        return any(not self._outranks(other) for other in self._cores.line)

    def acquire(self, priority: int, make_way: MakeWay) -> None:
        self._priority, self.make_way, cores = priority, make_way, self._cores
        threads = min(self.ceiling, cores.watch.limit)
        if self._holding and threads == self.threads and not (cores.line and self.is_wanted):
            return
        with cores.changed:
            self.release()
            if threads != self.threads:
                self._set_threads(threads)
            self.threads, self.takes_every_core = threads, threads >= cores.count
            cores.line.append(self)
            self._wait_in_line()
            cores.line.remove(self)
            cores.holders.append(self)
            self._holding, self._thread = True, threading.get_native_id()
            cores.watch.report(self._thread, threads)
            cores.changed.notify_all()

    def is_helped_by(self, thread: int, threads: int) -> None:
        self._cores.watch.count(thread, threads)

    def leave_cores(self, work: OtherWork, count: int) -> None:
        if more := count - self._left.get(work, 0):
            self._cores.watch.announce(more)
            self._left[work] = count

    def release(self) -> None:
        with self._cores.changed:
            if self._holding:
                self._holding = False
                self._cores.holders.remove(self)
                self._cores.watch.report(self._thread, 0)
                self._cores.changed.notify_all()

    def _wait_in_line(self) -> None:
        cores, due = self._cores, time.monotonic() + AGEING_PERIOD_SECONDS
        while not self._may_go():
            if time.monotonic() >= due:
                # Until it has the cores, however long the step in its way is.
                self._boosted_until = float("inf")
            for holder in cores.holders:
                if not holder._outranks(self):
                    holder.make_way(self._outranks(holder))
            calls = [(holder, call) for holder in cores.holders if (call := call_on(holder._thread))]
            lingering = [
                holder for holder, call in calls if call.seconds(time.monotonic()) >= _LINGER_SECONDS
            ]
            for holder in lingering:
                holder.release()
            if not lingering:
                # Boosts end and limits change with no one to say so.
                cores.changed.wait(_LINGER_SECONDS if calls else _LOOK_AGAIN_SECONDS)
        self._boosted_until = min(self._boosted_until, time.monotonic() + AGED_QUANTUM_SECONDS)

    def _may_go(self) -> bool:
        cores = self._cores
        first = next(each for each in cores.line if not any(other._outranks(each) for other in cores.line))
        taken = sum(holder.threads for holder in cores.holders)
        return first is self and (not taken or taken + self.threads <= min(cores.count, cores.watch.limit))

    def _outranks(self, other: "SharedCoreLock") -> bool:
        return self._priority < other._priority and other._boosted_until <= time.monotonic()


def _start_afresh() -> None:
    """A forked child inherits neither the threads that hold the cores, nor the one that watches them."""
    global _shared
    _shared = Cores(available_cores())


_shared = Cores(available_cores())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
