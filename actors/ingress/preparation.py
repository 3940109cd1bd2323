"""Which request the workers prepare next.

Work goes in short quanta, which are shared by the one rule (`engine/fair.py`), and each tenant's requests go in order
of arrival. One prompt cannot be interrupted and may take seconds, so a request never counts less urgent quanta when it
looks for room. It gets a worker beside them.
"""

from collections.abc import Callable
from typing import NamedTuple

from callboard.engine.fair import FairShares, Flow
from callboard.engine.heap import Heap

from .budget import ORDINARY_BYTES
from .quantum import QUANTUM_SECONDS

# Workers take cores and the GIL from the decode thread, so few run at once unless priorities differ.
WORKERS_PER_TENANT = 2
WORKERS_PER_PRIORITY = 4
MAX_WORKERS = 16
# Templates make many copies of a text, so the quanta of large requests are bounded in bytes too.
LARGE_BYTES_PER_PRIORITY = 16 * 2**20
LARGE_BYTES_BESIDE_THE_LARGEST = 32 * 2**20
# Requests of this size together take the workers about a tenth of a second.
SUSTAINED_BYTES = 256 * 1024


class Unprepared(NamedTuple):
    flow: Flow
    size: int = 0


class PreparationQueue:
    def __init__(self, weight: Callable[[str], float]) -> None:
        self.waiting: dict[int, Unprepared] = {}
        self.running: dict[int, Unprepared] = {}
        self._shares = FairShares(QUANTUM_SECONDS, weight)
        self._lines: dict[Flow, Heap[int]] = {}
        self._prepared: Heap[int] = Heap()
        self._waiting_bytes = 0

    @property
    def cores_needed(self) -> int:
        """It is 0 for work that is over sooner than a step."""
        return len(self.running) if self._is_sustained else 0

    @property
    def _is_sustained(self) -> bool:
        return self._waiting_bytes + sum(each.size for each in self.running.values()) > SUSTAINED_BYTES

    def add(self, serial: int, request: Unprepared) -> None:
        self.waiting[serial] = request
        self._waiting_bytes += request.size
        self._lines.setdefault(request.flow, Heap()).set(serial, ((), serial))
        self._shares.wait(request.flow)

    def add_prepared(self, serial: int, priority: int) -> None:
        """From now on the request needs the cores for decoding."""
        self._prepared.set(serial, ((priority,), serial))

    def discard(self, serial: int) -> None:
        """A quantum that is running keeps its worker until it ends."""
        self._prepared.discard(serial)
        if (request := self.waiting.pop(serial, None)) is None:
            return
        self._waiting_bytes -= request.size
        self._lines[request.flow].discard(serial)
        if not self._lines[request.flow]:
            del self._lines[request.flow]
            self._shares.leave(request.flow)

    def begin_quantum(self) -> int | None:
        """The request that is next, if there is room for it."""
        if len(self.running) >= MAX_WORKERS or (serial := self._next()) is None:
            return None
        request = self.running[serial] = self.waiting[serial]
        self.discard(serial)
        self._count_running(request.flow)
        return serial

    def end_quantum(self, serial: int, seconds: float) -> None:
        flow = self.running.pop(serial).flow
        self._shares.charge(flow, seconds)
        self._count_running(flow)

    def _count_running(self, flow: Flow) -> None:
        self._shares.set_deposit(
            flow, QUANTUM_SECONDS * sum(each.flow == flow for each in self.running.values())
        )

    def _next(self) -> int | None:
        for flow in self._shares.order():
            serial, priority = self._lines[flow].first(), flow.priority
            ahead = [each.flow for each in self.running.values() if each.flow.priority <= priority]
            if self._shares.has_credit(priority) and all(each.priority < priority for each in ahead):
                # Credit buys one worker, beside those of the more urgent.
                has_room = True
            elif priority == self._shares.most_urgent and len(ahead) < WORKERS_PER_PRIORITY:
                has_room = [each.tenant for each in ahead].count(flow.tenant) < self._workers_per_tenant(
                    priority
                )
            elif self._shares.has_credit(priority):
                continue
            else:
                return None
            if has_room and self._fits(serial):
                return serial
        return None

    def _workers_per_tenant(self, priority: int) -> int:
        """Bulk makes do with one worker beside something more urgent, which may have no other core to decode on."""
        if not (self._prepared and self._is_sustained):
            return WORKERS_PER_TENANT
        (most_urgent,), _ = self._prepared.first_rank()
        return 1 if most_urgent < priority else WORKERS_PER_TENANT

    def _fits(self, serial: int) -> bool:
        request = self.waiting[serial]
        large = [each for each in self.running.values() if each.size > ORDINARY_BYTES]
        if request.size <= ORDINARY_BYTES or not large:
            return True
        sizes = [each.size for each in large]
        ahead = sum(each.size for each in large if each.flow.priority <= request.flow.priority)
        return ahead < LARGE_BYTES_PER_PRIORITY and sum(sizes) - max(sizes) < LARGE_BYTES_BESIDE_THE_LARGEST
