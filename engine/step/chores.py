"""Work for one choice that would hold up every other stream, such as a mask that takes a second.

It is done on another thread, and the choice sits out the steps meanwhile.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..tasks import Work
from .sequence import Sequence

# Handing over anything quicker would cost about as much as it saves.
_LEAST_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class Chore:
    sequence: Sequence
    work: Work
    seconds: float | None = None
    """What it took, once it is done."""


class Chores:
    """`take` and `finish` are for the thread that does the work. The rest is the decode thread's."""

    def __init__(self, step_budget: float, wake: Callable[[], None]) -> None:
        self.slow_seconds = max(_LEAST_SECONDS, step_budget / 2)
        self.call_worker: Callable[[], None] = lambda: None
        """Called once for each chore. Whoever drives the stepper sets it."""
        self.open: dict[Sequence, Chore] = {}
        self._wake = wake
        self._lock = threading.Lock()
        self._untaken: list[Chore] = []

    def add(self, sequence: Sequence, work: Work) -> None:
        """Until it is collected, the sequence's writer is the other thread's."""
        chore = self.open[sequence] = Chore(sequence, work)
        with self._lock:
            self._untaken.append(chore)
        self.call_worker()

    def collect(self) -> list[Chore]:
        """Closes the chores that are done."""
        done = [chore for chore in self.open.values() if chore.seconds is not None]
        for chore in done:
            del self.open[chore.sequence]
        return done

    def forget_ended(self) -> None:
        self.open = {sequence: chore for sequence, chore in self.open.items() if sequence.state != "ended"}
        with self._lock:
            self._untaken = [chore for chore in self._untaken if chore.sequence in self.open]

    def take(self) -> Chore | None:
        """The most urgent, and among equals the one that has waited longest."""
        with self._lock:
            chore = min(self._untaken, key=lambda each: each.sequence.parent.job.priority, default=None)
            if chore:
                self._untaken.remove(chore)
            return chore

    def finish(self, chore: Chore, seconds: float) -> None:
        chore.seconds = seconds
        self._wake()
