"""The lock through which the engines of one process share the cores.

Compute threads spin at a barrier after every operation, so two decodes that overlap on too few cores are both
many times slower than one after the other. The lock's seconds are shared by the one rule (`engine/fair.py`), with each
engine as a tenant at the priority of its most urgent work. An engine whose decode thread lingers in a user's function
loses the lock, since that function may be waiting for the next engine in line.
"""

import os
import threading
import time
from collections.abc import Callable
from itertools import count

from ..backend import CoreLock, MakeWay, OtherWork
from ..fair import IDLE_PRIORITY, FairShares, Flow
from ..machine import available_cores
from ..user_calls import call_on
from .watch import Watch

_numbers = count()
_LOOK_AGAIN_SECONDS = 0.1
_LINGER_SECONDS = 0.02
_USUAL_STEP_SECONDS = 0.1


class Cores:
    def __init__(self, count: int) -> None:
        self.count = count
        self.changed = threading.Condition()
        self.holders: list[SharedCoreLock] = []
        self.line: list[SharedCoreLock] = []
        self.watch = Watch(self._make_way)
        self.shares = FairShares(_USUAL_STEP_SECONDS)
        self._charged_until = 0.0

    def charge(self) -> None:
        """Call it before any change in who holds or waits."""
        before, self._charged_until = self._charged_until, time.monotonic()
        for holder in self.holders:
            self.shares.charge(holder.flow, self._charged_until - before)

    def first_of(self, locks: "list[SharedCoreLock]") -> "SharedCoreLock":
        return next(each for flow in self.shares.order() for each in locks if each.flow == flow)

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
        self._on_credit = False
        self.flow = Flow(0, next(_numbers))
        self._left: dict[OtherWork, int] = {}
        self.make_way: MakeWay = lambda outranked: None

    @property
    def is_wanted(self) -> bool:
        return any(other.flow.priority <= self.flow.priority for other in self._cores.line)

    def acquire(self, priority: int, make_way: MakeWay, seconds: float = 0.0) -> bool:
        self.make_way, cores = make_way, self._cores
        threads = min(self.ceiling, cores.watch.limit)
        is_unchanged = threads == self.threads and priority == self.flow.priority
        if self._holding and is_unchanged and not (cores.line or self._on_credit):
            return True
        with cores.changed:
            cores.charge()
            if not is_unchanged:
                self.release()
            if threads != self.threads:
                self._set_threads(threads)
            self.threads, self.takes_every_core = threads, threads >= cores.count
            self.flow = self.flow._replace(priority=priority)
            cores.shares.wait(self.flow)
            cores.shares.affords(priority, seconds)
            if not (self._holding and cores.first_of([self, *cores.line]) is self):
                self._wait_in_line()
            self._on_credit = priority != cores.shares.most_urgent
            return self._holding

    def is_helped_by(self, thread: int, threads: int) -> None:
        self._cores.watch.count(thread, threads)

    def leave_cores(self, work: OtherWork, count: int) -> None:
        if more := count - self._left.get(work, 0):
            self._cores.watch.announce(more)
            self._left[work] = count

    def release(self) -> None:
        with self._cores.changed:
            if self._holding:
                self._let_go()
                self._cores.shares.leave(self.flow)

    def _let_go(self) -> None:
        self._cores.charge()
        self._holding = False
        self._cores.holders.remove(self)
        self._cores.watch.report(self._thread, 0)
        self._cores.changed.notify_all()

    def _wait_in_line(self) -> None:
        cores = self._cores
        if self._holding:
            self._let_go()
        cores.line.append(self)
        while not self._may_go():
            if self.flow.priority == IDLE_PRIORITY:
                cores.line.remove(self)
                cores.shares.leave(self.flow)
                return
            for holder in cores.holders:
                if holder.flow.priority >= self.flow.priority and not holder._on_credit:
                    holder.make_way(holder.flow.priority > self.flow.priority)
            calls = [(holder, call) for holder in cores.holders if (call := call_on(holder._thread))]
            lingering = [
                holder for holder, call in calls if call.seconds(time.monotonic()) >= _LINGER_SECONDS
            ]
            for holder in lingering:
                holder.release()
            if not lingering:
                # The limit on threads changes with no one to say so.
                cores.changed.wait(_LINGER_SECONDS if calls else _LOOK_AGAIN_SECONDS)
        cores.charge()
        cores.line.remove(self)
        cores.holders.append(self)
        self._holding, self._thread = True, threading.get_native_id()
        cores.watch.report(self._thread, self.threads)
        cores.changed.notify_all()

    def _may_go(self) -> bool:
        cores = self._cores
        taken = sum(holder.threads for holder in cores.holders)
        has_room = not taken or taken + self.threads <= min(cores.count, cores.watch.limit)
        return has_room and cores.first_of(cores.line) is self


def _start_afresh() -> None:
    """A forked child inherits neither the threads that hold the cores, nor the one that watches them."""
    global _shared
    _shared = Cores(available_cores())


_shared = Cores(available_cores())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
