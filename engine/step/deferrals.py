"""Work for one choice that would hold up every other stream, such as a mask that takes a second.

It is done on another thread, and the choice sits out the steps meanwhile. Threads are shared by the one rule
(`engine/fair.py`). A deferral cannot be interrupted, so each runs in a lane, and waits only for that lane: one for each
priority's costly deferrals, which keep a core busy, and one for each tenant's others, which may yet prove costly.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from callboard.protocols.errors import OverloadedError

from ..fair import FairShares, Flow
from ..tasks import Work
from .sequence import Sequence
from .setup import StepSetup

MAX_AT_ONCE = 8
MAX_PER_PRIORITY = 4


@dataclass(slots=True, eq=False)
class Deferral:
    sequence: Sequence
    flow: Flow
    work: Work
    costly: bool
    """Whether its choice's last deferral was slow."""
    result: object = None
    seconds: float | None = None
    """What it took, once it is done."""

    @property
    def lane(self) -> Flow:
        return Flow(self.flow.priority, None) if self.costly else self.flow


class Deferrals:
    """Only `_run` is on another thread. The lock covers what that shares with the decode thread."""

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._waiting: list[Deferral] = []
        self._running: list[Deferral] = []
        self._shares = FairShares(setup.times.slow_mask, setup.policy.weight)
        self._costly = WeakSet[Sequence]()
        # Held from a prompt's start until its writer is made, so that no cache can drop them in between.
        self._prerequisites: dict[Sequence, object] = {}
        self.slow_seconds = setup.times.slow_mask
        self.open: dict[Sequence, Deferral] = {}

    def add(self, sequence: Sequence, work: Work) -> None:
        """Until the deferral is collected, the sequence's writer is another thread's."""
        deferral = self.open[sequence] = Deferral(sequence, sequence.flow, work, sequence in self._costly)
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
            "deferrals", len({each.flow.priority for each in self.open.values() if each.costly})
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
        """The oldest that may start, of the first flow that has one."""
        with self._lock:
            self._shares.set_waiting(dict.fromkeys([each.flow for each in (*self._running, *self._waiting)]))
            oldest = {each.flow: each for each in reversed(self._waiting) if self._may_start(each)}
            deferral = next((oldest[flow] for flow in self._shares.order() if flow in oldest), None)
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
            deferral.seconds = self._setup.clock() - started
            self._shares.charge(deferral.flow, deferral.seconds)
        self._setup.gate.wake()
        self._start_more()

    def _may_start(self, deferral: Deferral) -> bool:
        lanes = [each.lane for each in self._running]
        equals = [lane for lane in lanes if lane.priority == deferral.flow.priority]
        return deferral.lane not in lanes and len(lanes) < MAX_AT_ONCE and len(equals) < MAX_PER_PRIORITY
