"""Work for one choice that would hold up every other stream, such as a mask that takes a second.

It is done on another thread, and the choice sits out the steps meanwhile. A chore cannot be interrupted, so it waits
only for those that are as urgent as itself, and a quick one for no costly one.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..tasks import Work
from .sequence import Sequence

MAX_AT_ONCE = 8
# Handing over anything quicker would cost about as much as it saves.
_LEAST_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class Chore:
    sequence: Sequence
    work: Work
    costly: bool
    """Whether its choice's last chore was slow."""
    result: object = None
    seconds: float | None = None
    """What it took, once it is done."""

    @property
    def priority(self) -> int:
        return self.sequence.parent.job.priority

    @property
    def tenant(self) -> str:
        return self.sequence.parent.task.tenant


class Chores:
    """`take` and `finish` are for the threads that do the work. The rest is the decode thread's."""

    def __init__(self, step_budget: float, wake: Callable[[], None]) -> None:
        self.slow_seconds = max(_LEAST_SECONDS, step_budget / 2)
        self.call_worker: Callable[[], None] = lambda: None
        """Has a thread take chores until there is none for it. Whoever drives the stepper sets it."""
        self.open: dict[Sequence, Chore] = {}
        self._wake = wake
        self._lock = threading.Lock()
        self._untaken: list[Chore] = []
        self._running: list[Chore] = []

    @property
    def cores_needed(self) -> int:
        """A quick chore is over sooner than a step, and costly ones of one priority run in turn."""
        return len({chore.priority for chore in self.open.values() if chore.costly}) if self.open else 0

    def add(self, sequence: Sequence, work: Work) -> None:
        """Until it is collected, the sequence's writer is another thread's."""
        chore = self.open[sequence] = Chore(sequence, work, sequence.chore_seconds > self.slow_seconds)
        with self._lock:
            self._untaken.append(chore)
        self._call_if_needed()

    def collect(self) -> list[Chore]:
        """Closes the chores that are done."""
        done = [chore for chore in self.open.values() if chore.seconds is not None]
        for chore in done:
            del self.open[chore.sequence]
            chore.sequence.chore_seconds = chore.seconds or 0.0
        # Ageing may have changed who has to wait.
        self._call_if_needed()
        return done

    def forget_ended(self) -> None:
        self.open = {sequence: chore for sequence, chore in self.open.items() if sequence.state != "ended"}
        with self._lock:
            self._untaken = [chore for chore in self._untaken if chore.sequence in self.open]

    def take(self) -> Chore | None:
        """The most urgent that may start. Among equals tenants take turns, each with its oldest."""
        with self._lock:
            chore = min(filter(self._may_start, self._untaken), key=lambda each: each.priority, default=None)
            if chore:
                self._untaken.remove(chore)
                self._running.append(chore)
        self._call_if_needed()
        return chore

    def finish(self, chore: Chore, seconds: float) -> None:
        with self._lock:
            self._running.remove(chore)
            self._untaken.sort(key=lambda each: each.tenant == chore.tenant)
        chore.seconds = seconds
        self._wake()

    def _call_if_needed(self) -> None:
        with self._lock:
            needed = any(map(self._may_start, self._untaken))
        if needed:
            self.call_worker()

    def _may_start(self, chore: Chore) -> bool:
        alike = [each for each in self._running if each.costly == chore.costly]
        return len(self._running) < MAX_AT_ONCE and all(chore.priority < each.priority for each in alike)
