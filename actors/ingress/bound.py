"""A limit on what the open requests hold together, which a few of them cannot use to lock the others out.

Past the limit there are two reserves, of an eighth of it each: one for tenants that hold little, and one for work that
is more urgent than nearly all that is held. A request fits a reserve if its tenant, or all that is as urgent, would
then hold no more than was left of it. That is Choudhury and Hahne's dynamic threshold for shared buffers.
"""

import math
from collections import Counter
from collections.abc import Hashable

from callboard.engine.fair import Flow


class Bound:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._reserve = math.ceil(limit / 8)
        self._by_tenant = Counter[Hashable]()
        self._by_priority = Counter[int]()

    def has_room(self, flow: Flow, amount: int) -> bool:
        left = self.limit - self.held
        if amount <= left or self._by_tenant[flow.tenant] + amount <= left + self._reserve:
            return True
        as_urgent = sum(held for priority, held in self._by_priority.items() if priority <= flow.priority)
        return as_urgent + amount <= left + 2 * self._reserve

    def add(self, flow: Flow, amount: int) -> None:
        self.held += amount
        self._by_tenant[flow.tenant] += amount
        self._by_priority[flow.priority] += amount
        if not self._by_tenant[flow.tenant]:
            del self._by_tenant[flow.tenant]
        if not self._by_priority[flow.priority]:
            del self._by_priority[flow.priority]
