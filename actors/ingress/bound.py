"""A limit on what the open requests hold together, which a few of them cannot use to lock the others out.

Past the limit there are two reserves, of an eighth of it each: one for tenants that hold little, and one for work that
is more urgent than nearly all that is held. A request fits a reserve if its tenant, or all that is as urgent, would
then hold no more than half of what was left of it. That is Choudhury and Hahne's dynamic threshold for shared buffers.
"""

import math
from collections import Counter
from collections.abc import Hashable
from typing import TypeVar

from callboard.engine.fair import Flow

Key = TypeVar("Key")


class Bound:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._reserve = math.ceil(limit / 8)
        self._by_tenant = Counter[Hashable]()
        self._by_priority = Counter[int]()
        self._in_urgent_reserve = Counter[Flow]()

    def has_room(self, flow: Flow, amount: int) -> bool:
        return self._fits_as_tenant(flow, amount) or self._fits_as_urgent(flow, amount)

    def add(self, flow: Flow, amount: int) -> None:
        """A negative amount gives back, to the reserve for the urgent first."""
        if amount < 0 or (not self._fits_as_tenant(flow, amount) and self._fits_as_urgent(flow, amount)):
            _count(self._in_urgent_reserve, flow, amount)
        self.held += amount
        _count(self._by_tenant, flow.tenant, amount)
        _count(self._by_priority, flow.priority, amount)

    def move(self, old: Flow, new: Flow, amount: int) -> None:
        self.add(old, -amount)
        self.add(new, amount)

    def _fits_as_tenant(self, flow: Flow, amount: int) -> bool:
        if self.held + amount <= self.limit:
            return True
        left = self.limit + self._reserve - self.held + min(self._reserve, self._in_urgent_reserve.total())
        return self._by_tenant[flow.tenant] + amount <= math.ceil(left / 2)

    def _fits_as_urgent(self, flow: Flow, amount: int) -> bool:
        as_urgent = sum(held for priority, held in self._by_priority.items() if priority <= flow.priority)
        left = min(
            self._reserve - self._in_urgent_reserve.total(), self.limit + 2 * self._reserve - self.held
        )
        return as_urgent + amount <= math.ceil(left / 2)


def _count(counter: Counter[Key], key: Key, amount: int) -> None:
    counter[key] += amount
    if counter[key] <= 0:
        del counter[key]
