"""Work for one choice that would hold up every other stream, such as a mask that takes a second.

It is done on another thread, and the choice sits out the steps meanwhile. A chore cannot be interrupted, so it waits
only for those that are as urgent as itself, and a quick one for no costly one.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from callboard.protocols.errors import OverloadedError

from ..tasks import Work
from .sequence import Sequence
from .setup import StepSetup

MAX_AT_ONCE = 8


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
    """Only `_run` is on another thread. The lock covers what that shares with the decode thread."""

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._waiting: list[Chore] = []
        self._running: list[Chore] = []
        self._costly = WeakSet[Sequence]()
        # Held from a prompt's start until its writer is made, so that no cache can drop them in between.
        self._supplies: dict[Sequence, object] = {}
        self.slow_seconds = setup.times.deferral
        self.open: dict[Sequence, Chore] = {}

    def add(self, sequence: Sequence, work: Work) -> None:
        """Until the chore is collected, the sequence's writer is another thread's."""
        chore = self.open[sequence] = Chore(sequence, work, sequence in self._costly)
        with self._lock:
            self._waiting.append(chore)
        self._update()

    def add_if_slow(self, sequence: Sequence) -> None:
        """Hands over what the sequence needs for its next token: a slow mask, or the supplies of its writer."""
        if sequence in self.open:
            return
        if sequence.writer:
            if work := sequence.writer.chore(self.slow_seconds):
                self.add(sequence, work)
        elif supplies := sequence.parent.task.supplies:
            self._supplies[sequence] = supplies.find()
            if self._supplies[sequence] is None:
                self.add(sequence, supplies.make)

    def drop_supplies(self, sequence: Sequence) -> None:
        self._supplies.pop(sequence, None)

    def collect(self) -> list[Chore]:
        """Closes the chores that are done."""
        if not self.open:
            return []
        done = [chore for chore in self.open.values() if chore.seconds is not None]
        for chore in done:
            del self.open[sequence := chore.sequence]
            (self._costly.add if (chore.seconds or 0.0) > self.slow_seconds else self._costly.discard)(
                sequence
            )
            if sequence.attached and not sequence.writer:
                self._supplies[sequence] = chore.result
        self._update()
        return done

    def forget_ended(self) -> None:
        if self.open:
            self._keep(
                {sequence: chore for sequence, chore in self.open.items() if sequence.state != "ended"}
            )

    def close(self) -> None:
        self._keep({})

    def _keep(self, chores: dict[Sequence, Chore]) -> None:
        self.open = chores
        with self._lock:
            self._waiting = [chore for chore in self._waiting if chore.sequence in chores]
        self._update()

    def _update(self) -> None:
        # A quick chore is over sooner than a step, and costly ones of one priority run one at a time.
        self._setup.turn.leave_cores(
            "chores", len({each.priority for each in self.open.values() if each.costly})
        )
        self._start_more()

    def _start_more(self) -> None:
        while chore := self._take():
            job = partial(self._run, chore, self._setup.clock())
            try:
                self._setup.submit(job)
            except OverloadedError:
                # With no thread to be had, the other streams have to wait.
                job()

    def _take(self) -> Chore | None:
        """The most urgent that may start. Among equals tenants take turns, each with its oldest."""
        with self._lock:
            chore = min(filter(self._may_start, self._waiting), key=lambda each: each.priority, default=None)
            if chore:
                self._waiting.remove(chore)
                self._running.append(chore)
        return chore

    def _run(self, chore: Chore, started: float) -> None:
        # The writer repeats work that has failed, and then its request fails with the cause.
        with suppress(BaseException):
            chore.result = chore.work()
        with self._lock:
            self._running.remove(chore)
            self._waiting.sort(key=lambda each: each.tenant == chore.tenant)
        chore.seconds = self._setup.clock() - started
        self._setup.gate.wake()
        self._start_more()

    def _may_start(self, chore: Chore) -> bool:
        alike = [each for each in self._running if each.costly == chore.costly]
        return len(self._running) < MAX_AT_ONCE and all(chore.priority < each.priority for each in alike)
