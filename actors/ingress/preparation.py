"""Which request the workers prepare next.

Work goes in short quanta: the most urgent priority first, its tenants in rotation, and each tenant's requests in
order of arrival. One prompt cannot be interrupted and may take seconds, so a request never counts less urgent
quanta when it looks for room. It gets a worker beside them.
"""

from collections import OrderedDict
from typing import NamedTuple

from callboard.engine.heap import Heap

from .budget import ORDINARY_BYTES

# Workers take cores and the GIL from the decode thread, so few run at once unless priorities differ.
WORKERS_PER_TENANT = 2
WORKERS_PER_PRIORITY = 4
MAX_WORKERS = 16
# Templates make many copies of a text, so the quanta of large requests are bounded in bytes too.
LARGE_BYTES_PER_PRIORITY = 16 * 2**20
LARGE_BYTES_BESIDE_THE_LARGEST = 32 * 2**20
# After so many quanta, the oldest request gets one too, however low its priority.
QUANTA_BEFORE_THE_OLDEST = 16
# Requests of this size together take the workers about a tenth of a second.
SUSTAINED_BYTES = 256 * 1024


class Standing(NamedTuple):
    priority: int
    tenant: str
    size: int = 0


class PreparationQueue:
    def __init__(self) -> None:
        self.waiting: dict[int, Standing] = {}
        self.running: dict[int, Standing] = {}
        self._lines: dict[int, OrderedDict[str, Heap[int]]] = {}
        self._priorities: Heap[int] = Heap()
        self._by_age: Heap[int] = Heap()
        self._prepared: Heap[int] = Heap()
        self._quanta_since_the_oldest = 0
        self._out_of_order: int | None = None
        self._waiting_bytes = 0

    @property
    def cores_needed(self) -> int:
        """It is 0 for work that is over sooner than a step."""
        return len(self.running) if self._is_sustained else 0

    @property
    def _is_sustained(self) -> bool:
        return self._waiting_bytes + sum(each.size for each in self.running.values()) > SUSTAINED_BYTES

    def add(self, serial: int, standing: Standing) -> None:
        self.waiting[serial] = standing
        self._waiting_bytes += standing.size
        tenants = self._lines.setdefault(standing.priority, OrderedDict())
        tenants.setdefault(standing.tenant, Heap()).set(serial, ((), serial))
        self._priorities.set(standing.priority, ((), standing.priority))
        self._by_age.set(serial, ((), serial))

    def add_prepared(self, serial: int, priority: int) -> None:
        """From now on the request needs the cores for decoding."""
        self._prepared.set(serial, ((), priority))

    def discard(self, serial: int) -> None:
        """A quantum that is running keeps its worker until it ends."""
        self._prepared.discard(serial)
        if (standing := self.waiting.pop(serial, None)) is None:
            return
        self._waiting_bytes -= standing.size
        self._by_age.discard(serial)
        tenants = self._lines[standing.priority]
        tenants[standing.tenant].discard(serial)
        if not tenants[standing.tenant]:
            del tenants[standing.tenant]
        if not tenants:
            del self._lines[standing.priority]
            self._priorities.discard(standing.priority)

    def begin_quantum(self) -> int | None:
        """The request that is next, if there is room for it."""
        if not self.waiting or len(self.running) >= MAX_WORKERS:
            return None
        serial = self._next_in_order()
        if serial is None and (serial := self._overdue()) is None:
            return None
        self._quanta_since_the_oldest += 1
        standing = self.running[serial] = self.waiting[serial]
        self._lines[standing.priority].move_to_end(standing.tenant)
        self.discard(serial)
        return serial

    def end_quantum(self, serial: int) -> Standing:
        if serial == self._out_of_order:
            self._out_of_order = None
        return self.running.pop(serial)

    def _next_in_order(self) -> int | None:
        priority = self._priorities.first()
        ahead = [each.tenant for each in self.running.values() if each.priority <= priority]
        if len(ahead) < WORKERS_PER_PRIORITY:
            workers_per_tenant = self._workers_per_tenant(priority)
            for tenant, line in self._lines[priority].items():
                if ahead.count(tenant) < workers_per_tenant and self._fits(line.first()):
                    return line.first()
        return None

    def _workers_per_tenant(self, priority: int) -> int:
        """Bulk makes do with one worker beside something more urgent, which may have no other core to decode on."""
        if not (self._prepared and self._is_sustained):
            return WORKERS_PER_TENANT
        _, most_urgent = self._prepared.first_rank()
        return 1 if most_urgent < priority else WORKERS_PER_TENANT

    def _overdue(self) -> int | None:
        if self._quanta_since_the_oldest < QUANTA_BEFORE_THE_OLDEST or self._out_of_order is not None:
            return None
        oldest = self._by_age.first()
        if all(each.priority >= self.waiting[oldest].priority for each in self.running.values()):
            return None
        if not self._fits(oldest):
            return None
        self._quanta_since_the_oldest, self._out_of_order = 0, oldest
        return oldest

    def _fits(self, serial: int) -> bool:
        standing = self.waiting[serial]
        large = [each for each in self.running.values() if each.size > ORDINARY_BYTES]
        if standing.size <= ORDINARY_BYTES or not large:
            return True
        sizes = [each.size for each in large]
        ahead = sum(each.size for each in large if each.priority <= standing.priority)
        return ahead < LARGE_BYTES_PER_PRIORITY and sum(sizes) - max(sizes) < LARGE_BYTES_BESIDE_THE_LARGEST
