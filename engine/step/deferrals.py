"""Work for one choice that would hold up every other stream, such as a mask that takes a second.

It is done on another thread, and the choice sits out the steps meanwhile. A deferral cannot be interrupted, so it waits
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
class Deferral:
    sequence: Sequence
    work: Work
    costly: bool
    """Whether its choice's last deferral was slow."""
    result: object = None
    seconds: float | None = None
    """What it took, once it is done."""

    @property
    def priority(self) -> int:
        return self.sequence.parent.job.priority

    @property
    def tenant(self) -> str:
        return self.sequence.parent.task.tenant


class Deferrals:
    """Only `_run` is on another thread. The lock covers what that shares with the decode thread."""

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._waiting: list[Deferral] = []
        self._running: list[Deferral] = []
        self._costly = WeakSet[Sequence]()
        # Held from a prompt's start until its writer is made, so that no cache can drop them in between.
        self._prerequisites: dict[Sequence, object] = {}
        self.slow_seconds = setup.times.slow_mask
        self.open: dict[Sequence, Deferral] = {}

    def add(self, sequence: Sequence, work: Work) -> None:
        """Until the deferral is collected, the sequence's writer is another thread's."""
        deferral = self.open[sequence] = Deferral(sequence, work, sequence in self._costly)
        with self._lock:
            self._waiting.append(deferral)
        self._update()

    def add_if_slow(self, sequence: Sequence) -> None:
        """Hands over what the sequence needs for its next token: a slow mask, or the prerequisites of its writer."""
        if sequence in self.open:
            return
        if sequence.writer:
            if work := sequence.writer.deferral(self.slow_seconds):
                self.add(sequence, work)
        elif prerequisites := sequence.parent.task.prerequisites:
            self._prerequisites[sequence] = prerequisites.find()
            if self._prerequisites[sequence] is None:
                self.add(sequence, prerequisites.make)

    def drop_prerequisites(self, sequence: Sequence) -> None:
        self._prerequisites.pop(sequence, None)

    def collect(self) -> list[Deferral]:
        """Closes the deferrals that are done."""
        if not self.open:
            return []
        done = [deferral for deferral in self.open.values() if deferral.seconds is not None]
        for deferral in done:
            del self.open[sequence := deferral.sequence]
            (self._costly.add if (deferral.seconds or 0.0) > self.slow_seconds else self._costly.discard)(
                sequence
            )
            if sequence.attached and not sequence.writer:
                self._prerequisites[sequence] = deferral.result
        self._update()
        return done

    def forget_ended(self) -> None:
        if self.open:
            self._keep(
                {sequence: deferral for sequence, deferral in self.open.items() if sequence.state != "ended"}
            )

    def close(self) -> None:
        self._keep({})

    def _keep(self, deferrals: dict[Sequence, Deferral]) -> None:
        self.open = deferrals
        with self._lock:
            self._waiting = [deferral for deferral in self._waiting if deferral.sequence in deferrals]
        self._update()

    def _update(self) -> None:
        # A quick deferral is over sooner than a step, and costly ones of one priority run one at a time.
        self._setup.core_lock.leave_cores(
            "deferrals", len({each.priority for each in self.open.values() if each.costly})
        )
        self._start_more()

    def _start_more(self) -> None:
        while deferral := self._take():
            run = partial(self._run, deferral, self._setup.clock())
            try:
                self._setup.submit(run)
            except OverloadedError:
                # With no thread to be had, the other streams have to wait.
                run()

    def _take(self) -> Deferral | None:
        """The most urgent that may start. Among equals tenants go round-robin, each with its oldest."""
        with self._lock:
            deferral = min(
                filter(self._may_start, self._waiting), key=lambda each: each.priority, default=None
            )
            if deferral:
                self._waiting.remove(deferral)
                self._running.append(deferral)
        return deferral

    def _run(self, deferral: Deferral, started: float) -> None:
        # The writer repeats work that has failed, and then its request fails with the cause.
        with suppress(BaseException):
            deferral.result = deferral.work()
        with self._lock:
            self._running.remove(deferral)
            self._waiting.sort(key=lambda each: each.tenant == deferral.tenant)
        deferral.seconds = self._setup.clock() - started
        self._setup.gate.wake()
        self._start_more()

    def _may_start(self, deferral: Deferral) -> bool:
        alike = [each for each in self._running if each.costly == deferral.costly]
        return len(self._running) < MAX_AT_ONCE and all(deferral.priority < each.priority for each in alike)
